"""The linear algebra that learners share: ridge regression, principal axes and iterative quantisation."""

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike
from scipy import linalg

from hashdb.hash_function import Floats

ITERATIONS = 50  # of ITQ: more settle the rotation further, for a pass over the sample each


def ridge_factor(gram: Floats, share: float) -> Floats:
    """The lower Cholesky factor of `gram` plus a ridge of `share` of its mean eigenvalue, which suits any scale."""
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


class Spectrum(NamedTuple):
    """A sample's leading principal axes, largest first."""

    axes: Floats  # (count, width)
    variances: Floats  # (count,)


def spectrum(centred: Floats, count: int, random: np.random.Generator) -> Spectrum:
    """By subspace iteration, so the cost is linear in the width. A small sample's axes are made up to `count`."""
    width = centred.shape[1]
    basis = random.standard_normal((width, min(width, count + 32))).astype(centred.dtype)
    for _ in range(3):
        grown = centred.T @ (centred @ basis)
        # A trace of the old basis keeps the directions that the sample does not span random.
        grown += (1e-5 * np.abs(grown).max() or 1) * basis
        basis = linalg.qr(grown, mode="economic", check_finite=False)[0]
    components = (centred @ basis).astype(np.float64)
    variances, turn = np.linalg.eigh(components.T @ components / len(centred))
    return Spectrum((basis @ turn).T[::-1][:count], np.maximum(variances[::-1][:count], 0))


def nearest_orthonormal(matrix: Floats) -> Floats:
    left, _, right = np.linalg.svd(matrix, full_matrices=False)
    return np.asarray(left @ right)


def itq(
    centred: Floats, bits: int, random: np.random.Generator, whiten: bool = False, start: Floats | None = None
) -> Floats:
    """Iterative quantisation (Gong and Lazebnik, 2011): bits that keep near vectors near, learned without labels.

    (n, width) centred rows -> (bits, width) directions whose signs lose little of the principal components.
    `whiten` damps the largest components, so the bits repeat each other less and tell near neighbours apart better.
    `start` is a set of directions to refine. With more bits than dimensions, the rotation is a tight frame.
    """
    if bits == 0:
        return np.zeros((0, centred.shape[1]))
    axes, variances = spectrum(centred, bits, random)
    if whiten and variances.any():
        axes = axes / np.sqrt(1 + 2 * variances / variances.mean())[:, None]
    components = centred @ axes.T.astype(centred.dtype)
    rotation = nearest_orthonormal(random.standard_normal((len(axes), bits)) if start is None else axes @ start.T)
    for _ in range(ITERATIONS):
        signs = np.sign(components @ rotation.astype(centred.dtype))
        # The old rotation settles the directions that a small sample leaves free.
        rotation = nearest_orthonormal(components.T @ signs + 1e-3 * rotation)
    return np.asarray(rotation.T @ axes)
