"""Iterative quantisation (Gong and Lazebnik, 2011): bits that describe looks, learned without labels."""

import numpy as np

from hashdb.version import Floats

ITERATIONS = 30


def itq(centred: Floats, bits: int, random: np.random.Generator) -> Floats:
    """(n, width) centred rows -> (bits, width) directions whose signs lose little of the principal components."""
    axes = np.linalg.svd(centred, full_matrices=False)[2][:bits]
    rotation = np.linalg.qr(random.standard_normal((bits, len(axes))))[0].T
    components = centred @ axes.T
    for _ in range(ITERATIONS):
        left, _, right = np.linalg.svd(components.T @ np.sign(components @ rotation), full_matrices=False)
        rotation = left @ right
    directions: Floats = rotation.T @ axes
    return directions
