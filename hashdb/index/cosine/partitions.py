"""K-means, which splits a large segment into partitions so that a search can read only those near its query."""

import math
from collections.abc import Callable

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hashdb.index import native

Points = NDArray[np.float32]

#: Below this many rows, reading every sketch is about as quick as choosing among partitions.
FEWEST_ROWS = 8192
#: Partitions, as a multiple of the root of the rows. More leave fewer rows to read, and more centroids.
PARTITIONS = 2.0
#: More of either gives tighter partitions and a slower build.
SAMPLE_A_PARTITION, ITERATIONS = 48, 5
#: The sample is held in memory, so wide vectors get fewer partitions.
SAMPLE_VALUES = 2**26
#: Points are compared this many at a time, so that their scores stay in the cache.
COMPARED_ROWS = 1024
#: Centroids that the kernel compares with a point together.
GROUP = 64
#: A segment's reach is measured on this many of its rows, as queries. Fewer leave more to chance.
PROBES = 2048
#: It leaves out this share of the probes' neighbours. Below this many rows it has time to leave out fewer.
MISSED, HURRIED_ROWS = 0.01, 100_000
#: Reach is measured from the mean of this many nearest partitions, as in `kernel/cosine.c`.
REFERENCE = 8
#: A row this near a probe, beside the probe's second centroid, is taken for a copy, which says nothing of new queries.
NEAR_COPY = 0.2
#: No neighbour lies beyond the greater reach. The lesser is for rows whose neighbours all lie in the reference.
LEAST_REACH, GREATEST_REACH = 0.02, 3.0


def partition_count(rows: int, width: int) -> int:
    if rows < FEWEST_ROWS:
        return 1
    return min(int(PARTITIONS * math.sqrt(rows)), SAMPLE_VALUES // (width * SAMPLE_A_PARTITION))


class Router:
    """Finds the centroid that points most nearly a point's way from the mean.

    By distance, the vaguest partitions would be near every query, and take in the most rows. By direction, word vectors
    need a third as many rows read.
    """

    def __init__(self, centroids: Points) -> None:
        self.steps = np.maximum(np.abs(centroids).max(axis=1), np.float32(1e-30)) / 127
        self.rounded = np.rint(centroids / self.steps[:, None]).astype(np.int8)
        self.centroids = self.rounded * self.steps[:, None]
        units = 1 / np.maximum(np.linalg.norm(self.rounded.astype(np.float32), axis=1), 1)
        self._directions = self.rounded * units[:, None]
        # Whole groups, and none where there is no choice.
        listed = np.arange(-(-len(units) // GROUP) * GROUP * (len(units) > 1))
        groups = self.rounded.take(listed, axis=0, mode="clip").reshape(-1, GROUP, centroids.shape[1] // 4, 4)
        self.routes = np.frombuffer(pa.allocate_buffer(groups.size), np.int8)  # aligned, unlike NumPy's own
        self.routes[:], self.units = groups.transpose(0, 2, 1, 3).ravel(), units.take(listed, mode="clip")

    def __call__(self, points: Points) -> NDArray[np.intp]:
        if (path := native.path()) is None or not len(self.units):
            return nearest_centroids(points, self._directions)
        native.core.route(path, points, self.routes, self.units, chosen := np.zeros(len(points), np.uint32))
        return chosen.astype(np.intp)

    def reach(self, probes: Points, others: Points, rows: int) -> float:
        """How far a search must read. `others` are a tenth of the rows, so a probe's nearest is like one of a top ten.

        A partition's *gap* is how much less far the query goes along its centroid than along the reference's. A
        search reads those whose gap is within the reach times the root of its k-th distance.
        """
        if min(len(probes), len(others)) < PROBES // 8:
            return GREATEST_REACH
        halves, own_halves = np.vecdot(others, others) / 2, np.vecdot(self.centroids, self.centroids) / 2
        needed = []
        for some in np.array_split(probes, 16):
            each, squares = np.arange(len(some)), np.vecdot(some, some)
            second = np.sort(own_halves - some @ self.centroids.T)[:, :2].max(axis=1) + squares / 2
            distances = some @ others.T  # from here on, less half the probe's square
            np.subtract(halves, distances, out=distances)
            distances[distances <= (np.maximum(NEAR_COPY * second, 1e-6 * squares) - squares / 2)[:, None]] = np.inf
            nearest, along = distances.argmin(axis=1), some @ self._directions.T
            gaps = np.sort(along)[:, -REFERENCE:].mean(axis=1) - along[each, self(others[nearest])]
            needed.append(gaps / np.sqrt(distances[each, nearest] + squares / 2))
        return max(float(np.quantile(np.concatenate(needed), 1 - MISSED * min(rows / HURRIED_ROWS, 1))), LEAST_REACH)


def k_means(points: Points, count: int) -> Router:
    """Of at most `count` centroids: those that no point chose are dropped."""
    first = points[np.random.default_rng(0).choice(len(points), count, replace=False)]
    return Router(settled(points, first, lambda points, centroids: Router(centroids)(points)))


def settled(points: Points, centroids: Points, assign: Callable[[Points, Points], NDArray[np.intp]]) -> Points:
    for _ in range(ITERATIONS):
        centroids = np.array([points[rows].mean(axis=0) for rows in _members(assign(points, centroids)) if len(rows)])
    return centroids


def nearest_centroids(points: Points, centroids: Points) -> NDArray[np.intp]:
    nearest, halves = np.empty(len(points), np.intp), np.vecdot(centroids, centroids) / 2
    for start in range(0, len(points), COMPARED_ROWS):
        rows = slice(start, start + COMPARED_ROWS)
        nearest[rows] = (points[rows] @ centroids.T - halves).argmax(axis=1)
    return nearest


def _members(chosen: NDArray[np.intp]) -> list[NDArray[np.intp]]:
    return np.split(np.argsort(chosen, kind="stable"), np.cumsum(np.bincount(chosen))[:-1])
