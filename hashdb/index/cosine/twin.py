"""The cosine kernel's twin in NumPy. It decodes every allowed row, and so misses none."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from hashdb.hash_function import Floats
from hashdb.index.cosine.arguments import CosineQuery, CosineSegment
from hashdb.index.cosine.rotation import rotate

#: Values decoded at a time, to bound the memory that they take.
DECODED_VALUES = 2**18
#: Covers the relative rounding of float32 sums.
ROUNDING = 2e-5


def nearest(segments: Sequence[CosineSegment], query: CosineQuery) -> NDArray[np.uint64]:
    """Sorted keys: a distance's float32 bits << 32 | an arrival."""
    parts = [part for segment in segments for part in _distances(segment, query)]
    if not parts or not query.k:
        return np.empty(0, np.uint64)
    arrivals, distances, errors = map(np.concatenate, zip(*parts, strict=True))
    exact = query.exact and query.vector.any()  # a zero query's distances have no error, and all tie
    errors *= exact
    limit = np.float32(query.radius)
    if len(distances) >= query.k:
        limit = min(limit, np.partition(distances + errors, query.k - 1)[query.k - 1])
    lowest = np.maximum(distances - errors, 0)
    near = lowest <= limit
    keys: NDArray[np.uint64] = np.sort(lowest[near].view(np.uint32).astype(np.uint64) << 32 | arrivals[near])
    return keys if exact else keys[: query.k]


def _distances(segment: CosineSegment, query: CosineQuery) -> Iterator[tuple[NDArray[np.uint32], Floats, Floats]]:
    """Arrivals, their distances, and at most how wrong each is."""
    sketches, allowed, sets, penalties = segment
    length = np.linalg.norm(query.vector.astype(np.float64))
    point = rotate(query.vector[None].astype(np.float64) / (length or 1) - sketches.mean)
    wanted = np.arange(len(sketches))
    if allowed is not None:
        wanted = np.flatnonzero(np.unpackbits(allowed.view(np.uint8), count=len(sketches), bitorder="little"))
    step = DECODED_VALUES // point.size
    for start in range(0, len(wanted), step):
        positions = wanted[start : start + step]
        apart, norms, errors = sketches.points(positions) - point, sketches.norms[positions], sketches.errors[positions]
        # The cosine with the decoded vector, whose length is not quite one.
        distances = (np.vecdot(apart, apart) - (norms - 1) ** 2) / np.where(norms > 0, 2 * norms, 1)
        distances = np.where((norms > 0) & (length > 0), np.clip(distances, 0, 2), 1)
        # An error in angle moves the cosine by at most that times the angle's sine.
        errors = errors * np.minimum(1, np.sqrt(2 * distances) + 2 * errors)
        if sets is not None and penalties is not None:
            distances += penalties[sets.of_rows[positions]]
        yield sketches.arrivals[positions], distances, errors + ROUNDING * distances
