"""The code that a row is stored with. Its class bits come from codewords, which each class is given for good.

A row with several classes takes their vote. Two votes that share one class out of several are hardly nearer than
chance, so a multi-label store moves each by OH-ELS's B step toward the `Landmarks` it shares a label with.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, sparse, special

from hashdb.bits import Bits
from hashdb.hash_function import Floats, HashFunction, Layer
from hashdb.hashing.codebook.hidden_units import Features
from hashdb.hashing.likelihood import Anchors, LabelSetCoder, Likelihood, b_step, default_lambda, signs
from hashdb.hashing.rows import Chunk, Labels, Rows

DRAWS = 64  # candidates for a new codeword: more keep codewords further apart, and take longer
#: A new codeword is kept far from this many of the latest, which bounds the cost of thousands of classes.
NEIGHBOURS = 2048
#: This many of a round's labelled rows become landmarks, beside as many earlier ones. Every B step pays for each.
LANDMARKS = 200
STEPS = 3  # B steps in which new landmarks settle: more take longer
#: The B step takes at most this share of Eq. 13's bound. A lower one gains mAP and loses precision at 10.
FIRMNESS = 0.5

#: Class scores settle a class bit's soft weight, and its margin only breaks ties.
TIE_BREAK = 1e-3
#: Rows mapped at a time, which bounds the memory that their features take.
BLOCK = 1024
#: The share of its detail bits in which an item typically differs from its nearest neighbours, or a little less.
SLACK = 1 / 8  # more moves fewer class bits, and fewer items find themselves
#: An unlabelled row takes this share of its class bits from its second class, if that is this likely beside the
#: first. More hedging finds it under the second class sooner, and under the first later.
HEDGED, CLOSE_SECOND = 3 / 8, 1 / 3
#: Few items share a label set's code, so the nearest of them differs in more.
SET_SLACK = 1 / 4
#: How wide the thresholds are spread for a guess at several labels, in typical margins. More ranks guesses lower.
CAUTION = 6.0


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


def extended(words: Floats, classes: int, shuffle: np.random.Generator, random: np.random.Generator) -> Floats:
    """Each new class takes the candidate least like any word before it: its row of `hadamard_words`, or a draw."""
    known, bits = words.shape
    preferred = hadamard_words(bits, shuffle)
    words = np.pad(words.astype(np.float32), ((0, classes - known), (0, 0)))
    for new in range(known, classes):
        drawn = 2 * random.integers(2, size=(DRAWS, bits)) - 1
        candidates = np.vstack([preferred[new : new + 1], drawn], dtype=np.float32)
        likeness = np.max(candidates @ words[max(0, new - NEIGHBOURS) : new].T, axis=1, initial=0)
        words[new] = candidates[np.argmin(likeness)]
    return words


def hadamard_words(bits: int, random: np.random.Generator) -> Floats:
    """A shuffled Hadamard matrix, then its negation. If `bits` is a power of two, rows differ in half or all bits."""
    order = 1 << (bits - 1).bit_length()
    rows = linalg.hadamard(order)[random.permutation(order)][:, random.permutation(order)[:bits]]
    rows = rows * random.choice([-1, 1], bits)
    return np.vstack([rows, -rows]).astype(np.float32)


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


def renewed_landmarks(earlier: Landmarks | None, chunk: Chunk, words: Floats) -> Landmarks:
    """A sample settles among itself and the lowest old keys, which are a fair draw of all earlier rounds."""
    classes, bits = words.shape
    sample = chunk.sample(LANDMARKS, lambda rows: rows.labelled)
    keys, old = sample.keys, Anchors.empty(bits, classes)
    if earlier is not None:
        kept = np.argsort(earlier.keys, kind="stable")[:LANDMARKS]
        keys, old = np.concatenate([keys, earlier.keys[kept]]), earlier.anchors(classes).take(kept)
    items = Anchors(Codewords(words, several_labels=True).codes(sample.labels), sample.labels).joined(old)
    likelihood = _likelihood(items)
    for _ in range(STEPS):
        items = Anchors(b_step(items.codes[: len(sample)], sample.labels, items, likelihood), sample.labels).joined(old)
    return Landmarks(keys, (items.codes > 0).astype(np.int8), np.array(items.labels.nonzero(), np.int32))


def _likelihood(items: Anchors) -> Likelihood:
    count, bits = items.codes.shape
    return replace(Likelihood.fitted(default_lambda(bits) / bits, items.labels, np.ones(count), items), cap=FIRMNESS)


@dataclass(frozen=True)
class RowCoder:
    bits: int
    #: A bit comes from the modality whose share it is, or else from the first of these that the row has.
    functions: dict[str, HashFunction]
    shares: dict[str, slice]
    codewords: Codewords
    #: The codes that crowds of items have. With none, a labelled row keeps its labels' code whatever it looks like.
    rivals: Floats

    def __call__(self, rows: Rows) -> Bits:
        blocks = [self._encode(rows.take(slice(start, start + BLOCK))) for start in range(0, len(rows), BLOCK)]
        return np.vstack([np.zeros((0, self.bits), np.bool_), *blocks])

    def _encode(self, rows: Rows) -> Bits:
        class_bits = self.codewords.words.shape[1]
        votes = np.zeros((len(rows), class_bits))
        votes[rows.labelled] = self.codewords.codes(rows.labels[rows.labelled])
        as_query = {name: np.zeros((len(rows), self.bits), np.bool_) for name in self.functions}
        for name, function in reversed(self.functions.items()):
            present = np.flatnonzero(rows.present[name])
            vectors = rows.vectors[name]
            shifted = function.feature_map.shifted(vectors if len(present) == len(rows) else vectors[present])
            detail = function.projection.weights[class_bits:, : vectors.shape[1]]
            as_query[name][present, class_bits:] = shifted @ detail.T > 0  # a vector's length changes no sign

            unlabelled = ~rows.labelled[present]
            if not (wanted := unlabelled | (len(self.rivals) > 0)).any():
                continue
            centred = function.feature_map.scaled(shifted[wanted]).astype(np.float32)
            features = np.hstack([centred, Features(function.feature_map).units(centred)])
            margins = _in_float32(function.projection, features, class_bits)
            as_query[name][present[wanted], :class_bits] = margins > 0
            if unlabelled.any():
                logits = _in_float32(function.scores, features[unlabelled[wanted]]) if function.scores else None
                votes[present[unlabelled]] += self._guess(margins[unlabelled[wanted]], logits)

        codes, by_class = np.empty((len(rows), self.bits), np.bool_), votes > 0
        slack = int((SET_SLACK if self.codewords.several_labels else SLACK) * (self.bits - class_bits))
        for primary, share in reversed(self.shares.items()):
            own = _preferring(primary, as_query, rows)
            codes[:, share] = own[:, share]
            if len(self.rivals):
                by_class = within_reach(by_class, own[:, :class_bits], self.rivals, slack)
        codes[:, :class_bits] = by_class
        return codes

    def _guess(self, margins: Floats, logits: Floats | None) -> Floats:
        """An unlabelled row's votes."""
        if logits is None:
            return margins
        if self.codewords.several_labels:
            # Weak margins fall to a fixed pattern that is near no query, so a guess ranks behind labelled items.
            return margins / TIE_BREAK - CAUTION * self.codewords.thresholds
        # The likeliest class's codeword, with some bits from a close second's. A vote of all the classes would rank a
        # little better, but it gives most unsure rows a code of their own, and then a search can skip few blocks.
        chances, rows = special.softmax(logits, axis=1), np.arange(len(logits))
        first = chances.argmax(axis=1)
        surety, chances[rows, first] = chances[rows, first], 0
        second = np.where(chances.max(axis=1) >= CLOSE_SECOND * surety, chances.argmax(axis=1), first)
        words, hedged = self.codewords.words, int(HEDGED * self.codewords.words.shape[1])
        return np.asarray(np.hstack([words[second, :hedged], words[first, hedged:]]) * surety[:, None])


