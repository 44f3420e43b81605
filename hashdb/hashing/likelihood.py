"""OH-ELS's likelihood of shared labels, and the B step that raises it. Codes are -1 or 1, and one item is a row."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.special import expit

from hashdb.hash_function import Floats
from hashdb.hashing.rows import Labels, distinct, set_names

#: Eq. 13 takes every pair to be at the sigmoid's steepest point. Few are, and the full bound freezes short codes early.
CURVATURE_SHARE = 0.3
SHORT_CODE = 32
#: B steps that take a row from its starting code to its stored one. Each costs a sweep of every label set.
FINAL_STEPS = 2


def default_lambda(bits: int) -> float:
    """The paper's lambda for a code of this length."""
    return float(np.interp(np.log2(bits), [4, 5, 6], [4, 8, 10]))


@dataclass(frozen=True)
class Anchors:
    """The labelled items that codes are placed against."""

    codes: Floats  # (anchors, bits)
    labels: Labels  # (anchors, classes)

    @classmethod
    def empty(cls, bits: int, classes: int) -> "Anchors":
        return cls(np.zeros((0, bits)), sparse.csr_array((0, classes)))

    def take(self, which: NDArray[np.integer[Any]]) -> "Anchors":
        return Anchors(self.codes[which], self.labels[which])

    def joined(self, other: "Anchors") -> "Anchors":
        return Anchors(np.vstack([self.codes, other.codes]), sparse.vstack([self.labels, other.labels], format="csr"))


@dataclass(frozen=True)
class PackedItems:
    """Items' keys, codes and labels, as a state keeps them."""

    keys: NDArray[np.uint64]
    codes: NDArray[np.uint8]
    indices: NDArray[np.integer[Any]]  # with `indptr`, the labels as CSR
    indptr: NDArray[np.integer[Any]]

    @classmethod
    def of(cls, keys: NDArray[np.uint64], items: Anchors) -> Self:
        return cls(keys, np.packbits(items.codes > 0, axis=1), items.labels.indices, items.labels.indptr)

    def unpacked(self, bits: int, classes: int) -> Anchors:
        csr = np.ones(len(self.indices)), self.indices, self.indptr
        labels = sparse.csr_array(csr, (len(self.keys), classes), copy=True)
        return Anchors(signs(np.unpackbits(self.codes, axis=1, count=bits)), labels)


@dataclass(frozen=True)
class Likelihood:
    """Two codes share a label with probability sigmoid(theta), where theta = slope * their inner product + offset."""

    slope: float  # lambda / r
    offset: float
    cap: float = 1  # the largest share of Eq. 13's bound to take

    @classmethod
    def fitted(cls, slope: float, labels: Labels, rows: Floats, anchors: Anchors) -> "Likelihood":
        """The offset is the log of the share of pairs that are similar.

        Without it, unrelated codes predict a shared label half the time. Where few pairs share one, the only way to
        lower that is to move away from all anchors at once, and every class moves the same way.
        """
        similar = rows @ similarity(labels, anchors.labels).sum(1)
        return cls(slope, float(np.log(similar / (rows.sum() * len(anchors.codes)))))

    def table(self, bits: int) -> Floats:
        """F of Eq. 7 by the number of bits in which two codes agree."""
        return np.asarray(expit(self.slope * (2 * np.arange(bits + 1) - bits) + self.offset))

    def curvature(self, anchors: int, bits: int) -> float:
        """Eq. 13, negated, or for a short code a share of it: the gradient that a bit must exceed to flip."""
        return min(CURVATURE_SHARE if bits <= SHORT_CODE else 1, self.cap) * self.slope**2 * anchors / 4


class LabelSetCoder:
    """Labels -> codes, by B steps against a round's last anchors. Each row's steps are its own.

    Every pass over the chunk asks again, so the codes of the `common` label sets are worked out once.
    """

    def __init__(
        self, start: Callable[[Labels], Floats], anchors: Anchors, likelihood: Likelihood, common: Labels
    ) -> None:
        self.start, self.anchors, self.likelihood = start, anchors, likelihood
        common, _ = distinct(common)
        self.names, self.codes = set_names(common), self._work_out(common)

    def __call__(self, labels: Labels) -> Floats:
        names = set_names(labels)
        nearest = np.minimum(np.searchsorted(self.names, names), len(self.names) - 1)
        codes, missing = self.codes[nearest], self.names[nearest] != names
        if missing.any():
            rare, numbers = distinct(labels[missing])
            codes[missing] = self._work_out(rare)[numbers]
        return codes

    def _work_out(self, labels: Labels) -> Floats:
        codes = self.start(labels)
        for _ in range(FINAL_STEPS):
            codes = b_step(codes, labels, self.anchors, self.likelihood)
        return codes


def signs(values: NDArray[Any]) -> Floats:
    return np.where(values > 0, 1.0, -1.0)


def similarity(labels: Labels, others: Labels) -> NDArray[np.bool_]:
    """Eq. 2: which pairs share a label."""
    return np.asarray((labels @ others.T).toarray() > 0)


def agreement(codes: Floats, anchors: Floats) -> NDArray[np.int16]:
    """The number of bits in which each code agrees with each anchor."""
    return np.asarray(codes @ anchors.T + codes.shape[1], np.int16) >> 1


def pair_gradient(wanted: Floats, predicted: Floats, anchors: Floats, slope: float) -> Floats:
    """Eq. 12, and the first two terms of Eq. 7, given SB, F and B, or one bit's column of SB and of B."""
    return slope * (wanted - predicted @ anchors)


def classifier_error(codes: Floats, inner: Floats, pull: Floats) -> Floats:
    """E of Eq. 7, given W'W and LW, or the same columns of both. No array has a column for each class."""
    return codes @ inner - pull


def b_step(
    codes: Floats, labels: Labels, anchors: Anchors, likelihood: Likelihood, classifier: Floats | None = None
) -> Floats:
    """Eq. 11-13: each bit in turn becomes sign(gradient - Hessian * bit). F changes only in the rows whose bit flips.

    With a `classifier`, its error joins the gradient, and this is the V step of Eq. 7-10.
    """
    codes, table = codes.copy(), likelihood.table(codes.shape[1])
    wanted = similarity(labels, anchors.labels) @ anchors.codes
    agreeing = agreement(codes, anchors.codes)
    predicted = table.take(agreeing)
    curvature = likelihood.curvature(*anchors.codes.shape)
    if classifier is not None:
        inner, pull = classifier.T @ classifier, labels @ classifier
        curvature += 2
    for bit, column in enumerate(np.ascontiguousarray(anchors.codes.T)):
        gradient = pair_gradient(wanted[:, bit], predicted, column, likelihood.slope)
        if classifier is not None:
            gradient -= 2 * classifier_error(codes, inner[:, bit], pull[:, bit])
        flipped = np.flatnonzero(gradient * codes[:, bit] + curvature < 0)
        codes[flipped, bit] *= -1
        agreeing[flipped] += np.outer(codes[flipped, bit].astype(np.int16), column.astype(np.int16))
        predicted[flipped] = table.take(agreeing[flipped])
    return codes
