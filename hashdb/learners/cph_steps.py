"""The equations of Concept Preserving Hashing, on sums over a chunk's labelled rows."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import linalg

from hashdb.learners.ridge import ridge_factor, ridge_for
from hashdb.learners.rows import Arrays
from hashdb.version import Floats, Layer

RIDGE = 0.3
KEEP = 1.0


@dataclass(frozen=True)
class Moments:
    """Sums over the labelled rows, about their mean."""

    rows: int
    mean: Floats  # (d,)
    gram: Floats  # (d, d) X'X
    class_sums: Floats  # (classes, d) L'X
    class_rows: NDArray[np.int64]  # (classes,)

    @classmethod
    def centred(cls, sums: Arrays, class_rows: NDArray[np.int64]) -> "Moments":
        mean = sums["x"] / sums["rows"]
        gram = sums["xx"] - np.outer(sums["x"], mean)
        return cls(int(sums["rows"]), mean, gram, sums["lx"] - np.outer(class_rows, mean), class_rows)


def directions(moments: Moments, beta: float) -> tuple[Floats, Floats]:
    factor = ridge_factor(moments.gram, RIDGE)
    whitened = linalg.solve_triangular(factor, moments.class_sums.T, lower=True)
    basis, singular, _ = linalg.svd(whitened, full_matrices=False)
    keep = singular > max(1e-6 * singular[0], 1e-6)
    return linalg.solve_triangular(factor, basis[:, keep], lower=True, trans="T"), 2 * singular[keep] ** 2 - 1 + beta


def sequential_projection(moments: Moments, sample: Floats, bits: int, beta: float) -> Layer:
    basis, gains = directions(moments, beta)
    if not len(gains):
        return Layer(np.zeros((bits, len(basis))), np.zeros(bits))
    z = (sample - moments.mean) @ basis
    residual = bits * np.diag(gains)
    weights = np.empty((bits, len(gains)))
    for bit in range(bits):
        weights[bit] = linalg.eigh(residual, subset_by_index=[len(gains) - 1] * 2)[1][:, 0]
        explained = np.where(z @ weights[bit] > 0, 1.0, -1.0) @ z * (moments.rows / len(z))
        residual -= np.outer(explained, explained)
    weights = weights @ basis.T * np.sqrt(moments.rows)
    return Layer(weights, -weights @ moments.mean)


def preserving_projection(
    moments: Moments, targets: Floats, previous: Layer | None, alpha: float, beta: float
) -> Layer:
    basis, gains = directions(moments, beta)
    n = moments.class_rows
    center = n @ targets / n.sum()
    kept = np.zeros((len(basis), targets.shape[1]))
    if previous and KEEP:
        kept = (
            KEEP
            * ridge_for(moments.gram, RIDGE)
            * linalg.cho_solve((ridge_factor(moments.gram, RIDGE), True), previous.weights.T)
        )
    pull = 2 * moments.class_sums.T @ (n[:, None] * (targets - center) - moments.class_sums @ kept)
    weights = (kept + basis @ (basis.T @ pull / np.maximum(gains, 1)[:, None])).T
    return Layer(weights, center - weights @ moments.mean)
