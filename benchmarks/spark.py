"""How `hashdb.spark` scales: one worker against two, and the driver's memory at the rows and at ten times as many.

A worker is an executor process with one core, in a `local-cluster` on loopback. Each ingest is a store's first round,
with no kept features. The figures for a billion items extend the line through one worker's two runs.
"""

import os
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import hashdb
from benchmarks.data import clusters, to_lists
from benchmarks.harness import Row, Run, Table, cpu_timed, in_new_process, memory_mb, scratch, timed

OPTIONS = {"rows": 100_000, "workers": [1, 2]}
WIDTH, CODE_BYTES, FILES = 128, 16, 2
#: A search reads this many codes for each row that an ingest reads, or Spark's overhead would be all there is to see.
CODES_A_ROW = 10
SETTINGS = {
    "spark.ui.enabled": False,
    "spark.ui.showConsoleProgress": False,
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.driver.memory": "512m",
    "spark.scheduler.minRegisteredResourcesRatio": 1,
    "spark.sql.files.minPartitionNum": FILES,
    "spark.sql.shuffle.partitions": FILES,
}


def write(folder: Path, rows: int) -> None:
    """Labelled vectors to ingest, and random codes to search."""
    for number, ids in enumerate(np.array_split(np.arange(rows), FILES)):
        pq.write_to_dataset(clusters(ids, WIDTH, spread=2), folder / "rows")
        codes = np.random.default_rng(number).integers(256, size=(CODES_A_ROW * len(ids), CODE_BYTES), dtype=np.uint8)
        table = pa.table({"id": CODES_A_ROW * ids[0] + np.arange(len(codes)), "hashdb_code": to_lists(codes)})
        pq.write_to_dataset(table, folder / "codes")


def measure(workers: int, folder: Path, sizes: list[int]) -> list[Row]:
    """In a new process. A peak never falls, so the sizes must rise."""
    from pyspark.sql import SparkSession

    from hashdb.spark import ingest, search

    os.environ |= {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable}
    queries, table = np.random.default_rng(0).standard_normal((100, WIDTH)), []
    with SparkSession.builder.master(f"local-cluster[{workers}, 1, 1024]").config(map=SETTINGS).getOrCreate() as spark:
        jvm = spark._jvm.java.lang.ProcessHandle.current().pid()
        for rows in sizes:
            given, path = folder / str(rows), folder / f"{workers}-{rows}.duckdb"
            with hashdb.connect(path, keep_features=False, threads=1) as store:
                (_, cpu), seconds = timed(cpu_timed, ingest, store, spark.read.parquet(str(given / "rows")))
                row = {"Workers": workers, "Rows": rows, "Ingest, s": seconds, "Driver's CPU, s": cpu}
                row |= {"Python, MB": memory_mb(), "JVM, MB": memory_mb(pid=jvm)}
                row |= {"Search, s": timed(search, store, given / "codes", "image", queries)[1]}
            table.append(row | {"Store, MB": path.stat().st_size / 1e6})
    return table


def scaling(run: Run) -> Table:
    sizes, table = [run.rows // 10, run.rows, 10 * run.rows], []
    with scratch(run) as folder:
        for rows in sizes:
            write(folder / str(rows), rows)
        for workers in run.workers:
            table += in_new_process(measure, workers, folder, sizes)[1:]  # the first size only warms Spark up
    yield from table
    # What does not grow with the rows, such as the solve, drops out. Memory is not extended, since rows are streamed.
    small, large = table[:2]
    growing = "Rows", "Ingest, s", "Driver's CPU, s", "Search, s", "Store, MB"
    billion = {name: (large[name] - small[name]) * 10**9 / (large["Rows"] - small["Rows"]) for name in growing}
    yield billion | {"Workers": f"{small['Workers']}, estimated"}


PARTS = (scaling,)
