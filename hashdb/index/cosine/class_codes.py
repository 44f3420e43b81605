"""What the stored codes of labelled rows say about each class. It works for any method, and any number of classes."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from hashdb.bits import Codes, unpack
from hashdb.hash_function import Floats
from hashdb.index.cosine.row_sets import Labels

#: A store counts as multi-label from this many labels a labelled row, as it does for the codebook.
SEVERAL_LABELS = 1.25
#: The logit of a class whose mean code points the way the query does. More trusts the hash function more.
SHARPNESS = 6.0
#: Taken off every logit where rows have several labels. More favours rows that have several of the likely classes.
CAUTION = 2.0
#: Values compared at a time, to bound the memory that they take.
COMPARED_VALUES = 2**20


def class_bits(bits: int, detail_bits: int) -> int:
    """How many of a code's first bits count: those that describe the class, if any do."""
    return bits - detail_bits or bits


@dataclass(frozen=True, eq=False)
class ClassCodes:
    """Whole-number sums, so those of a store's segments add up to the same however its rows are split."""

    rows: int  # that have a label
    counts: NDArray[np.int64]  # (classes,)
    ones: NDArray[np.int64]  # (classes, bits): how many of a class's rows set each bit

    @classmethod
    def of(cls, codes: Codes, labels: Labels, classes: int, bits: int) -> Self:
        """`codes` is (rows, words). Only their first `bits` count, which should leave out any detail bits."""
        sizes = np.diff(labels.starts)
        by_class = np.argsort(labels.classes, kind="stable")
        members = np.repeat(np.arange(len(sizes)), sizes)[by_class]
        counts, ones = np.bincount(labels.classes, minlength=classes), np.zeros((classes, bits), np.int64)
        ends = np.cumsum(counts)
        for number in np.flatnonzero(counts):
            ones[number] = unpack(codes[members[ends[number] - counts[number] : ends[number]]], bits).sum(axis=0)
        return cls(int(np.count_nonzero(sizes)), counts, ones)

    def plus(self, other: Self, sign: int = 1) -> "ClassCodes":
        """A sign of -1 takes deleted rows away. Either side may know fewer classes."""
        classes = max(len(self.counts), len(other.counts))
        counts, ones = np.zeros(classes, np.int64), np.zeros((classes, self.ones.shape[1]), np.int64)
        for part, weight in ((self, 1), (other, sign)):
            counts[: len(part.counts)] += weight * part.counts
            ones[: len(part.counts)] += weight * part.ones
        return ClassCodes(self.rows + sign * other.rows, counts, ones)

    def first(self, classes: int) -> "ClassCodes":
        """Only for guessing among these classes: `rows` still counts the others' too."""
        return ClassCodes(self.rows, self.counts[:classes], self.ones[:classes])

    @cached_property
    def several_labels(self) -> bool:
        return bool(self.counts.sum() >= SEVERAL_LABELS * self.rows)

    @cached_property
    def prototypes(self) -> NDArray[np.int8]:
        """Each class's majority code as -1 or 1, and zeros if it has no rows. Guesses change only when these do."""
        majority = np.where(2 * self.ones > self.counts[:, None], 1, -1)
        prototypes: NDArray[np.int8] = (majority * (self.counts[:, None] > 0)).astype(np.int8)
        return prototypes

    @cached_property
    def prior_odds(self) -> Floats:
        """The log-odds that a labelled row has each class."""
        return np.log((self.counts + 0.5) / (self.rows - self.counts + 0.5))

    def likeliest(self, codes: Codes) -> NDArray[np.intp]:
        """The class with the nearest prototype to each code, and the lowest of equals."""
        present = np.flatnonzero(self.counts)
        prototypes = self.prototypes[present].T.astype(np.float32)
        nearest, step = np.empty(len(codes), np.intp), max(COMPARED_VALUES // max(prototypes.shape), 1)
        for start in range(0, len(codes), step):
            signs = unpack(codes[start : start + step], len(prototypes)) * np.float32(2) - 1
            nearest[start : start + step] = (signs @ prototypes).argmax(axis=1)
        return present[nearest]

    def completed(self, codes: Codes, labels: Labels) -> Labels:
        """The labels, with each unlabelled row in its likeliest class."""
        sizes = np.diff(labels.starts)
        bare = np.flatnonzero(sizes == 0)
        classes = np.insert(labels.classes, labels.starts[bare], self.likeliest(codes[bare]))
        return Labels(np.concatenate([[0], np.cumsum(np.maximum(sizes, 1))]), classes)

    def logits(self, margins: Floats) -> Floats:
        """From a query's projection onto the bits, before its signs are taken."""
        margins = margins[: self.ones.shape[1]]
        directions, offsets = self._layer
        logits: Floats = np.vecdot(directions, (margins / (np.linalg.norm(margins) or 1)).astype(np.float32)) + offsets
        return logits

    @cached_property
    def _layer(self) -> tuple[Floats, Floats]:
        means = (2 * self.ones - self.counts[:, None]) / np.maximum(self.counts, 1)[:, None]
        # With several labels a row, the common classes show in every class's mean.
        common = self.counts @ means / max(self.counts.sum(), 1) * self.several_labels
        directions = means - common
        directions *= SHARPNESS / np.maximum(np.linalg.norm(directions, axis=1, keepdims=True), 1e-9)
        offsets = (self.prior_odds - CAUTION - directions @ common / np.sqrt(len(common))) * self.several_labels
        return directions.astype(np.float32), np.where(self.counts > 0, offsets, -np.inf)
