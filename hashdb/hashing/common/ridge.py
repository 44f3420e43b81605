"""Least squares with a ridge that follows the data's scale, so one default suits any features."""

import numpy as np
from numpy.typing import DTypeLike
from scipy import linalg

from hashdb.hash_function import Floats


def ridge_factor(gram: Floats, share: float) -> Floats:
    """The lower Cholesky factor of `gram` plus a ridge of `share` of its mean eigenvalue."""
    ridged = np.array(gram, np.float64, order="C").T  # symmetric, so this is the column order LAPACK wants
    # Never zero: constant features have a Gram matrix of rounding error.
    ridged[np.diag_indices_from(ridged)] += max(share * float(np.trace(gram)) / len(gram), 1e-6)
    return np.asarray(linalg.cholesky(ridged, lower=True, overwrite_a=True, check_finite=False))


def ridge_solve(gram: Floats, cross: Floats, share: float) -> Floats:
    """(gram + ridge)^-1 cross: (d, d) and (d, outputs) -> (d, outputs)."""
    return np.asarray(linalg.cho_solve((ridge_factor(gram, share), True), cross, check_finite=False))


def triangle(gram: Floats) -> Floats:
    """A symmetric matrix as the state keeps it."""
    return np.asarray(gram[np.tri(len(gram), dtype=bool)], np.float32)


def square(triangle: Floats, dtype: DTypeLike = np.float64) -> Floats:
    lower = np.tri(int(np.sqrt(2 * len(triangle))), dtype=bool)
    gram = np.empty(lower.shape, dtype)
    gram[lower] = gram.T[lower] = triangle
    return gram
