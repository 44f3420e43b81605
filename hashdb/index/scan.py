"""Runs the best scan this machine has, on as many threads as the work is worth."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hashdb.index import native, reference
from hashdb.index.code_blocks import Searched
from hashdb.index.weights import Weights
from hashdb.limits import MAX_ITEMS

#: Starting a thread takes about as long as reading this many blocks.
BLOCKS_A_THREAD = 65_536
#: Each query of a batch costs at least as much as reading this many.
BLOCKS_A_QUERY = 1024
_NO_LIMIT = 2**31 - 1


class Hits(NamedTuple):
    """One row a hit, by query, then distance, then arrival."""

    queries: NDArray[np.int64]
    arrivals: NDArray[np.int64]
    distances: NDArray[np.int32] | NDArray[np.float64]

    def take(self, rows: NDArray[np.intp]) -> "Hits":
        return Hits(self.queries[rows], self.arrivals[rows], self.distances[rows])

    def within(self, radius: float | None) -> "Hits":
        return self if radius is None else self.take(np.flatnonzero(self.distances <= radius))


def nearest(
    segments: tuple[Searched, ...],
    weights: Weights,
    k: int,
    radius: int | None = None,
    threads: int = 1,
    blocks: int = 0,
) -> tuple[Hits, int]:
    """The hits, and how many blocks were read. `blocks`, what a query may read, only sets the number of threads."""
    path, count = native.path(), len(weights.base)
    k, radius = min(k, MAX_ITEMS), _NO_LIMIT if radius is None else min(radius, _NO_LIMIT)
    if path is None:
        return Hits(*reference.nearest(segments, weights, k, radius)), 0

    def run(some: Weights, first: int = 0, part: int = 0, parts: int = 1) -> tuple[Hits, int]:
        queries, arrivals, distances, read = native.nearest(path, segments, *some, k, radius, first, part, parts)
        return Hits(queries, arrivals, distances), read

    threads = min(threads, count * max(blocks, BLOCKS_A_QUERY) // BLOCKS_A_THREAD)
    if threads <= 1:
        return run(weights)
    if count >= threads:
        step = -(-count // (8 * threads))  # several slices a thread, since queries differ in cost
        return _joined(lambda at: run(weights.of(slice(at, at + step)), at), range(0, count, step), threads)
    hits, read = _joined(lambda part: run(weights, 0, part, threads), range(threads), threads)
    hits = hits.take(np.lexsort((hits.arrivals, hits.distances, hits.queries)))
    return hits.take(
        np.flatnonzero(np.arange(len(hits.queries)) - np.searchsorted(hits.queries, hits.queries) < k)
    ), read


def _joined(run: Callable[[int], tuple[Hits, int]], shares: range, threads: int) -> tuple[Hits, int]:
    with ThreadPoolExecutor(threads) as pool:
        hits, read = zip(*pool.map(run, shares), strict=True)
    return Hits(*map(np.concatenate, zip(*hits, strict=True))), sum(read)
