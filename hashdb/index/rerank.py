"""Re-ordering candidates by the cosine distance of their kept features."""

import zlib

import numpy as np
from numpy.typing import NDArray

from hashdb.hash_function import Floats
from hashdb.index.scan import Hits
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


def by_cosine(
    queries: Floats,
    candidates: list[NDArray[np.int64]],
    arrivals: NDArray[np.int64],
    vectors: Floats,
    mean: Floats,
    k: int,
) -> Hits:
    """Each query's k nearest candidates. `arrivals` is sorted, and names the rows of `vectors`.

    Ties go by arrival. Candidates without a vector keep the order they were given in.
    """
    centred = _unit(vectors - mean)
    found = []
    for number, (query, given) in enumerate(zip(queries, candidates, strict=True)):
        distinct, rank = np.unique(given, return_index=True)
        has_vector = np.isin(distinct, arrivals, assume_unique=True)
        distances = np.full(len(distinct), NO_VECTOR)
        # Half the squared distance of unit vectors is 1 - cosine, and is exactly zero for a copy.
        rows = np.searchsorted(arrivals, distinct[has_vector])
        if np.array_equal(query, mean.astype(query.dtype)):  # it has no direction from there, so compare it as given
            apart = _unit(vectors[rows].astype(np.float64)) - _unit(query[None].astype(np.float64))
        else:
            apart = centred[rows] - _unit(query[None] - mean)
        distances[has_vector] = np.square(apart).sum(axis=1) / 2
        order = np.lexsort((np.where(has_vector, distinct, rank), distances))[:k]
        found.append((np.full(len(order), number), distinct[order], distances[order]))
    return Hits(*(np.concatenate(column) for column in zip(*found, strict=True)))


def _unit(vectors: Floats) -> Floats:
    """A vector at the mean has no direction. It gets one of its own, at right angles to all others."""
    length = np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.hstack([vectors / np.where(length > 0, length, 1), length == 0])
