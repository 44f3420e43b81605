"""One row at a time in a copy of the shop, beside LanceDB and bare DuckDB, and what small writes leave behind.

`first-search` gives the median of `--trials` searches that each follow a write. `aftermath` searches after `--adds`
single adds. `rounds` follows the bytes written and the peak memory of `--rounds` small rounds. `--peers` with no name
leaves LanceDB out.
"""

import re
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

import hashdb
from benchmarks.data import Shop, clusters, searching
from benchmarks.harness import Run, Table, copy_of, in_new_process, memory_mb, new_process, scratch, timed, versus
from benchmarks.peers import Lance, copied_lance

OPTIONS = {"rows": 1_000_000, "peers": ["lancedb"], "trials": 100, "adds": 10_000, "rounds": 240}
#: Writes in a turn, and threads that add at once.
CALLS, THREADS = 40, 16


def new_rows(shop: Shop, number: int = 5000) -> Iterator[pa.Table]:
    rows = shop.rows(shop.items + np.arange(number), seed=99)
    return iter([rows[row : row + 1] for row in range(number)])


def held(run: Run) -> Table:
    shop = Shop(run, run.rows)
    rows, their_rows = new_rows(shop), iter([*map(Lance.rows, new_rows(shop))])
    ids = np.random.default_rng(0).permutation(shop.items).tolist()
    our_ids, their_ids = iter(ids), iter(ids)
    with shop.copy(run, hold=True) as store, copied_lance(run, shop) as lance:
        cases = {
            "add": (lambda _: store.add(next(rows)), lambda _: lance.index.add(next(their_rows))),
            "update": (
                lambda _: store.update({"id": next(our_ids), "price": -1.0}),
                lambda _: lance.index.update(f"id = {next(their_ids)}", {"price": -1.0}),
            ),
            "delete": (lambda _: store.delete(next(our_ids)), lambda _: lance.index.delete(f"id = {next(their_ids)}")),
        }
        for name, (ours, theirs) in cases.items():
            yield versus(f"{name}, held", ours, "LanceDB", lance and theirs, CALLS)
        touched, added = ids[: ids.index(next(our_ids))], range(shop.items, next(rows)["id"][0].as_py())
        assert (store.get(touched, missing="skip")["price"].to_numpy() == -1).all(), "an update or a delete is lost"
        assert len(store.get(added)) == len(added), "an add is lost"
        relabel = lambda _: store.update({"id": next(our_ids), "label": "another"}, train="later")  # noqa: E731
        yield versus("relabel, to train later", relabel, "add", cases["add"][0], CALLS)


