"""Getting rows in, in bulk: `sync`, how a round's time grows with the store, and the memory that reading takes.

`sync` reads one Parquet file into a copy of the shop, beside LanceDB's `merge_insert` with deletion. Of the changed
rows, a quarter each are new, gone, repriced, and given another vector. `training` averages `--rounds` rounds of 1,000
rows. `formats` reads files of 3% and 30% of the rows.
"""

import hashlib
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import hashdb
from benchmarks.data import Shop, to_lists
from benchmarks.harness import Run, Table, copy_of, cpu_timed, in_new_process, memory_mb, ratio, scratch, timed
from benchmarks.peers import Lance, copied_lance

OPTIONS = {"rows": 1_000_000, "peers": ["lancedb"], "rounds": 50}
#: So that LanceDB, too, writes only the rows that differ.
DIFFERS = " OR ".join(f"target.{name} != source.{name}" for name in ("label", "title", "price", "vector"))
FORMATS = "parquet", "folder", "npy", "npz", "fvecs", "h5", "csv", "csv.gz", "jsonl", "json", "vec"
COPY_OPTIONS = {
    "folder": "(FORMAT parquet, PARTITION_BY label)",
    "json": "(ARRAY)",
    "vec": "(FORMAT csv, HEADER false, DELIMITER ' ', QUOTE '')",
}


def write_source(shop: Shop, file: Path, share: float) -> None:
    with pq.ParquetWriter(file, pq.read_schema(shop.files[0]), compression="none", use_dictionary=["label"]) as writer:
        for seed, rows in enumerate(map(pq.read_table, shop.files)):
            picked = np.random.default_rng(seed).choice(len(rows), int(share * len(rows)), replace=False)
            new, gone, repriced, moved = np.array_split(picked, 4)
            ids, prices = rows["id"].to_numpy(), rows["price"].to_numpy().copy()
            prices[repriced] += 1
            kept = ~np.isin(np.arange(len(rows)), [*gone, *moved])
            writer.write_table(rows.set_column(rows.column_names.index("price"), "price", [prices]).filter(kept), 2**15)
            if share:
                writer.write_table(shop.rows(np.concatenate([ids[moved], shop.items + ids[new]]), 99))


def by_hashdb(path: Path, file: Path) -> tuple[int, float, float]:
    """The rows changed, the seconds, and the peak memory."""
    report, seconds = timed(hashdb.connect(path, threads=1).sync, file)
    return report.rows + report.updated + report.deleted, seconds, memory_mb()


def by_lance(path: Path, file: Path) -> tuple[int, float, float]:
    import lancedb

    table = lancedb.connect(path).open_table("items")
    batches = (Lance.rows(pa.table(batch)) for batch in pq.ParquetFile(file).iter_batches(8192))
    merge = table.merge_insert("id").when_matched_update_all(where=DIFFERS)
    merge = merge.when_not_matched_insert_all().when_not_matched_by_source_delete()
    reader = pa.RecordBatchReader.from_batches(table.schema, (one for rows in batches for one in rows.to_batches()))
    done, seconds = timed(merge.execute, reader)
    return done.num_inserted_rows + done.num_updated_rows + done.num_deleted_rows, seconds, memory_mb()


def sync(run: Run) -> Table:
    shop = Shop(run, run.rows)
    with copy_of(run, shop.path) as path, copied_lance(run, shop) as lance, scratch(run) as folder:
        for share in 0, 0.01:
            write_source(shop, file := folder / "rows.parquet", share)
            changed, ours, peak = in_new_process(by_hashdb, path, file)
            same, theirs, its_peak = in_new_process(by_lance, lance.path, file) if lance else (changed, None, None)
            assert changed == same == round(share * shop.items), f"they changed {changed} and {same} rows"
            yield ratio(f"{share:.0%} changed", ours, "LanceDB", theirs) | {"Peak MB": peak, "Its peak": its_peak}


def idle_syncs(run: Run) -> Table:
    shop = Shop(run, run.rows // 10)
    with copy_of(run, shop.path) as path, hashdb.connect(path) as store, scratch(run) as folder:
        write_source(shop, file := folder / "rows.parquet", 0)
        states = set()
        for _ in range(21):  # the first remembers the source
            store.sync(file)
            states.add(hashlib.sha256(path.read_bytes()).digest())
        yield {"Syncs of no changes": 20, "That changed a byte": len(states) - 1}


def training(run: Run) -> Table:
    seconds = []
    for shop in Shop(run, run.rows), Shop(run, run.rows // 10):
        chunks = [shop.rows(shop.items + np.arange(1000) + 1000 * seed, 100 + seed) for seed in range(run.rounds)]
        with shop.copy(run) as store:
            seconds.append(np.mean([cpu_timed(store.ingest, chunk)[1] for chunk in chunks]))
    yield ratio("a round of 1,000 rows", seconds[0], "A tenth of the items", seconds[1])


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


PARTS = sync, idle_syncs, training, formats
