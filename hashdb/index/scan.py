"""Runs the best scan this machine has, on as many threads as the work is worth."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hashdb.errors import InputError
from hashdb.hash_function import Floats, Layer
from hashdb.index import reference
from hashdb.index.segment import Segment
from hashdb.index.weights import Weights
from hashdb.limits import MAX_ITEMS

try:
    from hashdb.index import _kernel

    KERNELS = [*_kernel.paths(), "numpy"]
except ImportError:
    KERNELS = ["numpy"]

#: Starting a thread takes about as long as reading this many blocks.
BLOCKS_A_THREAD = 65_536
_NO_LIMIT = 2**31 - 1

Keys = NDArray[np.uint64]


class Hits(NamedTuple):
    """One row a hit, by query, then distance, then arrival."""

    queries: NDArray[np.int64]
    arrivals: NDArray[np.int64]
    distances: NDArray[np.int32] | NDArray[np.float64]

    def take(self, rows: NDArray[np.intp]) -> "Hits":
        return Hits(self.queries[rows], self.arrivals[rows], self.distances[rows])


def kernel() -> str:
    """The fastest path, or the one `HASHDB_KERNEL` names."""
    name = os.environ.get("HASHDB_KERNEL") or KERNELS[0]
    if name not in KERNELS:
        raise InputError(f"HASHDB_KERNEL is {name!r}, but this machine has only {', '.join(KERNELS)}.")
    return name


def applied(layer: Layer, inputs: Floats) -> Floats:
    """`layer(inputs)`. One query's time goes on reading the weights, so the kernel reads them as float32."""
    if len(inputs) != 1 or (name := kernel()) == "numpy":
        return layer(inputs)
    outputs = layer.bias.astype(np.float64)
    _kernel.project(KERNELS.index(name), *layer.compact, np.ascontiguousarray(inputs, np.float64), outputs)
    return outputs[None]


def nearest(
    segments: tuple[Segment, ...], weights: Weights, k: int, radius: int | None, threads: int, expected_blocks: int
) -> tuple[Hits, int]:
    """The hits, and how many blocks were read. `expected_blocks`, for one query, only sets the number of threads."""
    name, k = kernel(), min(k, MAX_ITEMS)
    count, bits = weights.signed.shape
    limits = ((_NO_LIMIT if radius is None else min(radius, _NO_LIMIT)) - weights.base).astype(np.int32)

    def run(queries: slice, part: int = 0, parts: int = 1) -> tuple[list[Keys], int]:
        signed = np.ascontiguousarray(weights.signed[queries])
        if name == "numpy":
            pairs = zip(signed, limits[queries], strict=True)
            blocks = len(signed) * sum(len(segment.allowed) for segment in segments)
            return [reference.nearest(segments, row, limit, k) for row, limit in pairs], blocks
        raw, blocks = _kernel.nearest(KERNELS.index(name), segments, signed, bits, limits[queries], k, part, parts)
        return [np.frombuffer(keys, np.uint64) for keys in raw], blocks

    threads = 1 if name == "numpy" else min(threads, count * expected_blocks // BLOCKS_A_THREAD)
    if threads <= 1:
        results = [run(slice(None))]
        found = results[0][0]
    elif count >= threads:
        # Several slices a thread, since queries differ in cost.
        step = -(-count // (8 * threads))
        with ThreadPoolExecutor(threads) as pool:
            results = list(pool.map(run, (slice(start, start + step) for start in range(0, count, step))))
        found = [keys for some, _ in results for keys in some]
    else:
        with ThreadPoolExecutor(threads) as pool:
            results = list(pool.map(lambda part: run(slice(None), part, threads), range(threads)))
        found = [np.concatenate(parts) for parts in zip(*(some for some, _ in results), strict=True)]

    found = [np.sort(keys)[:k] for keys in found]
    keys = np.concatenate(found).view(np.int64) if found else np.empty(0, np.int64)
    queries = np.repeat(np.arange(count), [len(some) for some in found])
    distances = ((keys >> 32) + weights.base[queries]).astype(np.int32)
    return Hits(queries, keys & 0xFFFFFFFF, distances), sum(blocks for _, blocks in results)
