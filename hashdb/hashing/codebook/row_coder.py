"""How the codebook turns a row into the code that is stored."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from hashdb.bits import Bits
from hashdb.hash_function import Floats, HashFunction, Layer
from hashdb.hashing.codebook.class_bits import TIE_BREAK
from hashdb.hashing.codebook.codewords import Codewords
from hashdb.hashing.codebook.hidden_units import Features
from hashdb.hashing.rows import Rows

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
