"""Prints each format's peak memory while it is read and checked, at some number of rows and at ten times as many.

python benchmarks/reading.py [ROWS [SUFFIX...]]

Each file is read in a process of its own. Linux only.
"""

import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb
import h5py
import numpy as np
import pyarrow as pa
from memory import resident

from hashdb.io.batches import checked
from hashdb.io.hints import Hints
from hashdb.write import sources

WIDTH = 64
SUFFIXES = ("parquet", "folder", "npy", "npz", "fvecs", "h5", "csv", "csv.gz", "jsonl", "json", "vec")
COPY_OPTIONS = {
    "folder": "(FORMAT parquet, PARTITION_BY label)",
    "json": "(ARRAY)",
    "vec": "(FORMAT csv, HEADER false, DELIMITER ' ', QUOTE '')",
}


def write(path: Path, suffix: str, rows: int) -> None:
    vectors = np.random.default_rng(0).normal(size=(rows, WIDTH)).round(3)
    columns = {"id": np.arange(rows), "label": np.arange(rows) % 4}
    if suffix == "npy":
        np.save(path, vectors)
    elif suffix == "npz":
        np.savez(path, image=vectors, **columns)
    elif suffix == "fvecs":
        np.c_[np.full(rows, WIDTH, "<i4"), vectors.astype("<f4").view("<i4")].tofile(path)
    elif suffix == "h5":
        with h5py.File(path, "w") as file:
            file.update(columns | {"image": vectors})
    else:
        table = pa.table(columns | {"image": pa.FixedSizeListArray.from_arrays(vectors.ravel(), WIDTH)})
        chosen = "'w' || id, array_to_string(image::DOUBLE[], ' ')" if suffix == "vec" else "*"
        with duckdb.connect() as connection:
            connection.register("items", table)
            connection.execute(f"COPY (SELECT {chosen} FROM items) TO '{path}' {COPY_OPTIONS.get(suffix, '')}")


def read(path: str) -> None:
    start, hints = time.process_time(), Hints()
    with sources.opened(path, hints) as source:
        reading = checked(source, hints.asked, hints.context)
        rows = sum(map(len, reading[1])) if reading else 0
    print(rows, resident("VmHWM"), time.process_time() - start)


def main(rows: int, suffixes: list[str]) -> None:
    print(f"| Format | MB at {rows:,} rows | MB at {10 * rows:,} | Ratio | CPU seconds at {10 * rows:,} |")
    print("|---|---|---|---|---|")
    for suffix in suffixes:
        peaks = []
        for count in (rows, 10 * rows):
            with TemporaryDirectory() as folder:
                write(path := Path(folder, f"items.{suffix}"), suffix, count)
                found, peak, seconds = subprocess.check_output([sys.executable, __file__, "--read", path]).split()
            assert int(found) == count
            peaks.append(int(peak) / 1e6)
        print(f"| {suffix} | {peaks[0]:.0f} | {peaks[1]:.0f} | {peaks[1] / peaks[0]:.2f} | {float(seconds):.1f} |")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--read"]:
        read(sys.argv[2])
    else:
        main(int(sys.argv[1]) if sys.argv[1:] else 30_000, sys.argv[2:] or list(SUFFIXES))
