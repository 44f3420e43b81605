"""The equations of Concept Preserving Hashing, on sums over a chunk's labelled rows.

Arrays hold one item a row, so X here is the paper's X transposed. The similarity of Eq. 4 is S = 2LL' - 11' - I, and
X is centred, so X'SX = 2 (L'X)'(L'X) - X'X: no array has a row and a column for each item.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, sparse

from hashdb.hash_function import Floats, Layer
from hashdb.hashing.common.ridge import ridge_factor
from hashdb.hashing.rows import Arrays

#: A share of the mean eigenvalue of X'X, not counting those that too few rows leave at zero. More fits less noise.
RIDGE = 0.05
#: Round 1 looks for each bit among this many of the best directions, or among `bits` if that is more.
DIRECTIONS = 128  # more leave each bit a wider choice, and a larger eigenproblem
#: Class means that differ in fewer directions cannot give the bits different cuts, so all others are searched too.
FEWEST_DIRECTIONS = 3  # more tells a class's items apart better, and costs mAP
#: Among equal eigenvalues the direction with more variance wins, by this much, so that rounding does not choose.
TIE_BREAK = 1e-4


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

    @property
    def class_means(self) -> Floats:
        return self.mean + self.class_sums / self.class_rows[:, None]


def similarity_directions(moments: Moments, beta: float, count: int = 0) -> tuple[Floats, Floats]:
    """Eq. 9's matrix X'SX + beta X'X, as its eigenvectors (d, k) and falling eigenvalues against X'X plus a ridge.

    First come the directions in which the classes' means differ. All others share the eigenvalue beta - 1, and Eq. 7
    is zero in them. If the first are fewer than `count`, those with the most variance make up the number.
    """
    factor = ridge_factor(moments.gram, RIDGE * max(1, len(moments.gram) / moments.rows))
    whitened = linalg.solve_triangular(factor, moments.class_sums.T, lower=True)
    basis, singular, _ = linalg.svd(whitened, full_matrices=False)
    real = singular > 1e-6 * singular[0]
    basis, gains = basis[:, real], 2 * singular[real] ** 2 - 1 + beta
    if (wanted := min(count, len(basis)) - len(gains)) > 0:
        variances, axes = linalg.eigh(moments.gram, subset_by_index=[len(basis) - wanted, len(basis) - 1])
        axes = factor.T @ axes[:, variances > 1e-6 * variances[-1]][:, ::-1]
        others, lengths = linalg.qr(np.hstack([basis, axes / np.linalg.norm(axes, axis=0)]), mode="economic")
        others = others[:, len(gains) :][:, np.abs(np.diag(lengths))[len(gains) :] > 1e-3]
        basis = np.hstack([basis, others])
        gains = np.concatenate([gains, beta - 1 - TIE_BREAK * np.arange(others.shape[1])])
    return linalg.solve_triangular(factor, basis, lower=True, trans="T"), gains


def similarity_budget(moments: Moments, bits: int) -> float:
    """R starts as this multiple of S: about what `bits` bits can use up. With more, the commonest classes take all."""
    return bits / 3 * moments.rows / float(moments.class_rows.sum())


def sequential_projection(moments: Moments, sample: Floats, bits: int, beta: float) -> Layer:
    """Eq. 9, a bit at a time: h is the sign of the best direction for R, which starts as S and then loses h h'.

    The bit's weights are the least-squares fit to h, which moves its boundary out of the classes it cut through.
    """
    basis, gains = similarity_directions(moments, beta)
    if len(gains) < FEWEST_DIRECTIONS:
        basis, gains = similarity_directions(moments, beta, max(bits, DIRECTIONS))
    basis, gains = basis[:, : max(bits, DIRECTIONS)], gains[: max(bits, DIRECTIONS)]
    z = (sample - moments.mean) @ basis
    residual = np.diag(gains) * similarity_budget(moments, bits)  # Z'RZ
    chosen = np.zeros((bits, len(gains)))
    for bit in range(bits):
        direction = linalg.eigh(residual, subset_by_index=[len(gains) - 1] * 2)[1][:, 0]
        h = np.sign(z @ direction)
        # An eigenvector's sign is arbitrary, and rounding must not choose it.
        h *= np.copysign(1, h @ np.cos(np.arange(len(z)) + bit))
        explained = h @ z * (moments.rows / len(z))
        chosen[bit] = explained / (np.linalg.norm(explained) or 1)
        residual -= np.outer(explained, explained)
    weights = chosen @ basis.T * np.sqrt(moments.rows)
    return Layer(weights, -weights @ moments.mean)


def blended_targets(labels: "sparse.csr_array[np.float64]", targets: Floats) -> Floats:
    """For each class, the sum over its rows of their labels' mean target. With one label a row, rows * its target.

    Classes that share most of their rows cannot have their means far apart, and Eq. 11 would fit noise to put them so.
    """
    counts = np.maximum(np.diff(labels.indptr), 1)
    return np.asarray(labels.T @ (labels @ targets / counts[:, None]))


def reference_pull(moments: Moments, targets: Floats) -> Floats:
    """X'S*Psi of Eq. 7, (d, bits), where each class has as many references as rows, all at its target."""
    return 2 * moments.class_sums.T @ (moments.class_rows[:, None] * targets)


def preserving_weights(moments: Moments, targets: Floats, beta: float) -> Floats:
    """Eq. 11 without its minus sign, (bits, d). The classes' means land about on their targets.

    A class of one or two rows has an eigenvalue near or below zero. The floor stops that blowing it up or mirroring it.
    """
    basis, gains = similarity_directions(moments, beta)
    return (reference_pull(moments, targets).T @ basis / np.maximum(gains, 1)) @ basis.T


def preserving_projection(moments: Moments, targets: Floats, beta: float, previous: Layer, coverage: float) -> Layer:
    """Keep 1 - `coverage` of the previous function, and let Eq. 11 make up the rest of the way to the targets."""
    kept = Layer((1 - coverage) * previous.weights, (1 - coverage) * previous.bias)
    missing = targets - kept(moments.class_means)
    shared = moments.class_rows @ missing / moments.class_rows.sum()
    weights = preserving_weights(moments, missing - shared, beta)
    # The bias moves every class, so a chunk gets only its share of it.
    return Layer(kept.weights + weights, kept.bias + coverage * shared - weights @ moments.mean)
