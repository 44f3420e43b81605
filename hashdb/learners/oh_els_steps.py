"""The equations of OH-ELS. Codes are -1 or 1, and arrays hold one item a row: the paper's, transposed."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, sparse
from scipy.special import expit

from hashdb.learners.label_sets import Labels, distinct
from hashdb.learners.ridge import ridge_solve
from hashdb.learners.rows import Arrays
from hashdb.version import Floats, Layer

#: Eq. 16's matrix is singular whenever a chunk has fewer distinct codes than bits.
CLASSIFIER_RIDGE = 0.01
FUNCTION_RIDGE = 0.3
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

    def curvature(self, anchors: int) -> float:
        """Eq. 13, negated: a bound on the second derivative by one bit."""
        return self.slope**2 * anchors / 4


@dataclass(frozen=True)
class Coder:
    """Labels -> codes, by B steps against a round's last anchors. Each row's steps are its own."""

    class_codes: Floats  # (classes, bits)
    tilt: Floats  # (bits,)
    anchors: Anchors
    likelihood: Likelihood

    def __call__(self, labels: Labels) -> Floats:
        labels, numbers = distinct(labels)
        codes = start_codes(labels, self.class_codes, self.tilt)
        for _ in range(FINAL_STEPS):
            codes = b_step(codes, labels, self.anchors, self.likelihood)
        return codes[numbers]


def signs(values: NDArray[Any]) -> Floats:
    return np.where(values > 0, 1.0, -1.0)


def start_codes(labels: Labels, class_codes: Floats, tilt: Floats) -> Floats:
    """The vote of each row's classes. The small `tilt` breaks ties."""
    return signs(labels @ class_codes + tilt)


def similarity(labels: Labels, others: Labels) -> NDArray[np.bool_]:
    """Eq. 2: which pairs share a label."""
    shared: Floats = (labels @ others.T).toarray()
    return shared > 0


def pair_errors(codes: Floats, anchors: Floats, similar: NDArray[np.bool_], table: Floats) -> Floats:
    """S - F, (n, anchors). Its product with the anchors and the slope is Eq. 12, and the first two terms of Eq. 7."""
    agreeing = (codes @ anchors.T + codes.shape[1]).astype(np.intp) >> 1
    errors: Floats = similar - table[agreeing]
    return errors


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
    """Each bit in turn becomes sign(gradient - Hessian * bit). Only rows whose bit flips have new errors."""
    codes, bits = codes.copy(), codes.shape[1]
    similar, table = similarity(labels, anchors.labels), likelihood.table(bits)
    errors = pair_errors(codes, anchors.codes, similar, table)
    curvature = likelihood.curvature(len(anchors.codes))
    if classifier is not None:
        inner, pull = classifier.T @ classifier, labels @ classifier
        curvature += 2
    for bit, column in enumerate(np.ascontiguousarray(anchors.codes.T)):
        gradient = likelihood.slope * (errors @ column)
        if classifier is not None:
            gradient -= 2 * classifier_error(codes, inner[:, bit], pull[:, bit])
        flipped = np.flatnonzero(gradient * codes[:, bit] + curvature < 0)
        if len(flipped):
            codes[flipped, bit] *= -1
            errors[flipped] = pair_errors(codes[flipped], anchors.codes, similar[flipped], table)
    return codes


def w_step(v: Floats, labels: Labels, rows: Floats, previous: Floats, alpha: float) -> Floats:
    """Eq. 15 for the classes that `previous` has, and Eq. 16 for the rest. Each code stands for `rows` items."""
    weighted = v * rows[:, None]
    gram, cross = v.T @ weighted, labels.T @ weighted
    old = len(previous)
    kept = linalg.solve(gram + alpha * np.eye(len(gram)), (cross[:old] + alpha * previous).T, assume_a="pos")
    return np.vstack([kept.T, ridge_solve(gram, cross[old:].T, CLASSIFIER_RIDGE).T])


def batch_sums(x: Floats, codes: Floats) -> Arrays:
    """One batch's share of G and K in Eq. 18, and of the means that give the bias."""
    return {"rows": np.array(len(x)), "x": x.sum(0), "b": codes.sum(0), "xx": x.T @ x, "xb": x.T @ codes}


def hash_projection(sums: Arrays) -> Layer:
    """Eq. 18, about the means."""
    mean = sums["x"] / sums["rows"]
    gram, cross = sums["xx"] - np.outer(sums["x"], mean), sums["xb"] - np.outer(mean, sums["b"])
    weights = ridge_solve(gram, cross, FUNCTION_RIDGE).T
    return Layer(weights, sums["b"] / sums["rows"] - weights @ mean)