def _preferring(primary: str, as_query: dict[str, Bits], rows: Rows) -> Bits:
    """Each row's bits by this modality, or else by the first that it has."""
    *preferred, last = sorted(as_query, key=lambda name: name != primary)
    chosen = as_query[last]
    for name in reversed(preferred):
        chosen = np.where(rows.present[name][:, None], as_query[name], chosen)
    return chosen


def _in_float32(layer: Layer, features: Floats, outputs: int | None = None) -> Floats:
    """The layer's first `outputs`, so that a row pays only for those it needs."""
    weights = layer.weights[:outputs].T.astype(np.float32)
    return features[:, : len(weights)] @ weights + layer.bias[:outputs].astype(np.float32)


def within_reach(codes: Bits, as_query: Bits, rivals: Floats, slack: int) -> Bits:
    """Move each code toward its own query until no rival is more than `slack` bits nearer to that query.

    An item that looks like another class then still finds itself, by its detail bits. The lowest bits move first,
    so codes sorted as numbers keep a class together.
    """
    nearest = rivals[np.argmax((2 * as_query.astype(np.float32) - 1) @ rivals.T, axis=1)] > 0
    wrong = codes != as_query
    excess = wrong.sum(axis=1) - np.sum(nearest != as_query, axis=1) - slack
    far = excess > 0
    movable = wrong[far] & (nearest[far] == as_query[far])
    moved = codes.copy()
    moved[far] ^= movable & (np.cumsum(movable, axis=1) <= excess[far, None])
    return moved
