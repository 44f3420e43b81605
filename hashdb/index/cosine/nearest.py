"""One query's nearest rows by a metric. `kernel/cosine.h` has the two structs."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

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
#: The distance by `dot` is minus the dot product. They are numbered as in the kernel.
Metric = Literal["cosine", "l2", "dot"]
METRICS: dict[str, int] = {"cosine": 0, "l2": 1, "dot": 2}
#: Arrivals and distances.
Found = tuple[NDArray[np.int64], NDArray[np.float32]]
_EPSILON = float(np.finfo(np.float32).eps)
_LARGEST = float(np.finfo(np.float32).max)


class CosineSegment(NamedTuple):
    sketches: Sketches
    #: A bit for each position. None allows every row.
    allowed: NDArray[np.uint32] | None = None
    #: A class model's have these.
    sets: LabelSets | None = None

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
    #: A blend goes only with `cosine`.
    metric: Metric = "cosine"


def nearest(segments: Sequence[CosineSegment], query: CosineQuery) -> Found:
    """By distance and then arrival. A zero vector is at a right angle to everything."""
    if (path := native.path()) is None:
        return _in_numpy(segments, query._replace(radius=max(min(query.radius, _LARGEST), -_LARGEST)))
    return in_core(path, tuple([(part.sketches.compiled, part.allowed) for part in segments]), query)


def in_core(path: int, segments: tuple[tuple[object, ...], ...], query: CosineQuery, *model: Any) -> Found:
    """With the constants of a class model, it is a blend."""
    vector, k, radius, effort, exact, metric = query
    asked = min(k, MAX_ITEMS), max(min(radius, _LARGEST), -_LARGEST), min(effort, _LARGEST), exact, METRICS[metric]
    found = native.core.nearest_by_cosine(path, segments, np.ascontiguousarray(vector, np.float32), *asked, *model)
    return np.frombuffer(found, np.uint32)[::2].astype(np.int64), np.frombuffer(found, np.float32)[1::2]


def _in_numpy(segments: Sequence[CosineSegment], query: CosineQuery) -> Found:
    """The twin, which decodes every allowed row."""
    # But for their lengths, all rows tie for a zero query.
    query = query._replace(exact=query.exact and bool(query.vector.any() or query.metric == "l2"))
    parts = [part for segment in segments for part in _bounds(segment, query)]
    if not parts or not query.k:
        return np.empty(0, np.int64), np.empty(0, np.float32)
    arrivals, lowest, highest = map(np.concatenate, zip(*parts, strict=True))
    limit = np.float32(query.radius)
    if len(highest) >= query.k:
        limit = min(limit, np.partition(highest, query.k - 1)[query.k - 1])
    near = np.flatnonzero(lowest <= limit)
    near = near[np.lexsort((arrivals[near], lowest[near]))][: None if query.exact else query.k]
    return arrivals[near].astype(np.int64), lowest[near]


def _bounds(segment: CosineSegment, query: CosineQuery) -> Iterator[tuple[NDArray[np.uint32], Floats, Floats]]:
    """Arrivals, and the least and the most that their distances can be. Unless the query is exact, they are one."""
    sketches, allowed, _ = segment
    own = np.linalg.norm(query.vector.astype(np.float64))
    point = rotate(query.vector[None].astype(np.float64) / (own or 1) - sketches["mean"])
    wanted = np.arange(len(sketches))
    if allowed is not None:
        wanted = np.flatnonzero(np.unpackbits(allowed.view(np.uint8), count=len(sketches), bitorder="little"))
    step = DECODED_VALUES // point.size
    for start in range(0, len(wanted), step):
        positions = wanted[start : start + step]
        apart, (_, norms, errors) = sketches.points(positions) - point, sketches.factors[:, positions]
        # The decoded vector's length is not quite one. Its error is taken off, so a copy of the query is at 0.
        chords = (np.vecdot(apart, apart) - errors**2) / np.where(norms > 0, 2 * norms, 1)
        chords = np.where((norms > 0) & (own > 0), np.clip(chords, 0, 2), 1)
        # An error in angle moves the cosine by at most that times the angle's sine.
        errors = errors * (np.minimum(1, np.sqrt(2 * chords)) + 3 * errors) + ROUNDING * chords
        sides = np.array([[-1.0], [1.0]]) * query.exact
        bounds, lengths = np.maximum(chords + sides * errors * (own > 0), 0), sketches["lengths"][positions]
        if query.metric == "dot":
            bounds = own * lengths * (bounds - 1)
        elif query.metric == "l2":
            gaps = np.where(np.abs(own - lengths) > 1e-12 * own, own - lengths, 0)  # summed in another order
            bounds = np.sqrt(gaps**2 + 2 * own * lengths * bounds)
        lowest, highest = np.clip(bounds + sides * np.abs(bounds) * _EPSILON, -_LARGEST, _LARGEST).astype(np.float32)
        yield sketches["arrivals"][positions], lowest + 0, highest
