"""Getting rows in: loading the shop beside its peers, bulk ingest beside NumPy, and the memory that reading takes.

`growth` ingests into a store of ten times the rows. `formats` reads files of 3% and 30% of the rows.
"""

import statistics
from functools import partial
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import hashdb
from benchmarks.data import Mixtures, Shop, cached_store, code_store, next_round, to_lists, to_matrix
from benchmarks.harness import Run, Table, copy_of, in_new_process, memory_mb, ratio, scratch, timed
from benchmarks.peers import PEERS

OPTIONS = {"rows": 1_000_000, "peers": ["lancedb", "faiss", "usearch"]}
FORMATS = "parquet", "folder", "npy", "npz", "fvecs", "h5", "csv", "csv.gz", "jsonl", "json", "vec"
COPY_OPTIONS = {
    "folder": "(FORMAT parquet, PARTITION_BY label)",
    "json": "(ARRAY)",
    "vec": "(FORMAT csv, HEADER false, DELIMITER ' ', QUOTE '')",
}


def shop(run: Run) -> Table:
    """Each time is from the run that built that index in the work folder."""
    rows = Shop(run, run.rows)
    size, seconds = rows.store().info()["index"]["bytes"], float(rows.path.with_suffix(".seconds").read_text())
    yield {"From files to searchable": "hashdb", "CPU s": seconds, "Index folder, MB": size / 1e6}
    for name in run.peers:
        yield {"From files to searchable": PEERS[name].NAME, "CPU s": PEERS[name](rows).build_seconds}


def ingest_seconds(run: Run, original: Path, chunk: Any, **options: Any) -> float:
    with copy_of(run, original) as path, hashdb.connect(path, threads=1) as store:
        return timed(partial(store.ingest, chunk, **options))[1]


def bulk(run: Run) -> Table:
    """A labelled row needs only its detail bits projected. An unlabelled one also needs the feature map and scores."""
    mixtures, noise = Mixtures(run.data, 512), partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    first = mixtures.chunk(-np.arange(1, 10_001), 999)
    path = cached_store(run.work / "wide.duckdb", [first], keep_features=False)
    detail, hidden, scores = noise((512, 64), dtype=float), noise((512, 1024)), noise((512 + 1024, 64 + 100))

    def by_numpy(file: Path, labelled: bool) -> None:
        # Read as hashdb reads it. PyArrow's defaults are slower, which would flatter hashdb.
        for batch in pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False).iter_batches(2048):
            vectors = to_matrix(batch["image"])
            vectors @ detail
            if not labelled:
                np.hstack([vectors, np.maximum(vectors @ hidden, 0)]) @ scores

    with scratch(run) as folder:
        with pq.ParquetWriter(file := folder / "wide.parquet", first.schema, use_dictionary=["label"]) as writer:
            for seed, ids in enumerate(np.array_split(np.random.default_rng(0).permutation(run.rows), 20)):
                writer.write_table(mixtures.chunk(ids, seed))
        for kind, options in ("labelled", {}), ("unlabelled", {"metadata": "label"}):
            ours = partial(ingest_seconds, run, path, file, train="never", **options)
            times = np.median([(ours(), timed(by_numpy, file, not options)[1]) for _ in range(3)], axis=0)
            yield ratio(f"{run.rows:,} x 512, {kind}", times[0], "NumPy", times[1])


def growth(run: Run) -> Table:
    chunk, paths = next_round(run, 10 * run.rows), (code_store(run, 10 * run.rows), code_store(run, 10_000, rounds=1))
    turns = [[ingest_seconds(run, path, chunk) for path in paths] for _ in range(5)]
    large, small = map(statistics.median, zip(*turns, strict=True))
    yield ratio(f"10,000 rows into {10 * run.rows:,} items", large, "Into 10,000", small)


def write(path: Path, suffix: str, rows: int, width: int = 64) -> None:
    vectors = np.random.default_rng(0).normal(size=(rows, width)).round(3)
    columns = {"id": np.arange(rows), "label": np.arange(rows) % 4}
    if suffix == "npy":
        np.save(path, vectors)
    elif suffix == "npz":
        np.savez(path, image=vectors, **columns)
    elif suffix == "fvecs":
        np.c_[np.full(rows, width, "<i4"), vectors.astype("<f4").view("<i4")].tofile(path)
    elif suffix == "h5":
        import h5py

        with h5py.File(path, "w") as file:
            file.update(columns | {"image": vectors})
    else:
        chosen = "'w' || id, array_to_string(image::DOUBLE[], ' ')" if suffix == "vec" else "*"
        with duckdb.connect() as connection:
            connection.register("items", pa.table(columns | {"image": to_lists(vectors)}))
            connection.execute(f"COPY (SELECT {chosen} FROM items) TO '{path}' {COPY_OPTIONS.get(suffix, '')}")


def reading_peak(path: Path, rows: int) -> float:
    assert hashdb.connect(":memory:").ingest(path, dry_run=True).rows == rows, "rows are missing"
    return memory_mb()


def formats(run: Run) -> Table:
    for suffix in FORMATS:
        peaks = []
        for rows in 3 * run.rows // 100, 30 * run.rows // 100:
            with scratch(run) as folder:
                write(path := folder / f"items.{suffix}", suffix, rows)
                peaks.append(in_new_process(reading_peak, path, rows))
        yield {"Format": suffix, "Peak MB": peaks[0], "At ten times the rows": peaks[1], "Ratio": peaks[1] / peaks[0]}


PARTS = shop, bulk, growth, formats
