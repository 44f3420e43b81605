"""Items and their codes: finding, reading, adding and deleting rows of `hashdb_entries`."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hashdb.arrays import to_numpy
from hashdb.bits import Codes
from hashdb.storage.sqltext import (
    Connection,
    code_list,
    incoming,
    listed,
    one,
    quoted,
    row,
    stream,
    table,
    word_columns,
)

Arrivals = NDArray[np.int64]

LOAD_ROWS = 1 << 17
#: Up to this many arrivals go in an IN list. Past it a join is faster.
LISTED_ARRIVALS = 1000


class Loaded(NamedTuple):
    arrivals: Arrivals
    ids: pa.Array
    codes: Codes


def codes_of(rows: pa.RecordBatch | pa.Table, bits: int) -> Codes:
    return np.stack([to_numpy(rows[word], np.int64) for word in word_columns(bits)], axis=1).view(np.uint64)


def load(connection: Connection, bits: int, start: int) -> Iterator[Loaded]:
    """The live items from arrival `start` on, in batches. An update can move a row, so the order is not promised."""
    query = f"SELECT arrival, id, {', '.join(word_columns(bits))} FROM hashdb_entries WHERE arrival >= {start}"
    for rows in stream(connection, query, LOAD_ROWS):
        yield Loaded(to_numpy(rows["arrival"], np.int64), rows["id"], codes_of(rows, bits))


def count(connection: Connection) -> int:
    return int(one(connection, "SELECT count(*) FROM hashdb_entries"))


def deleted_since(connection: Connection, change: int) -> Arrivals:
    return to_numpy(table(connection, f"SELECT arrival FROM hashdb_deleted WHERE change > {change}")[0], np.int64)


def select(connection: Connection, name: str, columns: str, arrivals: Arrivals) -> pa.Table:
    """`arrival` and these columns, for the rows of a table that have one of these arrivals."""
    query = f"SELECT arrival, {columns} FROM {name} WHERE arrival IN "
    if len(arrivals) <= LISTED_ARRIVALS:
        return table(connection, f"{query} ({listed(arrivals)})")
    with incoming(connection, pa.table({"arrival": arrivals})):
        return table(
            connection, f"{query} (FROM hashdb_incoming) AND arrival BETWEEN {arrivals.min()} AND {arrivals.max()}"
        )


def columns_at(connection: Connection, names: Sequence[str], arrivals: Arrivals) -> pa.Table:
    """These columns for each arrival, in the order given."""
    columns = ", ".join(f"e.{quoted(name)}" for name in names)
    if len(arrivals) <= LISTED_ARRIVALS:
        # DuckDB orders the few rows of an ordinary query, since `take` would import all of pyarrow.compute.
        places = f"unnest([{listed(arrivals)}]::BIGINT[]) WITH ORDINALITY AS hit(arrival, place)"
        few = f"(FROM hashdb_entries WHERE arrival IN ({listed(arrivals)}))"
        return table(
            connection, f"SELECT {columns} FROM {few} e JOIN {places} ON e.arrival = hit.arrival ORDER BY hit.place"
        )
    rows = select(connection, "hashdb_entries e", columns, np.unique(arrivals))
    found = to_numpy(rows[0], np.int64)
    order = np.argsort(found)
    return rows.remove_column(0).take(order[np.searchsorted(found[order], arrivals)])


def by_id(connection: Connection, bits: int, wanted: int | str) -> tuple[int, Codes] | None:
    """An item's arrival and code."""
    found = row(connection, f"SELECT arrival, {code_list(bits)} FROM hashdb_entries WHERE id = ?", wanted)
    return (found[0], np.array(found[1], np.int64).view(np.uint64)) if found else None


def live_between(connection: Connection, start: int, end: int) -> Arrivals:
    query = f"SELECT arrival FROM hashdb_entries WHERE arrival >= {start} AND arrival < {end} ORDER BY arrival"
    return to_numpy(table(connection, query)[0], np.int64)


def repeated(connection: Connection, ids: pa.RecordBatchReader, last_wins: bool) -> Arrivals:
    """`ids` has the columns `row` and `id`. Gives the rows that lose to another with the same id, sorted."""
    query = f"""SELECT row FROM hashdb_incoming
        QUALIFY row <> {"max" if last_wins else "min"}(row) OVER (PARTITION BY id) ORDER BY row"""
    with incoming(connection, ids):
        return to_numpy(table(connection, query)[0], np.int64)


def matching(connection: Connection, ids: pa.Table | pa.RecordBatchReader) -> tuple[Arrivals, Arrivals]:
    """`ids` has the columns `row` and `id`. Gives the rows whose id is stored, sorted, and those items' arrivals."""
    with incoming(connection, ids):
        found = table(
            connection, "SELECT n.row, e.arrival FROM hashdb_entries e JOIN hashdb_incoming n USING (id) ORDER BY n.row"
        )
    return to_numpy(found[0], np.int64), to_numpy(found[1], np.int64)


def delete(connection: Connection, bits: int, arrivals: Arrivals, change: int) -> None:
    if not len(arrivals):
        return
    with incoming(connection, pa.table({"arrival": arrivals})):
        chosen = "arrival IN (FROM hashdb_incoming)"
        connection.execute(
            f"INSERT INTO hashdb_deleted SELECT arrival, round, {code_list(bits)}, "
            f"{change} FROM hashdb_entries WHERE {chosen}"
        )
        for name in ("hashdb_entries", "hashdb_vectors", "hashdb_thumbnails"):
            connection.execute(f"DELETE FROM {name} WHERE {chosen}")
