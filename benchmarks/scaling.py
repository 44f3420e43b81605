"""Plots query time and ingest time against the size of the store, and prints how long a commit keeps a search waiting.

python benchmarks/scaling.py DATA WORK PICTURE
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

import faiss
import numpy as np
import pyarrow.parquet as pq
from matplotlib.figure import Figure
from mixtures import Mixtures
from speed import Pair, Table
from stores import Stores
from tabulate import tabulate
from threadpoolctl import threadpool_limits
from timing import seconds, side_by_side

import hashdb

SIZES = (10_000, 100_000, 1_000_000, 10_000_000)


def longest_waits(stores: Stores, original: Path, chunk: Path, query: np.ndarray) -> list[float]:
    """The slowest warm search, and the slowest with a new filter, while another process ingests."""
    waits = []
    for filtered in (False, True):
        path = shutil.copy(original, stores.folder / "scratch.duckdb")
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


def draw(times: np.ndarray, picture: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    searching, ingesting = figure.subplots(1, 2)
    searching.loglog(SIZES, times[:, 0] * 1e3, "o-", label="hashdb, with encoding the query")
    searching.loglog(SIZES, times[:, 1] * 1e3, "s--", label="Faiss IndexBinaryFlat")
    searching.set(title="One query, top 10", xlabel="items stored", ylabel="ms")
    searching.legend(frameon=False)
    ingesting.semilogx(SIZES, times[:, 2], "o-")
    ingesting.set(title="A round of 10,000 rows", xlabel="items stored", ylabel="s", ylim=(0, times[:, 2].max() * 1.3))
    figure.savefig(picture, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("data", "work", "picture"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    stores, times = Stores(arguments.data, arguments.work), []
    faiss.omp_set_num_threads(1)
    for size in SIZES:
        table = Table(stores, size)
        path, chunk = stores.built(size, rounds=min(20, size // 10_000)), stores.next_chunk(size)
        with threadpool_limits(1):
            ingest = side_by_side(lambda table=table, path=path, chunk=chunk: table.ingest(path, chunk))
            times.append(Pair(path, table.queries).one_by_one() + ingest)
    draw(np.array(times), arguments.picture)

    pq.write_table(chunk, small := stores.folder / "small.parquet")
    wide = Mixtures(arguments.data, 512)
    pq.write_table(wide.chunk(np.arange(100_000), 1), large := stores.folder / "large.parquet")
    (kept := stores.folder / "kept.duckdb").unlink(missing_ok=True)
    hashdb.connect(kept).ingest(wide.chunk(-np.arange(1, 10_001), 2))
    rows = [
        ["10,000 x 96 into 10,000,000 items", *longest_waits(stores, path, small, table.queries[0])],
        ["100,000 x 512 into 10,000 items, features kept", *longest_waits(stores, kept, large, wide.queries(1))],
    ]
    print(tabulate(rows, ["Round", "Slowest warm search, s", "Slowest new filter, s"], "github", floatfmt=".2f"))
