"""K-means, which splits a large segment into partitions so that a search can read only those near its query."""

import math

import numpy as np
from numpy.typing import NDArray

Points = NDArray[np.float32]

#: Below this many rows, reading every sketch is about as quick as choosing among partitions.
FEWEST_ROWS = 8192
#: Partitions, as a multiple of the root of the rows. More leave fewer rows to read, and more centroids.
PARTITIONS = 2.0
#: More of either gives tighter partitions and a slower build.
SAMPLE_A_PARTITION, ITERATIONS = 32, 5
#: The sample is held in memory, so wide vectors get fewer partitions.
SAMPLE_VALUES = 2**26
#: A row is compared with this many centroids. Fewer build faster, and put more rows in their second-best partition.
SHORTLIST = 256
#: Points are compared this many at a time, so that their scores stay in the cache.
COMPARED_ROWS = 1024


def partition_count(rows: int, width: int) -> int:
    if rows < FEWEST_ROWS:
        return 1
    return min(int(PARTITIONS * math.sqrt(rows)), SAMPLE_VALUES // (width * SAMPLE_A_PARTITION))


def k_means(points: Points, count: int) -> Points:
    """At most `count` centroids: those that no point chose are dropped."""
    return settled(points, points[np.random.default_rng(0).choice(len(points), count, replace=False)])


def settled(points: Points, centroids: Points) -> Points:
    for _ in range(ITERATIONS):
        members = _members(Assigner(centroids)(points))
        centroids = np.array([points[rows].mean(axis=0) for rows in members if len(rows)])
    return centroids


class Assigner:
    """Finds a point's nearest centroid, or nearly: its nearest hub, then the best of the centroids around that."""

    def __init__(self, centroids: Points) -> None:
        self._centroids = centroids
        self._hubs: Points | None = None
        if len(centroids) > 2 * SHORTLIST:
            self._hubs = k_means(centroids, min(len(centroids) // 16, SHORTLIST))
            scores = _scores(self._hubs, centroids)
            # A centroid's own hub always lists it. Otherwise one far from every hub would get no rows.
            scores[_nearest(centroids, self._hubs), np.arange(len(centroids))] = np.inf
            self._shortlists = np.argpartition(-scores, SHORTLIST, axis=1)[:, :SHORTLIST]

    def __call__(self, points: Points) -> NDArray[np.intp]:
        if self._hubs is None:
            return _nearest(points, self._centroids)
        chosen = np.empty(len(points), np.intp)
        for shortlist, rows in zip(self._shortlists, _members(_nearest(points, self._hubs)), strict=False):
            chosen[rows] = shortlist[_nearest(points[rows], self._centroids[shortlist])]
        return chosen


def _scores(points: Points, centroids: Points) -> Points:
    """Highest for the nearest in Euclidean distance."""
    scores = points @ centroids.T
    scores -= np.vecdot(centroids, centroids) / 2
    return scores


def _nearest(points: Points, centroids: Points) -> NDArray[np.intp]:
    nearest = np.empty(len(points), np.intp)
    for start in range(0, len(points), COMPARED_ROWS):
        rows = slice(start, start + COMPARED_ROWS)
        nearest[rows] = _scores(points[rows], centroids).argmax(axis=1)
    return nearest


def _members(chosen: NDArray[np.intp]) -> list[NDArray[np.intp]]:
    return np.split(np.argsort(chosen, kind="stable"), np.cumsum(np.bincount(chosen))[:-1])
