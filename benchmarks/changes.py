"""What it costs to follow changing data, in copies of the shop, and what several examples add to a search.

`sync` reads one Parquet file, beside LanceDB's `merge_insert` with deletion. Of the changed rows, a quarter each are
new, gone, repriced, and given another vector. `training` averages `--rounds` rounds of 1,000 rows.
"""

import hashlib
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import hashdb
from benchmarks.data import Shop, load
from benchmarks.harness import Run, Table, copy_of, in_new_process, memory_mb, ratio, scratch, timed, versus
from benchmarks.peers import Lance
from benchmarks.writes import CALLS, copied, copied_lance, new_rows

OPTIONS = {"rows": 1_000_000, "peers": ["lancedb"], "rounds": 50}
#: So that LanceDB, too, writes only the rows that differ.
DIFFERS = " OR ".join(f"target.{name} != source.{name}" for name in ("label", "title", "price", "vector"))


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

    batches = (Lance.rows(pa.table(batch)) for batch in pq.ParquetFile(file).iter_batches(8192))
    merge = (
        (table := lancedb.connect(path).open_table("items")).merge_insert("id").when_matched_update_all(where=DIFFERS)
    )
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
        states = {store.sync(file) and hashlib.sha256(path.read_bytes()).digest() for _ in range(21)}
        yield {"Syncs of no changes": 20, "That changed a byte": len(states) - 1}


def relabel(run: Run) -> Table:
    shop = Shop(run, run.rows)
    rows, ids = new_rows(shop), iter(np.random.default_rng(0).permutation(shop.items).tolist())
    with copied(run, shop) as store:
        ours = lambda _: store.update({"id": next(ids), "label": "another"}, train="later")  # noqa: E731
        yield versus("relabel, to train later", ours, "add", lambda _: store.add(next(rows)), CALLS)


def training(run: Run) -> Table:
    seconds = []
    for shop in Shop(run, run.rows), Shop(run, run.rows // 10):
        chunks = [shop.rows(shop.items + np.arange(1000) + 1000 * seed, 100 + seed) for seed in range(run.rounds)]
        with copied(run, shop, hold=False) as store:
            seconds.append(np.mean([timed(store.ingest, chunk, clock=time.process_time)[1] for chunk in chunks]))
    yield ratio("a round of 1,000 rows", seconds[0], "A tenth of the items", seconds[1])


def examples(run: Run) -> Table:
    """The share of the top 10 that has the examples' label, in a store that is told no labels."""
    for name, vector in ("cifar100", "resnet"), ("banking77", "minilm"):
        items, random = load(run.data, name, "label", vector), np.random.default_rng(0)
        (store := hashdb.connect(":memory:")).ingest({"id": np.arange(len(items)), "image": items.vectors})
        like = [random.choice(np.flatnonzero(own), 3, replace=False).tolist() for own in items.classes.T.repeat(5, 0)]
        row = {"Data": name}
        for title, count in ("One example", 1), ("Three", 3):
            found = np.array([store.search("image", like=ids[:count])["id"] for ids in like])
            row[title] = np.mean(items.labels[found] == items.labels[np.array(like)[:, :1]])
        yield row


PARTS = sync, idle_syncs, relabel, training, examples
