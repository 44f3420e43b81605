"""A fixed random rotation for each width, which spreads any vector evenly over its values.

Each round flips signs and applies a Hadamard matrix to groups of 64 values, taken at a stride so that the rounds mix
the groups. It needs no stored matrix, and `kernel/cosine.c` computes the same one.
"""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from hashdb.hash_function import Floats
from hashdb.index import native

GROUP = 64
#: Two rounds reach every value at most widths. The third makes the values of a sparse vector Gaussian.
ROUNDS = 3


def padded_width(width: int) -> int:
    return -(-width // GROUP) * GROUP


def rotate(vectors: Floats) -> NDArray[np.float32]:
    """(n, width) -> (n, padded width)."""
    if not native.PATHS:
        return rotate_in_numpy(vectors)
    points = np.zeros((len(vectors), padded_width(vectors.shape[1])), np.float32)
    points[:, : vectors.shape[1]] = vectors
    native.core.rotate(points, points.shape[1])
    return points


def rotate_in_numpy(vectors: Floats) -> NDArray[np.float32]:
    count, width = vectors.shape
    padded = padded_width(width)
    # BLAS sums in an order that depends on a row's place. In float64 that rounds away, so copies stay equal.
    columns = np.zeros((padded, count))
    columns[:width] = vectors.T
    for matrices in _rounds(padded):
        columns = matrices @ columns.reshape(GROUP, padded // GROUP, count).transpose(1, 0, 2)
    return np.ascontiguousarray(columns.reshape(padded, count).T, np.float32)


def unrotate(rotated: Floats, width: int) -> NDArray[np.float32]:
    """The inverse of `rotate`."""
    count, padded = rotated.shape
    columns = rotated.T.reshape(padded // GROUP, GROUP, count)
    for matrices in _rounds(padded)[::-1]:
        columns = (matrices.transpose(0, 2, 1) @ columns).transpose(1, 0, 2).reshape(padded // GROUP, GROUP, count)
    return np.ascontiguousarray(columns.reshape(padded, count)[:width].T, np.float32)


@lru_cache(maxsize=16)
def _rounds(padded: int) -> NDArray[np.float64]:
    """(round, group, output, input): the Hadamard matrix with each group's signs folded in."""
    mixed = np.arange(1, ROUNDS * padded + 1, dtype=np.uint32) * np.uint32(0x9E3779B1)
    mixed = (mixed ^ mixed >> 15) * np.uint32(0x85EBCA6B)
    mixed = (mixed ^ mixed >> 13) * np.uint32(0xC2B2AE35)
    signs = np.where(mixed >> 31, -1, 1).reshape(ROUNDS, -1, 1, GROUP)
    index = np.arange(GROUP)
    hadamard = np.where(np.bitwise_count(index[:, None] & index) & 1, -1, 1) / np.sqrt(GROUP)
    rounds: NDArray[np.float64] = signs * hadamard
    return rounds
