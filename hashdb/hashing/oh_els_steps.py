"""The equations of OH-ELS. Codes are -1 or 1, and arrays hold one item a row: the paper's, transposed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, sparse
from scipy.special import expit

from hashdb.hash_function import Floats, Layer
from hashdb.hashing.label_sets import Labels, distinct, set_names
from hashdb.hashing.ridge import ridge_solve
from hashdb.hashing.rows import Arrays

#: Eq. 16's matrix is singular whenever a chunk has fewer distinct codes than bits.
CLASSIFIER_RIDGE = 0.01
FUNCTION_RIDGE = 0.3
ROUNDING = 1e-6
#: Eq. 13 takes every pair to be at the sigmoid's steepest point. Few are, and the full bound freezes short codes early.
CURVATURE_SHARE = 0.3
SHORT_CODE = 32
#: B steps that take a row from its starting code to its stored one.
FINAL_STEPS = 2


@dataclass(frozen=True)
class Anchors:
    codes: Floats  # (anchors, bits)
    labels: Labels  # (anchors, classes)

    def take(self, which: NDArray[np.integer[Any]]) -> "Anchors":
        return Anchors(self.codes[which], self.labels[which])

    def joined(self, other: "Anchors") -> "Anchors":
        return Anchors(np.vstack([self.codes, other.codes]), sparse.vstack([self.labels, other.labels], format="csr"))


@dataclass(frozen=True)
class Likelihood:
    """Two codes share a label with probability sigmoid(theta), where theta = slope * their inner product + offset."""

    slope: float  # lambda / r
    offset: float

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
        table: Floats = expit(self.slope * (2 * np.arange(bits + 1) - bits) + self.offset)
        return table

    def curvature(self, anchors: int, bits: int) -> float:
        """Eq. 13, negated, or for a short code a share of it: the gradient that a bit must exceed to flip."""
        return (CURVATURE_SHARE if bits <= SHORT_CODE else 1) * self.slope**2 * anchors / 4


class Coder:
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


def start_codes(class_codes: Floats, tilt: Floats, labels: Labels) -> Floats:
    """The vote of each row's classes. The small `tilt` breaks ties."""
    return signs(labels @ class_codes + tilt)


def similarity(labels: Labels, others: Labels) -> NDArray[np.bool_]:
    """Eq. 2: which pairs share a label."""
    shared: Floats = (labels @ others.T).toarray()
    return shared > 0


def agreement(codes: Floats, anchors: Floats) -> NDArray[np.int16]:
    """The number of bits in which each code agrees with each anchor."""
    agreeing: NDArray[np.int16] = (codes @ anchors.T + codes.shape[1]).astype(np.int16) >> 1
    return agreeing


def pair_gradient(wanted: Floats, predicted: Floats, anchors: Floats, slope: float) -> Floats:
    """Eq. 12, and the first two terms of Eq. 7, given SB, F and B, or one bit's column of SB and of B."""
    return slope * (wanted - predicted @ anchors)


def classifier_error(codes: Floats, inner: Floats, pull: Floats) -> Floats:
    """E of Eq. 7, given W'W and LW, or the same columns of both. No array has a column for each class."""
    return codes @ inner - pull


def v_step(v: Floats, labels: Labels, anchors: Anchors, classifier: Floats, likelihood: Likelihood) -> Floats:
    """Eq. 7-10, against this round's anchors and the replayed ones together."""
    return _sweep(v, labels, anchors, likelihood, classifier)


def b_step(b: Floats, labels: Labels, anchors: Anchors, likelihood: Likelihood) -> Floats:
    """Eq. 11-13."""
    return _sweep(b, labels, anchors, likelihood, None)


def _sweep(
    codes: Floats, labels: Labels, anchors: Anchors, likelihood: Likelihood, classifier: Floats | None
) -> Floats:
    """Each bit in turn becomes sign(gradient - Hessian * bit). F changes only in the rows whose bit flips."""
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


def w_step(v: Floats, labels: Labels, rows: Floats, previous: Floats, alpha: float) -> Floats:
    """Eq. 15 for the classes that `previous` has, and Eq. 16 for the rest. Each code stands for `rows` items."""
    weighted = v * rows[:, None]
    gram, cross = v.T @ weighted, labels.T @ weighted
    old = len(previous)
    kept = linalg.solve(gram + alpha * np.eye(len(gram)), (cross[:old] + alpha * previous).T, assume_a="pos")
    return np.vstack([kept.T, ridge_solve(gram, cross[old:].T, CLASSIFIER_RIDGE).T])


def batch_sums(x: Floats, codes: Floats) -> Arrays:
    """One batch's share of G and K in Eq. 18, and of the means that give the bias.

    G is most of a round's time and of the state, so it is float32.
    """
    single = x.astype(np.float32)
    return {"rows": np.array(len(x)), "x": x.sum(0), "b": codes.sum(0), "xx": single.T @ single, "xb": x.T @ codes}


def hash_projection(sums: Arrays) -> Layer:
    """Eq. 18, about the means."""
    mean = sums["x"] / sums["rows"]
    gram = np.outer(-sums["x"], mean)
    gram += sums["xx"]
    # Features that hardly vary leave little but float32's rounding here, which need not be positive definite.
    gram[np.diag_indices_from(gram)] += ROUNDING * np.trace(sums["xx"])
    weights = ridge_solve(gram, sums["xb"] - np.outer(mean, sums["b"]), FUNCTION_RIDGE).T
    return Layer(weights, sums["b"] / sums["rows"] - weights @ mean)
