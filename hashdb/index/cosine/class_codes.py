"""What the stored codes of labelled rows say about each class. It works for any method, and any number of classes."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from hashdb.bits import Codes, unpack
from hashdb.hash_function import Floats
from hashdb.index.array_file import ArrayFile, Arrays
from hashdb.index.cosine.row_labels import Labels

#: Values compared at a time, to bound the memory that they take.
COMPARED_VALUES = 2**20


class Tuning(NamedTuple):
    """Every constant of the blend. The index carries them to `kernel/blend.c`, in this order."""

    #: More puts the likeliest class first and the true neighbours later. From 0.05 to 0.2 little changes.
    label_weight: float = 0.1
    #: With several labels a row most items probably share one, so -log p is small and needs far more weight.
    several_labels_weight: float = 5.0
    #: A store counts as multi-label from this many labels a labelled row, as it does for the codebook.
    several_labels: float = 1.25
    #: The logit of a class whose mean code points the way the query does. More trusts the hash function more.
    sharpness: float = 6.0
    #: Taken off every logit where rows have several labels. More favours rows that have several of the likely classes.
    caution: float = 2.0
    #: The query's nearest rows vote for their classes, the n-th with 1 / n of a vote.
    voters: int = 10
    #: A row this near is the query itself, give or take an encoder's rounding. Its votes settle the class.
    same_distance: float = 1e-4
    same_votes: float = 1e6
    #: The share of a query's effort that finding them gets. Less is quicker, and misses a voter more often.
    voting_effort: float = 0.4
    #: Every class starts with this many votes. More leaves more to the hash function.
    prior_votes: float = 0.2
    #: Class scores give -50 to a class that no round has trained on.
    untrained: float = -49.0
    #: No class is less likely than this, so that penalties stay finite.
    least_chance: float = 1e-12


TUNING = Tuning()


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
        for start in range(0, len(members), step := COMPARED_VALUES // bits):
            some, firsts = np.unique(labels.classes[by_class[start : start + step]], return_index=True)
            ones[some] += np.add.reduceat(unpack(codes[members[start : start + step]], bits), firsts, dtype=np.int32)
        return cls(int(np.count_nonzero(sizes)), counts, ones)

    def plus(self, other: Self) -> "ClassCodes":
        """Either side may know fewer classes."""
        fewer, more = sorted((self, other), key=lambda side: len(side.counts))
        counts, ones = more.counts.copy(), more.ones.copy()
        counts[: len(fewer.counts)] += fewer.counts
        ones[: len(fewer.counts)] += fewer.ones
        return ClassCodes(self.rows + other.rows, counts, ones)

    def first(self, classes: int) -> "ClassCodes":
        """Only for guessing among these classes: `rows` still counts the others' too."""
        return ClassCodes(self.rows, self.counts[:classes], self.ones[:classes])

    @cached_property
    def several_labels(self) -> bool:
        return bool(self.counts.sum() >= TUNING.several_labels * self.rows)

    @cached_property
    def prototypes(self) -> NDArray[np.int8]:
        """Each class's majority code as -1 or 1, and zeros if it has no rows. Guesses change only when these do."""
        majority = np.where(2 * self.ones > self.counts[:, None], 1, -1)
        prototypes: NDArray[np.int8] = (majority * (self.counts[:, None] > 0)).astype(np.int8)
        return prototypes

    @cached_property
    def key(self) -> str:
        """Names the prototypes."""
        present = np.flatnonzero(self.counts)
        return hashlib.sha256(present.tobytes() + self.prototypes[present].tobytes()).hexdigest()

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
        directions *= TUNING.sharpness / np.maximum(np.linalg.norm(directions, axis=1, keepdims=True), 1e-9)
        offsets = (self.prior_odds - TUNING.caution - directions @ common / np.sqrt(len(common))) * self.several_labels
        return directions.astype(np.float32), np.where(self.counts > 0, offsets, -np.inf)


class ClassSums(ArrayFile):
    """`ClassCodes` as a part of the index. It need not list a class that has no rows, and may list one twice."""

    KIND = "classes"

    @staticmethod
    def laid_out(present: NDArray[np.integer], sums: ClassCodes, classes: int) -> Arrays:
        return {
            "class_sizes": np.array([sums.rows, classes, sums.ones.shape[1]]),
            "class_present": present,
            "class_counts": sums.counts,
            "class_ones": sums.ones,
            "tuning": np.array(TUNING, np.float64),
        }

    @classmethod
    def of_changes(cls, changes: Iterable[tuple[Codes, Labels, int]], classes: int, bits: int) -> Self:
        """Rows come with a sign of 1 and go with -1. The cost does not follow the number of classes."""
        rows, listed = 0, [(np.empty(0, np.int64), np.empty(0, np.int64), np.empty((0, bits), np.int64))]
        for codes, labels, sign in changes:
            present, numbers = np.unique(labels.classes, return_inverse=True)
            own = ClassCodes.of(codes, Labels(labels.starts, numbers), len(present), bits)
            rows += sign * own.rows
            listed.append((present.astype(np.int64), sign * own.counts, sign * own.ones))
        present, counts, ones = map(np.concatenate, zip(*listed, strict=True))
        return cls.in_memory(cls.laid_out(present, ClassCodes(rows, counts, ones), classes))

    @property
    def counts(self) -> NDArray[np.int64]:
        """By class."""
        return np.bincount(self["class_present"], self["class_counts"], self["class_sizes"][1]).astype(np.int64)

    @cached_property
    def codes(self) -> ClassCodes:
        rows, classes, bits = self["class_sizes"].tolist()
        ones = np.zeros((classes, bits), np.int64)
        np.add.at(ones, self["class_present"], self["class_ones"].reshape(-1, bits))
        return ClassCodes(rows, self.counts, ones)
