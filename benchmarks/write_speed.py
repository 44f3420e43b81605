"""One row at a time, beside LanceDB and bare DuckDB: adds, updates and deletes, and what they leave behind.

    python benchmarks/write_speed.py DATA WORK [--only WORD...]

DATA holds cifar100.parquet. The stores are built in WORK, and kept there for the next run. Each part writes to a copy.
"""

import itertools
import os
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
from rows import QUERIES, Row, faster, main, slower
from shop import COLUMNS, Shop, for_lance
from stores import copy_store
from timing import mean_each, seconds, side_by_side

import hashdb

#: Calls in a turn, and the single adds after which a search is timed again.
CALLS, MANY_ADDS = 40, 10_000
THREADS = 16


def compared(*calls: Callable[[], object], count: int = CALLS) -> list[float]:
    return side_by_side(*(partial(mean_each, lambda _, call=call: call(), range(count)) for call in calls), turns=5)


class Table:
    PARTS = ("held", "plain", "threads", "aftermath", "growth")

    def __init__(self, data: Path, work: Path, items: int) -> None:
        self.shop, self.tenth = Shop(data, work, items), Shop(data, work, items // 10)
        self.new = self.shop.rows(items + np.arange(3 * MANY_ADDS), seed=99)

    def new_rows(self) -> Iterator[pa.Table]:
        return iter([self.new[row : row + 1] for row in range(len(self.new))])

    @contextmanager
    def copied(self, shop: Shop, **options: Any) -> Iterator[hashdb.Store]:
        path = copy_store(Path(shop.store().info()["store"]), shop.folder / "scratch.duckdb")
        os.sync()  # or the first commits would wait for the copy to reach the disk
        with hashdb.connect(path, threads=1, **options) as store:
            yield store
        shutil.rmtree(f"{path}.index")
        path.unlink()

    @contextmanager
    def copied_lance(self) -> Iterator[Any]:
        """Its files never change, so links will do."""
        import lancedb

        folder = self.shop.folder / "scratch-lance"
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(self.shop.lance.uri, folder / "items.lance", copy_function=os.link)
        yield lancedb.connect(folder).open_table("items")
        shutil.rmtree(folder)

    def held(self) -> Iterator[Row]:
        ids = np.random.default_rng(0).permutation(self.shop.items).tolist()
        ours, theirs, rows = iter(ids), iter(ids), self.new_rows()
        lance_rows = iter([*map(for_lance, itertools.islice(self.new_rows(), 5 * CALLS))])
        with self.copied(self.shop, hold=True) as store, self.copied_lance() as table:
            times = compared(lambda: store.add(next(rows)), lambda: table.add(next(lance_rows)))
            yield faster("Add one row, held, beside LanceDB", times, 0.5, 1.5)
            times = compared(
                lambda: store.update({"id": next(ours), "price": -1.0}),
                lambda: table.update(f"id = {next(theirs)}", {"price": -1.0}),
            )
            yield faster("Update one row, held, beside LanceDB", times, 0.7, 2)
            times = compared(lambda: store.delete(next(ours)), lambda: table.delete(f"id = {next(theirs)}"))
            yield faster("Delete one row, held, beside LanceDB", times, 0.7, 2)
            counts = store.sql("SELECT count(*) AS every, count(*) FILTER (price < 0) AS updated FROM hashdb_items")
            assert counts.to_pylist() == [{"every": table.count_rows(), "updated": table.count_rows("price < 0")}]

    def plain(self) -> Iterator[Row]:
        """DuckDB alone puts the same row into one table that holds the same rows."""
        path, rows = self.shop.folder / "bare.duckdb", self.new_rows()
        values = iter(self.new[: 5 * CALLS].to_pylist())
        with duckdb.connect(path, config={"threads": 1}) as connection:
            connection.execute("CREATE OR REPLACE TABLE items AS FROM read_parquet(?)", [[*map(str, self.shop.files)]])

        def bare() -> None:
            with duckdb.connect(path, config={"threads": 1}) as connection:
                connection.execute("INSERT INTO items VALUES (?, ?, ?, ?, ?)", [*next(values).values()])

        with self.copied(self.shop) as store:
            times = compared(lambda: store.add(next(rows)), bare, count=CALLS // 4)
        path.unlink()
        yield slower("Add one row, not held, beside DuckDB's open, insert and close", times, 2, 1.3)

    def threads(self) -> Iterator[Row]:
        rows = self.new_rows()
        with self.copied(self.shop, hold=True) as store:

            def each(threads: int) -> float:
                with ThreadPoolExecutor(threads) as pool:
                    some = [*itertools.islice(rows, threads * CALLS)]
                    return seconds(lambda: [*pool.map(store.add, some)]) / len(some)

            many, one = side_by_side(partial(each, THREADS), partial(each, 1), turns=5)
            assert store.info()["waiting"] == 5 * CALLS * (THREADS + 1)
        rates = (f"{1 / time:,.0f} a second" for time in (many, one))
        yield Row(f"{THREADS} threads adding, beside one: times as many", *rates, one / many, 4, 10)

    def aftermath(self) -> Iterator[Row]:
        """The store as it was before is searched in turns with its copy."""
        shop, before, added = self.shop, self.shop.store(), self.new[:MANY_ADDS]
        with self.copied(shop, hold=True) as store:
            path = Path(store.info()["store"])
            size = path.stat().st_size
            for row in itertools.islice(self.new_rows(), MANY_ADDS):
                store.add(row)
            last = store.search("image", added["image"][-1].as_py(), 1, rank="cosine")
            assert last["id"][0] == added["id"][-1] and store.info()["rounds"] == before.info()["rounds"] + 1
            for rank in ("hamming", "cosine"):
                searches = (partial(one.search, "image", rank=rank, columns=COLUMNS) for one in (store, before))
                yield slower(
                    f"A {rank} search after {MANY_ADDS:,} adds, beside before", self.timed(*searches), 1.3, 1.1
                )
            store.close()
            grown = path.stat().st_size - size
        sizes = f"{grown / 1e6:.1f} MB", f"{added.nbytes / 1e6:.1f} MB"
        yield Row(
            "The file's growth, beside the rows' bytes: times as large", *sizes, grown / added.nbytes, 2, 1.2, True
        )

        with self.copied_lance() as table:
            for row in itertools.islice(self.new_rows(), MANY_ADDS):
                table.add(for_lance(row))
            times = self.timed(partial(shop.by_lance, table=table), shop.by_lance, count=3)
        yield slower("LanceDB's search after the same adds, beside before", times, np.nan, np.nan)

    def timed(self, *searches: Callable[[np.ndarray], object], count: int = QUERIES) -> list[float]:
        return side_by_side(*(partial(mean_each, search, self.shop.queries[:count]) for search in searches), turns=5)

    def growth(self) -> Iterator[Row]:
        with self.copied(self.shop, hold=True) as large, self.copied(self.tenth, hold=True) as small:
            rows = self.new_rows()
            times = compared(lambda: large.add(next(rows)), lambda: small.add(next(rows)))
        yield slower("Add one row, beside a tenth of the items", times, 1.3, 1.1)


if __name__ == "__main__":
    main(Table, __doc__, ("lancedb", "duckdb"), 1_000_000)
