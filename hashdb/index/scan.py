"""Runs the best scan this machine has, on as many threads as the work is worth."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hashdb.bits import pack
from hashdb.index import native
from hashdb.index.codes import Searched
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

    def places(self) -> NDArray[np.int64]:
        """Each hit's among those of its query, from 0."""
        return np.arange(len(self.queries)) - self.queries.searchsorted(self.queries)

    @classmethod
    def numbered(cls, found: Sequence[tuple[NDArray[np.int64], NDArray[Any]]]) -> "Hits":
        """From each query's arrivals and distances."""
        if len(found) == 1:
            return cls(np.zeros(len(found[0][0]), np.int64), *found[0])
        arrivals, distances = zip(*found or [(np.empty(0, np.int64), np.empty(0))], strict=True)
        queries = np.repeat(np.arange(len(arrivals)), [*map(len, arrivals)])
        return cls(queries, np.concatenate(arrivals), np.concatenate(distances))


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
        return _in_numpy(segments, weights, k, radius), 0
    compiled = tuple([(part.blocks.compiled, part.allowed) for part in segments])

    def run(some: Weights, first: int = 0, part: int = 0, parts: int = 1) -> tuple[Hits, int]:
        queries, keys, read = native.core.nearest(path, compiled, *some, k, radius, first, part, parts)
        return _of_keys(np.frombuffer(queries, np.int64), keys), read

    threads = min(threads, count * max(blocks, BLOCKS_A_QUERY) // BLOCKS_A_THREAD)
    if threads <= 1:
        return run(weights)
    if count >= threads:
        step = -(-count // (8 * threads))  # several slices a thread, since queries differ in cost
        return _joined(lambda at: run(weights.of(slice(at, at + step)), at), range(0, count, step), threads)
    hits, read = _joined(lambda part: run(weights, 0, part, threads), range(threads), threads)
    hits = hits.take(np.lexsort((hits.arrivals, hits.distances, hits.queries)))
    return hits.take(np.flatnonzero(hits.places() < k)), read


def _joined(run: Callable[[int], tuple[Hits, int]], shares: range, threads: int) -> tuple[Hits, int]:
    with ThreadPoolExecutor(threads) as pool:
        hits, read = zip(*pool.map(run, shares), strict=True)
    return Hits(*map(np.concatenate, zip(*hits, strict=True))), sum(read)


def _of_keys(queries: NDArray[np.int64], keys: Any) -> Hits:
    halves = np.frombuffer(keys, np.uint32)
    return Hits(queries, halves[::2].astype(np.int64), halves[1::2].astype(np.int32))


def _in_numpy(segments: tuple[Searched, ...], weights: Weights, k: int, radius: int) -> Hits:
    """The scan's twin, which prunes nothing."""
    found = [_keys(segments, signed, base, k, radius) for signed, base in zip(*weights, strict=True)]
    keys = np.concatenate([np.empty(0, np.int64), *found])
    return _of_keys(np.repeat(np.arange(len(found)), list(map(len, found))), keys)


def _keys(segments: tuple[Searched, ...], signed: NDArray[np.int16], base: int, k: int, radius: int) -> NDArray[Any]:
    """One query's k lowest `distance << 32 | arrival`."""
    wanted, sizes = pack(signed > 0), np.abs(signed)
    keys = [np.empty(0, np.int64)]
    for blocks, allowed in segments:
        differ = blocks.words ^ wanted[:, None]
        distances = np.full(differ.shape[1], base, np.int64)
        for plane in range(int(sizes.max()).bit_length()):
            mask = pack(sizes >> plane & 1 == 1)
            distances += np.bitwise_count(differ & mask[:, None]).sum(axis=0, dtype=np.int64) << plane
        bitmap = blocks["present"].view(np.uint8) if allowed is None else allowed
        near = np.unpackbits(bitmap, bitorder="little").view(np.bool_) & (distances <= radius)
        keys.append(distances[near] << 32 | blocks["arrivals"][near])
    found = np.concatenate(keys)
    return np.sort(np.partition(found, k - 1)[:k] if len(found) > k else found)
