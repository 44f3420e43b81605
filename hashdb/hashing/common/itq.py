"""Iterative quantisation (Gong and Lazebnik, 2011): bits that keep near vectors near, learned without labels."""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from hashdb.hash_function import Floats

ITERATIONS = 50  # more settle the rotation further, for a pass over the sample each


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
    """(n, width) centred rows -> (bits, width) directions whose signs lose little of the principal components.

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
