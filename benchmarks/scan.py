"""The plain scan beside Faiss `IndexBinaryFlat`: random 64-bit codes, one thread, top 10.

python benchmarks/scan.py
"""

import argparse
import os

import faiss
import numpy as np
from tabulate import tabulate
from timing import machine, mean_each, side_by_side

from hashdb.bits import pack
from hashdb.index import code_blocks, scan
from hashdb.index.native import KERNELS
from hashdb.index.weights import summed


def compare(codes: np.ndarray, queries: np.ndarray) -> list[list[object]]:
    """`queries` is (queries, K, 1, bits). Faiss gets the same answer from codes tiled K times."""
    versions = queries.shape[1]
    ours = (code_blocks.in_memory(codes),)
    flat = faiss.IndexBinaryFlat(64 * versions)
    flat.add(np.tile(codes, versions).view(np.uint8))

    def by_faiss(query: np.ndarray) -> np.ndarray:
        return flat.search(pack(query).reshape(1, -1).view(np.uint8), 10)[0][0]

    def by_hashdb(query: np.ndarray) -> np.ndarray:
        return scan.nearest(ours, summed(query), 10)[0].distances

    rows = []
    for kernel in KERNELS[:-2] or KERNELS[:1]:
        os.environ["HASHDB_KERNEL"] = kernel
        assert all(np.array_equal(by_hashdb(query), by_faiss(query)) for query in queries), "the distances differ"
        mine, theirs = side_by_side(
            lambda: mean_each(by_hashdb, queries), lambda: mean_each(by_faiss, queries), turns=9
        )
        rows.append([versions, kernel, mine * 1e3, theirs * 1e3, theirs / mine])
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=10_000_000)
    random = np.random.default_rng(0)
    codes = random.integers(0, 2**64, (parser.parse_args().items, 1), np.uint64)
    faiss.omp_set_num_threads(1)
    rows = [row for versions in (1, 10) for row in compare(codes, random.random((15, versions, 1, 64)) < 0.5)]
    print(machine("faiss-cpu"))
    print(tabulate(rows, ["K", "kernel", "hashdb ms", "Faiss ms", "times faster"], "github", floatfmt=".2f"))
