"""`hashdb_nearest` beside what SQL can do without it, and beside Python. Run `make extension` first.

Each statement is planned anew, with its vector as a parameter. `hamming` searches ten times the rows, and `hnsw` a
fifth. That part is left out unless this Python has duckdb==1.5.5 and duckdb-extension-vss==1.5.5. It needs pandas too,
without which that DuckDB takes far longer to bind a vector than either side takes to search.
"""

from collections.abc import Iterator
from functools import partial
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa

import hashdb
from benchmarks.data import Mixtures, Shop, code_store, recall, to_lists
from benchmarks.harness import QUERIES, Row, Run, Table, versus
from benchmarks.peers import RECALL

OPTIONS = {"rows": 1_000_000, "extension": Path("build/hashdb.duckdb_extension")}
BY_COSINE = "FROM hashdb_nearest('image', ?, rank := 'cosine')"
ARRAYS = f"SELECT id, vector::FLOAT[{Shop.WIDTH}] AS vector FROM hashdb_features"
BY_ARRAYS = (
    f"SELECT id, array_cosine_distance(vector, ?::FLOAT[{Shop.WIDTH}]) AS d FROM peer.arrays ORDER BY d LIMIT 10"
)
Connection = duckdb.DuckDBPyConnection


def connections(run: Run, path: Path, threads: int = 1) -> Iterator[tuple[str, Connection]]:
    for binding in "the extension", "register":
        with duckdb.connect(config={"allow_unsigned_extensions": True, "threads": threads}) as connection:
            connection.execute(f"ATTACH '{path}' AS store (READ_ONLY); USE store; SET enable_progress_bar = false")
            if binding == "register":
                hashdb.register(connection)
            else:
                connection.load_extension(str(run.extension.resolve()))
            yield binding, connection


def ask(connection: Connection, statement: str, queries: list[list[float]], number: int) -> list[tuple]:
    return connection.execute(statement, [queries[number]]).fetchall()


def hamming(run: Run) -> Table:
    queries = Mixtures(run.data, 96).queries().tolist()
    statements = "FROM hashdb_nearest('image', ?, rank := 'hamming')", "FROM hashdb_search('image', ?)"
    for binding, connection in connections(run, code_store(run, 10 * run.rows)):
        ours, theirs = (partial(ask, connection, statement, queries) for statement in statements)
        assert all(ours(number) == theirs(number) for number in range(3)), "the hits differ"
        yield versus(f"hamming, by {binding}", ours, "hashdb_search", theirs, turns=3)


def recall_of(connection: Connection, statement: str, shop: Shop) -> float:
    found = [connection.execute(statement, [query]).fetchnumpy()["id"] for query in shop.queries[:QUERIES].tolist()]
    return recall(found, shop.true()[:QUERIES])


def beside_arrays(connection: Connection, shop: Shop, binding: str, peer: str) -> Row:
    reached = recall_of(connection, BY_COSINE, shop)
    assert reached >= RECALL, f"a recall of {reached}"
    ours, theirs = (partial(ask, connection, statement, shop.queries.tolist()) for statement in (BY_COSINE, BY_ARRAYS))
    return versus(f"cosine, by {binding}, at recall {reached:.3f}", ours, peer, theirs, turns=3)


def cosine(run: Run) -> Table:
    """The peer scans a table of fixed-size arrays in memory, which is the quickest that it can be given."""
    shop = Shop(run, run.rows)
    for binding, connection in connections(run, shop.path):
        connection.execute(f"ATTACH ':memory:' AS peer; CREATE TABLE peer.arrays AS {ARRAYS}")
        yield beside_arrays(connection, shop, binding, "array_cosine_distance")


def hnsw(run: Run) -> Table:
    if not find_spec("duckdb_extension_vss"):
        return
    shop, vss = Shop(run, run.rows // 5), files("duckdb_extension_vss") / f"extensions/v{duckdb.__version__}"
    for binding, connection in connections(run, shop.path):
        connection.execute(f"""LOAD '{vss}/vss.duckdb_extension'; SET hnsw_enable_experimental_persistence = true;
            ATTACH '{shop.folder / "hnsw.duckdb"}' AS peer; CREATE TABLE IF NOT EXISTS peer.arrays AS {ARRAYS};
            CREATE INDEX IF NOT EXISTS hnsw ON peer.arrays USING HNSW (vector) WITH (metric = 'cosine')""")
        assert "HNSW" in ask(connection, f"EXPLAIN {BY_ARRAYS}", shop.queries.tolist(), 0)[0][1], "no index is used"
        for effort in 10, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024:
            connection.execute(f"SET hnsw_ef_search = {effort}")
            if (reached := recall_of(connection, BY_ARRAYS, shop)) >= RECALL:
                break
        yield beside_arrays(connection, shop, binding, f"HNSW, at recall {reached:.3f}")


def join(run: Run) -> Table:
    """A row to look up for every 100 items."""
    shop = Shop(run, run.rows)
    vectors = shop.mixtures.queries(run.rows // 100)
    statement = "SELECT q.query, n.id FROM queries q, hashdb_nearest('image', q.vector, 10, '{}') n"

    def row(connection: Connection, store: hashdb.Store, rank: str, measure: str) -> Row:
        ours, theirs = connection.sql(statement.format(rank)), partial(store.search, "image", vectors, rank=rank)
        batch = [(hit["query"], hit["id"]) for hit in theirs().to_pylist()]
        assert sorted(ours.fetchall()) == sorted(batch), "the hits differ"
        return versus(measure, lambda _: ours.to_arrow_table(), "Python's batch", lambda _: theirs(), 1, 3)

    for threads in 1, 2:
        for binding, connection in connections(run, shop.path, threads):
            connection.register("given", pa.table({"query": np.arange(len(vectors)), "vector": to_lists(vectors)}))
            connection.execute("CREATE TEMP TABLE queries AS FROM given")
            for rank in "hamming", "cosine":
                yield row(connection, shop.store(threads), rank, f"{rank}, by {binding}, threads: {threads}")


PARTS = hamming, cosine, hnsw, join
