"""`hashdb_nearest` beside what SQL can do without it, and beside Python.

    python benchmarks/sql_speed.py DATA WORK --vss PYTHON [--only WORD...]

DATA holds cifar100.parquet. The stores and the HNSW index are built in WORK, and kept there for the next run.
Run `make extension` first. PYTHON has duckdb==1.5.5, duckdb-extension-vss==1.5.5 and pandas, without which
that DuckDB takes far longer to bind a vector than either side takes to search.
Each statement is planned anew, with its vector as a parameter. Answers are checked, against the peer's or the truth.
"""

import json
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
from rows import QUERIES, Row, faster, main, slower
from shop import RECALL, WIDTH, Shop
from stores import Stores
from timing import mean_each, seconds, side_by_side

import hashdb
from hashdb.arrays import to_lists

EXTENSION = Path(__file__).parents[1] / "build/hashdb.duckdb_extension"
#: A scan takes the same time for every query, so fewer are timed.
SCANS = 3
JOINED_ROWS = 10_000


def connections(path: Path, threads: int = 1) -> Iterator[tuple[str, duckdb.DuckDBPyConnection]]:
    for binding in ("", ", by register"):
        with duckdb.connect(config={"allow_unsigned_extensions": True, "threads": threads}) as connection:
            connection.execute(f"ATTACH '{path}' AS store (READ_ONLY); USE store")
            hashdb.register(connection) if binding else connection.load_extension(str(EXTENSION))
            yield binding, connection


def targeted(binding: str, row: Row) -> Row:
    """The targets are for the extension. `register` is shown beside it."""
    return row._replace(must=float("nan")) if binding else row


def compared(connection: duckdb.DuckDBPyConnection, ours: str, scan: str, queries: list[list[float]]) -> list[float]:
    return side_by_side(
        lambda: mean_each(lambda query: connection.execute(ours, [query]).fetchall(), queries),
        lambda: mean_each(lambda query: connection.execute(scan, [query]).fetchall(), queries[:SCANS]),
    )


class Table:
    PARTS = ("hamming", "cosine", "hnsw", "join")

    def __init__(self, data: Path, work: Path, items: int, vss: Path) -> None:
        self.stores, self.items, self.vss = Stores(data, work), items, vss

    def shop(self, items: int) -> tuple[Shop, Path]:
        shop = Shop(self.stores.data, self.stores.folder, items)
        shop.store().close()
        return shop, shop.folder / "shop.duckdb"

    def hamming(self) -> Iterator[Row]:
        queries = self.stores.mixtures.queries(QUERIES).tolist()
        ours, scan = "FROM hashdb_nearest('image', ?)", "FROM hashdb_search('image', ?)"
        for binding, connection in connections(self.stores.built(self.items)):
            for query in queries[:SCANS]:
                assert connection.execute(ours, [query]).fetchall() == connection.execute(scan, [query]).fetchall()
            times = compared(connection, ours, scan, queries)
            yield targeted(binding, faster(f"Hamming{binding}, beside hashdb_search", times, 40, 150))

    def cosine(self) -> Iterator[Row]:
        """The peer scans a table of fixed-size arrays in memory, which is the quickest that it can be given."""
        shop, path = self.shop(self.items // 10)
        queries, ours = shop.queries[:QUERIES].tolist(), "FROM hashdb_nearest('image', ?, rank := 'cosine')"
        scan = f"SELECT id FROM arrays ORDER BY array_cosine_distance(vector, ?::FLOAT[{WIDTH}]) LIMIT 10"
        for binding, connection in connections(path):
            connection.execute(
                f"CREATE TEMP TABLE arrays AS SELECT id, vector::FLOAT[{WIDTH}] vector FROM hashdb_features"
            )
            recall = shop.recall([connection.execute(ours, [query]).fetchnumpy()["id"] for query in queries])
            assert recall >= RECALL and shop.recall([connection.execute(scan, queries[:1]).fetchnumpy()["id"]]) == 1
            measure = f"Cosine of {shop.items:,}{binding}, recall {recall:.3f}, beside array_cosine_distance"
            yield targeted(binding, faster(measure, compared(connection, ours, scan, queries), 40, 150))

    def hnsw(self) -> Iterator[Row]:
        """On a fifth of the items, since building HNSW takes minutes even so."""
        shop, path = self.shop(self.items // 50)
        np.savez(shop.folder / "queries.npz", queries=shop.queries[:QUERIES], true=shop.true_neighbours[:QUERIES])
        command = [self.vss, Path(__file__).with_name("sql_hnsw.py"), EXTENSION, path, str(RECALL)]
        found = json.loads(subprocess.check_output(command))
        measure = "Cosine of {:,} on DuckDB {version}, recall {ours:.3f}, beside HNSW at {theirs:.3f}, ef_search {ef}"
        yield faster(measure.format(shop.items, **found), found["times"], 1, 3)

    def join(self) -> Iterator[Row]:
        shop, path = self.shop(self.items // 10)
        vectors = shop.mixtures.queries(JOINED_ROWS)
        rows = pa.table({"number": np.arange(JOINED_ROWS), "vector": to_lists(vectors)})
        for threads in sorted({1, os.cpu_count() or 1}):
            for binding, connection in connections(path, threads):
                connection.register("given", rows)
                connection.execute("CREATE TEMP TABLE queries AS FROM given")
                for rank in ("hamming", "cosine"):
                    times = self.joined(connection, shop.store(threads=threads), vectors, rank)
                    measure = (
                        f"A join of {JOINED_ROWS:,} rows, {rank}, {threads} threads{binding}, beside Python's batch"
                    )
                    yield targeted(binding, slower(measure, times, 1.5, 1.1))

    @staticmethod
    def joined(
        connection: duckdb.DuckDBPyConnection, store: hashdb.Store, vectors: np.ndarray, rank: str
    ) -> list[float]:
        join = f"SELECT q.number, n.id, n.distance FROM queries q, hashdb_nearest('image', q.vector, 10, '{rank}') n"
        found = {}
        times = side_by_side(
            lambda: seconds(lambda: found.update(ours=connection.sql(join).to_arrow_table())),
            lambda: seconds(lambda: found.update(theirs=store.search("image", vectors, rank=rank))),
        )
        ours, theirs = (sorted(zip(*list(hits.to_pydict().values())[:2], strict=True)) for hits in found.values())
        assert ours == theirs, "SQL and Python differ"
        return times


if __name__ == "__main__":
    main(Table, __doc__, ("duckdb",), vss=Path)
