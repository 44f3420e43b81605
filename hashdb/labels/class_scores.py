"""Class scores by kernel ridge regression on the labelled items near a vector, and their probabilities.

A score is near 1 for a class that surrounds the vector, and near 0 for one that is not about. Unlike a vote, the
regression counts a crowd of near copies as little more than one item.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, special

from hashdb.hash_function import Floats
from hashdb.hashing.rows import Labels

Floats32 = NDArray[np.float32]

#: This many of a vector's best scores are kept, and the rest are taken as 0. More cost memory for every item.
KEPT_SCORES = 16
#: Distances this small are the sketches' rounding.
LEAST_SPREAD = 1e-12

#: The calibration's weights on a score, on its root, and on 1, for a store with too few labels to say. With the root,
#: a class with a little support stands far above one with none, as it does in real data.
USUAL = {False: (0.5, 9.0, 0.0), True: (2.0, 5.0, -4.5)}  # by whether items have several labels
#: How firmly the weights are held to those. More suits few labels, and fits many less closely.
FIRMNESS = 0.1
#: A step of Newton's method moves no weight further than this, so that it cannot overshoot.
STEPS, LONGEST_STEP = 25, 1.0


class Scores(NamedTuple):
    """Each row's best classes, best first."""

    classes: NDArray[np.int32]  # (rows, kept)
    values: Floats32

    @classmethod
    def of(cls, values: Floats32, classes: NDArray[np.intp], in_use: NDArray[np.intp], kept: int) -> "Scores":
        """`values` has a column for each of `classes`. Where those are too few, others in use make up the number."""
        others = np.setdiff1d(in_use[:kept], classes, assume_unique=True)
        classes, values = np.concatenate([classes, others]), np.pad(values, ((0, 0), (0, len(others))))
        best = np.argsort(-values, axis=1, kind="stable")[:, :kept]
        return cls(classes[best].astype(np.int32), np.take_along_axis(values, best, axis=1))

    @classmethod
    def joined(cls, parts: Sequence["Scores"]) -> "Scores":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def take(self, rows: NDArray[np.intp]) -> "Scores":
        return Scores(self.classes[rows], self.values[rows])

    def among(self, labels: Labels) -> NDArray[np.bool_]:
        """Whether each row has each of its kept classes."""
        rows = np.repeat(np.arange(len(self.classes)), self.classes.shape[1])
        return np.asarray(labels[rows, self.classes.ravel()]).reshape(self.classes.shape) > 0


def targets(labels: Labels) -> tuple[Floats32, NDArray[np.intp]]:
    """A dense column for each class that any of these rows has, and those classes."""
    classes, columns = np.unique(labels.indices, return_inverse=True)
    dense = np.zeros((labels.shape[0], len(classes)), np.float32)
    dense[np.repeat(np.arange(len(dense)), np.diff(labels.indptr)), columns] = 1
    return dense, classes.astype(np.intp)


def squared_distances(rows: Floats32, others: Floats32) -> Floats32:
    """Both should be about a point near them, or float32 loses the small distances."""
    squares: Floats32 = rows @ others.T
    squares *= -2
    squares += np.vecdot(rows, rows)[:, None]
    squares += np.vecdot(others, others)
    return np.maximum(squares, 0, out=squares)


def kernel(squares: Floats32, reach: float) -> Floats32:
    """Gaussian: it falls to 1 / e at a squared distance of `reach`."""
    return np.asarray(np.exp(squares * np.float32(-1 / max(reach, LEAST_SPREAD))))


def factor(gram: Floats32, ridge: float) -> Floats32:
    """The lower Cholesky factor of `gram` plus the ridge. It overwrites `gram`."""
    gram.flat[:: len(gram) + 1] += ridge
    return np.asarray(linalg.lapack.spotrf(gram.T, lower=True, overwrite_a=True)[0])


def solve(lower: Floats32, right: Floats32) -> Floats32:
    return np.asarray(linalg.lapack.spotrs(lower, right, lower=True)[0])


@dataclass(frozen=True)
class Calibration:
    """From scores to probabilities, by a logistic regression fitted on items scored without their labels."""

    weights: Floats
    #: If so, each class has its own chance. Otherwise a row's chances add up to one.
    several_labels: bool

    @classmethod
    def fitted(cls, held_out: Scores, labels: Labels, classes: int, several_labels: bool) -> "Calibration":
        features, counts = _features(held_out, classes)
        has, sizes = held_out.among(labels), np.diff(labels.indptr)[:, None]
        truth = np.hstack([has, sizes - has.sum(axis=1, keepdims=True)]) / (1 if several_labels else sizes)
        fitted = cls(usual := np.array(USUAL[several_labels]), several_labels)
        for _ in range(STEPS):
            chances = fitted._chances(features, counts)
            expected = chances * counts
            gradient = np.tensordot(expected - truth, features) + FIRMNESS * (fitted.weights - usual)
            spread = features if several_labels else features - np.sum(expected[..., None] * features, 1, keepdims=True)
            variances = expected * (1 - chances) if several_labels else expected
            hessian = np.tensordot(variances[..., None] * spread, spread, ([0, 1], [0, 1])) + FIRMNESS * np.eye(3)
            step = np.linalg.solve(hessian, gradient)
            weights = fitted.weights - step / max(1, np.abs(step).max() / LONGEST_STEP)
            fitted = cls(weights, several_labels)
            if np.abs(step).max() < 1e-3:
                break
        return fitted

    def probabilities(self, scores: Scores, classes: int) -> Floats:
        """(rows, kept + 1): of each kept class, and then of any one of the others. `classes` counts both kinds."""
        # A fit may turn down at the highest scores, or on labels that are noise. The best score stays the likeliest.
        return -np.sort(-self._chances(*_features(scores, classes)), axis=1)

    def _chances(self, features: Floats, counts: NDArray[np.int_]) -> Floats:
        logits = features @ self.weights
        if self.several_labels:
            return np.asarray(special.expit(logits))
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        return np.asarray(odds / (odds @ counts)[:, None])


def _features(scores: Scores, classes: int) -> tuple[Floats, NDArray[np.int_]]:
    """(rows, kept + 1, 3), and how many classes each column stands for."""
    values = np.pad(np.clip(scores.values, 0, 1).astype(np.float64), ((0, 0), (0, 1)))
    kept = scores.values.shape[1]
    return np.stack([values, np.sqrt(values), np.ones_like(values)], axis=-1), np.array([1] * kept + [classes - kept])
