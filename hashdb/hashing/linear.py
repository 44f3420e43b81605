"""The fitting that learners share: feature maps, ridge regression, principal axes and iterative quantisation."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike
from scipy import linalg

from hashdb.hash_function import FeatureMap, Floats, HashFunction, Layer
from hashdb.hashing.rows import Arrays, Chunk, Rows
from hashdb.scale import FEWEST_ROWS, NARROWEST, lengths_of

MAX_HIDDEN = 4096  # the sums grow as its square
#: Fewer rows say too little of the others to choose their centre, or the directions that tell them apart.
TOO_FEW = 32
#: Vectors have one length if its standard deviation is under this share of it.
ALIKE = 0.02
FUNCTION_RIDGE = 0.3  # more suits few rows, and fits their codes less closely
ROUNDING = 1e-6  # the share of its trace that covers a float32 Gram matrix's error
ITERATIONS = 50  # of ITQ: more settle the rotation further, for a pass over the sample each


def first_feature_map(chunk: Chunk, modality: str, hidden: int, random: np.random.Generator) -> FeatureMap:
    """Centre on this chunk's mean, scale to length one, and append `hidden` random ReLU units.

    Features that are never negative are counts or energies, whose few large values would drown the rest, so they
    take a square root first. If the vectors all have one length, it says nothing, and so any other is taken alike.
    """

    def summarise(rows: Rows) -> Arrays:
        vectors = rows.vectors[modality]
        lengths = lengths_of(vectors)
        return {
            "lengths": np.array([lengths.sum(), lengths @ lengths]),
            "rows": np.array(rows.present[modality].sum()),
            "negative": np.array((vectors < 0).sum()),
            "values": vectors.sum(0, dtype=np.float64),
            "roots": np.sqrt(np.abs(vectors), dtype=np.float64).sum(0),
        }

    sums = chunk.total(summarise)
    root = not sums["negative"]
    center, (length, square) = sums["roots" if root else "values"] / sums["rows"], sums["lengths"] / sums["rows"]
    alike = sums["rows"] >= FEWEST_ROWS and len(center) >= NARROWEST and 0 < square <= (1 + ALIKE**2) * length**2
    trusted = trusted_center(center / (np.sqrt(length) if root else length) if alike else center, int(sums["rows"]))
    feature_map = FeatureMap(trusted, root, unit=True, normalize=bool(alike))
    if not hidden:
        return feature_map
    # This scale gives the units together about the variance of the vector they extend.
    weights = random.standard_normal((hidden, len(center))) * np.sqrt(2 / hidden)
    return replace(feature_map, hidden=Layer(weights, np.zeros(hidden)))


def trusted_center(mean: Floats, rows: int) -> Floats:
    """A few rows' mean lies beside them, far from the rest. Only the level that its values share is like theirs."""
    return (
        mean if rows >= TOO_FEW or len(mean) < NARROWEST else mean.mean() + (mean - mean.mean()) * (rows - 1) / TOO_FEW
    )


def random_function(feature_map: FeatureMap, bits: int, random: np.random.Generator, last_k: int = 1) -> HashFunction:
    """Random hyperplanes through the centre, for want of labels: Hamming distance then follows the angle."""
    weights = np.zeros((bits, feature_map.size))
    weights[:, : len(feature_map.center)] = random.standard_normal((bits, len(feature_map.center)))
    return HashFunction(feature_map, Layer(weights, np.zeros(bits)), last_k)


def ridge_factor(gram: Floats, share: float) -> Floats:
    """The lower Cholesky factor of `gram` plus a ridge of `share` of its mean eigenvalue, which suits any scale."""
    ridged = np.array(gram, np.float64, order="C").T  # symmetric, so this is the column order LAPACK wants
    # Never zero: constant features have a Gram matrix of rounding error.
    ridged[np.diag_indices_from(ridged)] += max(share * float(np.trace(gram)) / len(gram), 1e-6)
    return np.asarray(linalg.cholesky(ridged, lower=True, overwrite_a=True, check_finite=False))


def ridge_solve(gram: Floats, cross: Floats, share: float) -> Floats:
    """(gram + ridge)^-1 cross: (d, d) and (d, outputs) -> (d, outputs)."""
    return np.asarray(linalg.cho_solve((ridge_factor(gram, share), True), cross, check_finite=False))


def batch_sums(x: Floats, codes: Floats) -> Arrays:
    """One batch's share of G and K in OH-ELS's Eq. 18, and of the means that give the bias.

    G is most of a round's time and of the state, so it is float32.
    """
    single = x.astype(np.float32)
    return {"rows": np.array(len(x)), "x": x.sum(0), "b": codes.sum(0), "xx": single.T @ single, "xb": x.T @ codes}


def code_sums(chunk: Chunk, name: str, feature_map: FeatureMap, codes_of: Callable[[Rows], Floats]) -> Arrays:
    """The `batch_sums` of the rows that have this modality and a code. A row of zeros is no code."""

    def summarise(rows: Rows) -> Arrays:
        codes = codes_of(rows)
        wanted = rows.present[name] & codes.any(axis=1)
        return batch_sums(feature_map(rows.vectors[name][wanted]), codes[wanted])

    return chunk.total(summarise)


def hash_projection(sums: Arrays) -> Layer:
    """OH-ELS's Eq. 18, about the means."""
    mean = sums["x"] / sums["rows"]
    gram = np.outer(-sums["x"], mean)
    gram += sums["xx"]
    # Features that hardly vary leave little but float32's rounding here, which need not be positive definite.
    gram[np.diag_indices_from(gram)] += ROUNDING * np.trace(sums["xx"])
    weights = ridge_solve(gram, sums["xb"] - np.outer(mean, sums["b"]), FUNCTION_RIDGE).T
    return Layer(weights, sums["b"] / sums["rows"] - weights @ mean)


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
