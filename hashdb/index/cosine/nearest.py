"""One query's nearest rows by cosine distance, or by the blend. `kernel/cosine.h` has the same two structs."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hashdb.hash_function import Floats
from hashdb.index import native
from hashdb.index.cosine.rotation import rotate
from hashdb.index.cosine.row_labels import LabelSets
from hashdb.index.cosine.sketches import Sketches
from hashdb.limits import MAX_ITEMS

#: A sketch puts a copy of the query at most this far away.
COPY_DISTANCE = 1e-6
#: Values decoded at a time, to bound the memory that they take.
DECODED_VALUES = 2**18
#: Covers the relative rounding of float32 sums.
ROUNDING = 2e-5
_LARGEST = float(np.finfo(np.float32).max)


class CosineSegment(NamedTuple):
    sketches: Sketches
    #: A bit for each position. None allows every row.
    allowed: NDArray[np.uint32] | None = None
    #: For a blend, both: each set's penalty is added to the distances of its rows.
    sets: LabelSets | None = None
    penalties: NDArray[np.float32] | None = None

    @property
    def compiled(self) -> tuple[object, ...]:
        return self.sketches.compiled, self.allowed, None if self.sets is None else self.sets.compiled, self.penalties

    def allows(self, positions: NDArray[np.uint32]) -> NDArray[np.bool_]:
        if self.allowed is None:
            return np.ones(len(positions), np.bool_)
        return np.asarray(self.allowed[positions >> 5] >> (positions & 31) & 1, np.bool_)

    def find(self, arrivals: NDArray[np.int64]) -> tuple[NDArray[np.intp], NDArray[np.uint32]]:
        """As `Sketches.find`, of the allowed rows. An item that was written again is in two segments."""
        found, positions = self.sketches.find(arrivals)
        if self.allowed is None or not len(found):
            return found, positions
        allowed = self.allows(positions)
        return found[allowed], positions[allowed]


class CosineQuery(NamedTuple):
    vector: NDArray[np.float32]
    k: int
    radius: float = math.inf
    #: More reads further, for higher recall.
    effort: float = 1.0
    #: Return every row that may be in the true top k, each with a lower bound for its distance.
    exact: bool = False


def nearest(segments: Sequence[CosineSegment], query: CosineQuery) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """Arrivals and distances, by distance and then arrival. A zero vector is at distance 1 from everything."""
    k, radius, effort = min(query.k, MAX_ITEMS), min(query.radius, _LARGEST), min(query.effort, _LARGEST)
    if (path := native.path()) is None:
        keys = _in_numpy(segments, query._replace(k=k, radius=radius))
    else:
        compiled = tuple(segment.compiled for segment in segments)
        vector = np.ascontiguousarray(query.vector, np.float32)
        keys = np.frombuffer(
            native.core.nearest_by_cosine(path, compiled, vector, k, radius, effort, query.exact), "u8"
        )
    return (keys & 0xFFFFFFFF).astype(np.int64), (keys >> 32).astype(np.uint32).view(np.float32)


def _in_numpy(segments: Sequence[CosineSegment], query: CosineQuery) -> NDArray[np.uint64]:
    """The twin, which decodes every allowed row. Sorted keys: a distance's float32 bits << 32 | an arrival."""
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
    point = rotate(query.vector[None].astype(np.float64) / (length or 1) - sketches["mean"])
    wanted = np.arange(len(sketches))
    if allowed is not None:
        wanted = np.flatnonzero(np.unpackbits(allowed.view(np.uint8), count=len(sketches), bitorder="little"))
    step = DECODED_VALUES // point.size
    for start in range(0, len(wanted), step):
        positions = wanted[start : start + step]
        apart, (_, norms, errors) = sketches.points(positions) - point, sketches.factors[:, positions]
        # The cosine with the decoded vector, whose length is not quite one.
        distances = (np.vecdot(apart, apart) - (norms - 1) ** 2) / np.where(norms > 0, 2 * norms, 1)
        distances = np.where((norms > 0) & (length > 0), np.clip(distances, 0, 2), 1)
        # An error in angle moves the cosine by at most that times the angle's sine.
        errors = errors * np.minimum(1, np.sqrt(2 * distances) + 2 * errors)
        if sets is not None and penalties is not None:
            distances += penalties[sets["row_sets"][positions]]
        yield sketches["arrivals"][positions], distances, errors + ROUNDING * distances
