"""Codewords: the class bits that each class is given for good, and the code of a row with several classes.

That code is its classes' vote. Left as they are, two votes that share one class out of several are hardly nearer than
chance, so a multi-label store moves each by OH-ELS's B step toward the `Landmarks` it shares a label with.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, sparse

from hashdb.hash_function import Floats
from hashdb.hashing.likelihood import Anchors, LabelSetCoder, Likelihood, b_step, default_lambda, signs
from hashdb.hashing.rows import Labels, Rows

DRAWS = 64  # candidates for a new codeword: more keep codewords further apart, and take longer
#: A new codeword is kept far from this many of the latest, which bounds the cost of thousands of classes.
NEIGHBOURS = 2048
#: This many of a round's labelled rows become landmarks, beside as many earlier ones. Every B step pays for each.
LANDMARKS = 200
STEPS = 3  # B steps in which new landmarks settle: more take longer
#: The B step takes at most this share of Eq. 13's bound. A lower one gains mAP and loses precision at 10.
FIRMNESS = 0.5


@dataclass(frozen=True)
class Codewords:
    words: Floats  # (classes, class bits), +1 and -1
    #: Whether the store's rows commonly have more than one label.
    several_labels: bool
    #: Gives label sets their codes in such a store, in place of the plain vote.
    set_codes: LabelSetCoder | None = None

    @property
    def thresholds(self) -> Floats:
        """One for each bit. They only break ties, so one label's vote is its codeword exactly."""
        bits: int = self.words.shape[1]
        return (np.arange(bits) + 0.51) / bits - 0.5  # off centre, so that no threshold equals a whole vote

    def codes(self, labels: Labels) -> Floats:
        """(n, classes) labelled rows -> (n, class bits), +1 and -1."""
        if self.set_codes is not None:
            return self.set_codes(labels)
        return signs(labels @ self.words - self.thresholds)

    def extended(self, classes: int, preferred: Floats, random: np.random.Generator) -> "Codewords":
        """Each new class takes the candidate least like any word before it: its row of `preferred`, or a draw."""
        known, bits = self.words.shape
        words = np.pad(self.words.astype(np.float32), ((0, classes - known), (0, 0)))
        for new in range(known, classes):
            drawn = 2 * random.integers(2, size=(DRAWS, bits)) - 1
            candidates = np.vstack([preferred[new : new + 1], drawn], dtype=np.float32)
            likeness = np.max(candidates @ words[max(0, new - NEIGHBOURS) : new].T, axis=1, initial=0)
            words[new] = candidates[np.argmin(likeness)]
        return replace(self, words=words)


@dataclass(frozen=True)
class Landmarks:
    """The labelled rows that a multi-label store keeps as anchors for the B step."""

    keys: NDArray[np.uint64]
    codes: NDArray[np.int8]  # (rows, class bits), 0 and 1
    labels: NDArray[np.int32]  # (2, labels): each one's row and class

    def anchors(self, classes: int) -> Anchors:
        rows, members = self.labels
        labels = sparse.csr_array((np.ones(len(rows)), (rows, members)), (len(self.keys), classes))
        return Anchors(signs(self.codes), labels)

    def coder(self, codewords: Codewords) -> LabelSetCoder:
        anchors = self.anchors(len(codewords.words))
        return LabelSetCoder(codewords.codes, anchors, _likelihood(anchors), anchors.labels)


def renewed_landmarks(earlier: Landmarks | None, sample: Rows, codewords: Codewords) -> Landmarks:
    """The sample settles among itself and the lowest old keys, which are a fair draw of all earlier rounds."""
    classes, bits = codewords.words.shape
    keys, old = sample.keys, Anchors.empty(bits, classes)
    if earlier is not None:
        kept = np.argsort(earlier.keys, kind="stable")[:LANDMARKS]
        keys, old = np.concatenate([keys, earlier.keys[kept]]), earlier.anchors(classes).take(kept)
    items = Anchors(codewords.codes(sample.labels), sample.labels).joined(old)
    likelihood = _likelihood(items)
    for _ in range(STEPS):
        items = Anchors(b_step(items.codes[: len(sample)], sample.labels, items, likelihood), sample.labels).joined(old)
    return Landmarks(keys, (items.codes > 0).astype(np.int8), np.array(items.labels.nonzero(), np.int32))


def _likelihood(items: Anchors) -> Likelihood:
    count, bits = items.codes.shape
    return replace(Likelihood.fitted(default_lambda(bits) / bits, items.labels, np.ones(count), items), cap=FIRMNESS)


def hadamard_words(bits: int, random: np.random.Generator) -> Floats:
    """A shuffled Hadamard matrix, then its negation. If `bits` is a power of two, rows differ in half or all bits."""
    order = 1 << (bits - 1).bit_length()
    rows = linalg.hadamard(order)[random.permutation(order)][:, random.permutation(order)[:bits]]
    rows = rows * random.choice([-1, 1], bits)
    return np.vstack([rows, -rows]).astype(np.float32)
