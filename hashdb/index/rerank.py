"""Re-ordering candidates by the cosine distance of their kept features."""

import zlib

import numpy as np
from numpy.typing import NDArray

from hashdb.hash_function import Floats
from hashdb.index.weights import Weights

#: An item at most this many detail bits from the query is a near-duplicate, whatever its class bits say.
NEAR_DUPLICATE_BITS = 4
#: Given to a candidate that lacks the query's modality. Cosine distances end at 2, so these come last.
NO_VECTOR = 3.0


def fingerprints(vectors: NDArray[np.float32]) -> NDArray[np.uint32]:
    """Equal vectors get equal fingerprints, which is how an exact copy of a query is found under any method."""
    return np.array([zlib.crc32(row) for row in np.ascontiguousarray(vectors + np.float32(0))], np.uint32)


def detail_only(weights: Weights, detail_bits: int) -> Weights:
    """Plain Hamming distance on the last `detail_bits` bits."""
    signed = np.sign(weights.signed)
    signed[:, : signed.shape[1] - detail_bits] = 0
    return Weights(signed, np.zeros_like(weights.base))


def is_at(queries: Floats, mean: Floats) -> NDArray[np.bool_]:
    return np.asarray((queries == mean.astype(queries.dtype)).all(axis=-1))


def by_cosine(query: Floats, vectors: Floats, mean: Floats) -> Floats:
    """1 - cosine about `mean`. A query at the mean has no direction from there, and is compared as given."""
    mean = np.zeros(len(mean)) if is_at(query, mean) else mean
    # Half the squared distance of unit vectors is 1 - cosine, and is exactly zero for a copy.
    distances: Floats = np.square(_unit(vectors - mean) - _unit(query[None] - mean)).sum(axis=1) / 2
    return distances


def _unit(vectors: Floats) -> Floats:
    """A vector at the mean has no direction. It gets one of its own, at right angles to all others."""
    length = np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.hstack([vectors / np.where(length > 0, length, 1), length == 0])
