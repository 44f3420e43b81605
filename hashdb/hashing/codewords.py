"""Codewords: the concept bits that each class is given for good, and the vote that joins a row's classes."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg, sparse

from hashdb.hash_function import Floats
from hashdb.hashing.itq import nearest_orthonormal
from hashdb.hashing.label_sets import Labels
from hashdb.hashing.oh_els_steps import Coder

DRAWS = 64
#: A new codeword is kept far from this many of the latest, which bounds the cost of thousands of classes.
NEIGHBOURS = 2048


@dataclass(frozen=True)
class Codewords:
    words: Floats  # (classes, concept bits), +1 and -1
    #: Whether the store's rows commonly have more than one label.
    several_labels: bool
    #: Gives label sets their codes in such a store, in place of the plain vote.
    set_codes: Coder | None = None

    @property
    def thresholds(self) -> Floats:
        """One for each bit. They only break ties, so one label's vote is its codeword exactly."""
        bits = self.words.shape[1]
        # Off centre, so that no threshold equals a whole vote.
        thresholds: Floats = (np.arange(bits) + 0.51) / bits - 0.5
        return thresholds

    def vote(self, labels: "Floats | sparse.csr_array[np.float64]") -> Floats:
        """(n, classes) labels, or their probabilities -> (n, concept bits), positive where a bit is set."""
        votes: Floats = labels @ self.words[: labels.shape[1]] - self.thresholds
        return votes

    def codes(self, labels: Labels) -> Floats:
        """(n, classes) labelled rows -> (n, concept bits), +1 and -1."""
        return np.sign(self.vote(labels)) if self.set_codes is None else self.set_codes(labels)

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


def hadamard_words(bits: int, random: np.random.Generator) -> Floats:
    """A shuffled Hadamard matrix, then its negation. If `bits` is a power of two, rows differ in half or all bits."""
    order = 1 << (bits - 1).bit_length()
    rows = linalg.hadamard(order)[random.permutation(order)][:, random.permutation(order)[:bits]]
    rows = rows * random.choice([-1, 1], bits)
    return np.vstack([rows, -rows]).astype(np.float32)


def aligned_words(means: Floats) -> Floats:
    """(classes, bits) mean codes -> words far from each other, each as near its class's mean as that allows."""
    return np.where(nearest_orthonormal(means) > 0, 1, -1).astype(np.float32)
