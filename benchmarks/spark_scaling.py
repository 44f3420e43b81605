"""How `hashdb.spark` scales: 1 against 2 workers, and the driver's memory at 1x and 10x the rows.

    python benchmarks/spark_scaling.py [--rows N] [--width N] [--workers N ...]

A worker is an executor process with one core, in a Spark `local-cluster` on loopback. Each ingest is the first round
of a store with the default learner and no kept features, on synthetic rows in Parquet. Memory is read from /proc, so
it needs Linux. The figures for a billion items are worked out from these, and are not measured.
"""

import argparse
import multiprocessing
import os
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import SparkSession
from tabulate import tabulate

import hashdb
import hashdb.spark
from hashdb.limits import MAX_ITEMS

CLASSES, BITS, QUERIES, FILES = 100, 128, 100, 2
#: A search reads this many codes for each row that an ingest reads, or Spark's overhead would be all there is to see.
CODES_A_ROW = 10
BILLION, CLUSTER = 10**9, 100


class Run(NamedTuple):
    workers: int
    rows: int
    ingest_seconds: float
    driver_cpu_seconds: float  # of its Python process: the part that more workers do not shorten
    search_seconds: float
    python_peak_mb: float
    jvm_peak_mb: float
    store_mb: float


def write(folder: Path, rows: int, width: int) -> None:
    """Labelled vectors to ingest, and random codes to search."""
    random = np.random.default_rng(rows)
    centres = random.standard_normal((CLASSES, width), np.float32)

    def lists(matrix: np.ndarray) -> pa.Array:
        return pa.FixedSizeListArray.from_arrays(matrix.ravel(), matrix.shape[1])

    for kind in ("rows", "codes"):
        (folder / kind).mkdir(parents=True)
    for number, ids in enumerate(np.array_split(np.arange(rows), FILES)):
        labels = random.integers(CLASSES, size=len(ids))
        vectors = centres[labels] + 2 * random.standard_normal((len(ids), width), np.float32)
        pq.write_table(
            pa.table({"id": ids, "label": labels, "image": lists(vectors)}), folder / f"rows/{number}.parquet"
        )
    for number, ids in enumerate(np.array_split(np.arange(CODES_A_ROW * rows), FILES)):
        codes = random.integers(256, size=(len(ids), BITS // 8), dtype=np.uint8)
        pq.write_table(pa.table({"id": ids, "hashdb_code": lists(codes)}), folder / f"codes/{number}.parquet")


def peak_mb(pid: int) -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * 1024 / 1e6


def measure(workers: int, folder: Path, sizes: list[int], width: int) -> list[Run]:
    """Runs in a fresh process. A peak never falls, so the sizes must rise."""
    builder = SparkSession.builder.master(f"local-cluster[{workers}, 1, 1024]")
    for name, value in {
        "ui.enabled": False,
        "ui.showConsoleProgress": False,
        "driver.host": "127.0.0.1",
        "driver.bindAddress": "127.0.0.1",
        "driver.memory": "512m",
        "scheduler.minRegisteredResourcesRatio": 1,
        "sql.files.minPartitionNum": FILES,
        "sql.shuffle.partitions": FILES,
    }.items():
        builder = builder.config(f"spark.{name}", value)
    queries, runs = np.random.default_rng(0).standard_normal((QUERIES, width)), []
    with builder.getOrCreate() as spark:
        jvm = spark._jvm.java.lang.ProcessHandle.current().pid()
        for rows in sizes:
            given, path = folder / str(rows), folder / f"{workers}-{rows}.duckdb"
            frame = spark.read.parquet(str(given / "rows"))
            with hashdb.connect(path, bits=BITS, keep_features=False, threads=1) as store:
                start, cpu = time.perf_counter(), time.process_time()
                hashdb.spark.ingest(store, frame)
                ingested, cpu = time.perf_counter(), time.process_time() - cpu
                peaks = peak_mb(os.getpid()), peak_mb(jvm)
                hashdb.spark.search(store, given / "codes", "image", queries)
                searching = time.perf_counter() - ingested
            runs.append(Run(workers, rows, ingested - start, cpu, searching, *peaks, path.stat().st_size / 1e6))
    return runs


def estimate(small: Run, large: Run, width: int) -> None:
    """Extends the line through two runs. What does not grow with the rows, such as the solve, drops out."""
    at_scale = Run(*((b - a) * BILLION / (large.rows - small.rows) for a, b in zip(small, large, strict=True)))
    print(f"\nESTIMATE, not measured: 1 billion items, from the runs with {large.workers} worker(s).")
    print(f"It takes {CLUSTER} cores like these to scale perfectly. A store holds up to {MAX_ITEMS:,} items.")
    driver = max(at_scale.driver_cpu_seconds, 0)
    shared = max(at_scale.ingest_seconds - driver, 0) * large.workers
    search = at_scale.search_seconds * large.workers / CODES_A_ROW
    lines = {
        "features, which stay on the cluster (GB)": 4 * width * BILLION / 1e9,
        "codes, which Store.search holds in memory (GB)": BITS / 8 * BILLION / 1e9,
        "store file (GB)": at_scale.store_mb / 1e3,
        "ingest, executors (core-hours)": shared / 3600,
        "ingest, driver (hours)": driver / 3600,
        f"ingest, on {CLUSTER} cores (hours)": (shared / CLUSTER + driver) / 3600,
        f"search, {QUERIES} queries on {CLUSTER} cores (seconds)": search / CLUSTER,
    }
    print(tabulate((name, f"{value:,.1f}" if value > 0 else "lost in noise") for name, value in lines.items()))
    print(
        f"At 10x the rows the driver's Python process took {large.python_peak_mb / small.python_peak_mb:.2f} times the "
        f"memory, and its JVM {large.jvm_peak_mb / small.jvm_peak_mb:.2f} times. Memory is not extended, since the "
        "rows are streamed."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=40_000, help="at 1x")
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2])
    options = parser.parse_args()
    os.environ |= {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable, "OPENBLAS_NUM_THREADS": "1"}
    # The first size only warms Spark up.
    sizes, pairs = [options.rows // 10, options.rows, 10 * options.rows], []
    with tempfile.TemporaryDirectory() as name:
        for rows in sizes:
            write(Path(name, str(rows)), rows, options.width)
        for workers in options.workers:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as driver:
                pairs.append(driver.submit(measure, workers, Path(name), sizes, options.width).result()[1:])

    print(f"{options.width}-wide vectors, {BITS} bits. A search is {QUERIES} queries over {CODES_A_ROW} codes a row.")
    print(tabulate([run for pair in pairs for run in pair], Run._fields, floatfmt=".1f"))
    base = pairs[0][1]
    for _, run in pairs[1:]:
        print(
            f"{run.workers} workers against {base.workers}: ingest {base.ingest_seconds / run.ingest_seconds:.2f} "
            f"and search {base.search_seconds / run.search_seconds:.2f} times as fast."
        )
    estimate(*pairs[0], options.width)


if __name__ == "__main__":
    main()
