"""Prints how long another process's ingest keeps a search waiting.

python benchmarks/waiting.py DATA WORK
"""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from mixtures import Mixtures
from stores import Stores, copy_store
from tabulate import tabulate
from timing import seconds

import hashdb


def longest_waits(stores: Stores, original: Path, chunk: Path, query: np.ndarray) -> list[float]:
    """The slowest warm search, and the slowest with a new filter, while another process ingests."""
    waits = []
    for filtered in (False, True):
        path = copy_store(original, stores.folder / "scratch.duckdb")
        store, times = hashdb.connect(path, read_only=True, threads=1), []
        for _ in range(2):
            store.search("image", query)
        with subprocess.Popen(
            [sys.executable, "-m", "hashdb.cli", "ingest", chunk, "--db", path], stdout=subprocess.DEVNULL
        ) as writer:
            while writer.poll() is None:
                where = f"id > {len(times)}" if filtered else None
                times.append(seconds(lambda store=store, where=where: store.search("image", query, where=where)))
        assert writer.returncode == 0
        waits.append(max(times))
    return waits


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("data", "work"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    stores, items = Stores(arguments.data, arguments.work), 10_000_000
    path, chunk, query = stores.built(items), stores.next_chunk(items), stores.mixtures.queries(1)
    pq.write_table(chunk, small := stores.folder / "small.parquet")
    wide = Mixtures(arguments.data, 512)
    pq.write_table(wide.chunk(np.arange(100_000), 1), large := stores.folder / "large.parquet")
    (kept := stores.folder / "kept.duckdb").unlink(missing_ok=True)
    hashdb.connect(kept).ingest(wide.chunk(-np.arange(1, 10_001), 2))
    rows = [
        ["10,000 x 96 into 10,000,000 items", *longest_waits(stores, path, small, query)],
        ["100,000 x 512 into 10,000 items, features kept", *longest_waits(stores, kept, large, wide.queries(1))],
    ]
    print(tabulate(rows, ["Round", "Slowest warm search, s", "Slowest new filter, s"], "github", floatfmt=".2f"))