def not_held(run: Run) -> Table:
    """DuckDB alone opens a file, puts the same row into one table that holds the same rows, and closes it."""
    shop = Shop(run, run.rows)
    rows, values = new_rows(shop), iter([[*row.to_pylist()[0].values()] for row in new_rows(shop, 5 * CALLS)])
    with shop.copy(run) as store, scratch(run) as folder:

        def bare(statement: str, parameters: list[Any]) -> None:
            with duckdb.connect(folder / "bare.duckdb", config={"threads": 1}) as connection:
                connection.execute(statement, parameters)

        bare("CREATE TABLE items AS FROM read_parquet(?)", [[*map(str, shop.files)]])
        theirs = lambda _: bare("INSERT INTO items VALUES (?, ?, ?, ?, ?)", next(values))  # noqa: E731
        yield versus("add, not held", lambda _: store.add(next(rows)), "DuckDB", theirs, CALLS // 4)


def threads(run: Run) -> Table:
    shop = Shop(run, run.rows)
    with shop.copy(run, hold=True) as store:
        rows = new_rows(shop)
        for number in 1, THREADS:
            with ThreadPoolExecutor(number) as pool:
                seconds = timed(lambda some: [*pool.map(store.add, some)], islice(rows, 100 * number))[1]
            yield {"Threads": number, "Adds a second": 100 * number / seconds}
        assert store.info()["items"] == shop.items + 100 * (1 + THREADS), "the store lacks a write"


def growth(run: Run) -> Table:
    shop = Shop(run, run.rows)
    with shop.copy(run, hold=True) as large, Shop(run, run.rows // 10).copy(run, hold=True) as small:
        rows = new_rows(shop)
        ours, theirs = lambda _: large.add(next(rows)), lambda _: small.add(next(rows))
        yield versus("add, held", ours, "A tenth of the items", theirs, CALLS)


@cache
def writer(path: Path) -> hashdb.Store:
    return hashdb.connect(path, threads=1, hold=True)


def add(path: Path, row: dict[str, Any]) -> None:
    writer(path).add(row)


def close(*paths: Path) -> None:
    for path in paths:
        writer(path).close()


def first_search(run: Run) -> Table:
    """Every search has a new query. The control follows an add to another store: the same pause and cold caches."""
    shop = Shop(run, run.rows)
    queries = iter(shop.mixtures.queries(30 * run.trials))
    rows = (row.to_pylist()[0] for row in new_rows(shop, 6 * run.trials))

    def medians(store: hashdb.Store, rank: str, write: Callable[..., object], path: Path, other: Path) -> list[float]:
        def search() -> float:
            return timed(partial(store.search, "image", next(queries), rank=rank))[1]

        times = []
        for row in islice(rows, run.trials):
            write(add, path, row)
            first, _, _, warm = (search() for _ in range(4))
            write(add, other, row)
            times.append((warm, first, search()))
        assert row["id"] in store.search("image", row["image"], rank="cosine")["id"].to_pylist(), "an add is not found"
        return [1000 * statistics.median(column) for column in zip(*times, strict=True)]

    for place in "the writer", "another process":
        with (
            copy_of(run, shop.path) as path,
            copy_of(run, Shop(run, run.rows // 10).path) as other,
            new_process() as process,
        ):
            if place == "the writer":
                store, write = writer(path), lambda function, *given: function(*given)
            else:
                store = hashdb.connect(path, read_only=True, threads=1)
                write = lambda *call: process.submit(*call).result()  # noqa: E731
            for rank in "hamming", "cosine", "blend":
                warm, first, control = medians(store, rank, write, path, other)
                times = {"Warm, ms": warm, "After an add, ms": first, "Control, ms": control}
                yield {"In": place, "Rank": rank, **times, "Add / warm": first / warm, "Control / warm": control / warm}
            write(close, path, other)


def aftermath(run: Run) -> Table:
    """The store as it was before is searched in turns with its copy."""
    shop = Shop(run, run.rows)
    before, name = shop.store(), f"after {run.adds:,} adds"
    with shop.copy(run, hold=True) as store:
        for row in new_rows(shop, run.adds):
            store.add(row)
        assert store.info()["items"] == shop.items + run.adds, "the store lacks a write"
        for rank in "hamming", "cosine":
            ours, theirs = (searching(one, shop.queries, rank=rank, columns=shop.COLUMNS) for one in (store, before))
            yield versus(f"{rank}, {name}", ours, "Before", theirs)
        path = Path(store.info()["store"])
        store.close()
        yield {"Measure": f"The file grew by {(path.stat().st_size - shop.path.stat().st_size) / 1e6:.1f} MB"}
    with copied_lance(run, shop) as lance:
        if lance:
            for row in new_rows(shop, run.adds):
                lance.index.add(Lance.rows(row))
            sides = (lambda at, one=one: one.hits(shop.queries[at], shop.COLUMNS) for one in (lance, Lance(shop)))
            yield versus(f"LanceDB, {name}", next(sides), "Before", next(sides))


def written_mb() -> float:
    """By system calls, so not through a memory map."""
    return int(re.findall(r"wchar: (\d+)", Path("/proc/self/io").read_text())[0]) / 1e6


def small_rounds(path: Path, number: int) -> np.ndarray:
    """(rounds, 2): the MB that each wrote, and the process's peak during it."""
    figures = []
    with hashdb.connect(path, threads=1) as store:
        for ids in np.arange(40 * number).reshape(number, 40):
            Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
            before = written_mb()
            store.ingest(clusters(ids, 32, classes=10))
            figures.append((written_mb() - before, memory_mb()))
    return np.array(figures)


def rounds(run: Run) -> Table:
    """Each has 40 rows of width 32, and trains. A row of the table sums up 40 rounds."""
    with scratch(run) as folder:
        figures = in_new_process(small_rounds, folder / "rounds.duckdb", run.rounds)
    for start in range(0, run.rounds, 40):
        written, peak = figures[start : start + 40].T
        row = {"Rounds": f"{start + 1} to {start + len(peak)}", "Median MB written": np.median(written)}
        yield row | {"Most written": written.max(), "Median peak MB": np.median(peak), "Highest peak": peak.max()}


PARTS = held, not_held, threads, growth, first_search, aftermath, rounds
