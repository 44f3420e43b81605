"""Class scores by kernel ridge regression on the labelled items near a vector.

A score is near 1 for a class that surrounds the vector, and near 0 for one that is not about. Unlike a vote, the
regression counts a crowd of near copies as little more than one item.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import linalg

from hashdb.hashing.rows import Labels

Floats32 = NDArray[np.float32]

#: This many of a vector's best scores are kept, and the rest are taken as 0. More cost memory for every item.
KEPT_SCORES = 16
#: Distances this small are the sketches' rounding.
LEAST_SPREAD = 1e-12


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
