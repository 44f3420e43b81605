"""Items and their codes: finding, reading, adding and deleting rows of `hashdb_entries`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hashdb.arrays import to_numpy
from hashdb.bits import Codes
from hashdb.schema import Catalog, as_stored
from hashdb.storage.transaction import Transaction, code_list, listed, quoted, word_columns

Arrivals = NDArray[np.int64]

ABSENT = -1
LOAD_ROWS = 1 << 17
#: Up to this many arrivals go in an IN list. Past it a join is faster.
LISTED_ARRIVALS = 1000


def codes_of(rows: pa.RecordBatch | pa.Table, bits: int) -> Codes:
    return np.stack([to_numpy(rows[word], np.int64) for word in word_columns(bits)], axis=1).view(np.uint64)


def count(db: Transaction) -> int:
    return int(db.one(f"SELECT count(*) FROM {db}.hashdb_entries"))


def select(db: Transaction, name: str, columns: str, arrivals: Arrivals) -> pa.Table:
    """`arrival` and these columns, for the rows of a table that have one of these arrivals."""
    with _chosen(db, arrivals) as chosen:
        return db.table(f"SELECT arrival, {columns} FROM {name} WHERE {chosen}")


@contextmanager
def _chosen(db: Transaction, arrivals: Arrivals) -> Iterator[str]:
    """The condition that a row has one of these arrivals."""
    if len(arrivals) <= LISTED_ARRIVALS:
        yield f"arrival IN ({listed(arrivals)})"
    else:
        with db.incoming(pa.table({"arrival": arrivals})):
            yield f"arrival IN (FROM hashdb_incoming) AND arrival BETWEEN {arrivals.min()} AND {arrivals.max()}"


def columns_at(db: Transaction, names: Sequence[str], arrivals: Arrivals) -> pa.Table:
    """These columns for each arrival, in the order given."""
    rows = select(db, f"{db}.hashdb_entries", ", ".join(map(quoted, names)), np.unique(arrivals))
    found = to_numpy(rows[0], np.int64)
    order = np.argsort(found)
    return rows.remove_column(0).take(order[np.searchsorted(found[order], arrivals)])


def live_between(db: Transaction, start: int, end: int) -> Arrivals:
    query = f"SELECT arrival FROM {db}.hashdb_entries WHERE arrival >= {start} AND arrival < {end} ORDER BY arrival"
    return to_numpy(db.table(query)[0], np.int64)


def waiting(db: Transaction) -> Arrivals:
    """The live items that were added, and are yet to be trained on."""
    rounds = listed(number for (number,) in db.run(f"SELECT round FROM {db}.hashdb_round_log WHERE waiting"))
    query = f"SELECT arrival FROM {db}.hashdb_entries WHERE round IN ({rounds}) ORDER BY arrival"
    return to_numpy(db.table(query)[0], np.int64)


def stop_waiting(db: Transaction, keep_features: bool) -> None:
    if not keep_features:  # they were kept only to be trained on
        db.run(f"DELETE FROM {db}.hashdb_vectors")
    db.run(f"UPDATE {db}.hashdb_round_log SET waiting = false WHERE waiting")


def labelled(db: Transaction, waiting: bool) -> Arrivals:
    """The live items that have a label, with or without those that wait to be trained on."""
    left_out = f"(SELECT round FROM {db}.hashdb_round_log WHERE waiting AND {not waiting})"
    query = (
        f"SELECT arrival FROM {db}.hashdb_entries WHERE len(labels) > 0 AND round NOT IN {left_out} ORDER BY arrival"
    )
    return to_numpy(db.table(query)[0], np.int64)


def repeated(db: Transaction, ids: pa.RecordBatchReader, last_wins: bool) -> Arrivals:
    """`ids` has the columns `row` and `id`. Gives the rows that lose to another with the same id, sorted."""
    query = f"""SELECT row FROM hashdb_incoming
        QUALIFY row <> {"max" if last_wins else "min"}(row) OVER (PARTITION BY id) ORDER BY row"""
    with db.incoming(ids):
        return to_numpy(db.table(query)[0], np.int64)


def matching(db: Transaction, ids: pa.Table | pa.RecordBatchReader) -> tuple[Arrivals, Arrivals]:
    """`ids` has the columns `row` and `id`. Gives the rows whose id is stored, sorted, and those items' arrivals."""
    with db.incoming(ids):
        found = db.table(
            f"SELECT n.row, e.arrival FROM {db}.hashdb_entries e JOIN hashdb_incoming n USING (id) ORDER BY n.row"
        )
    return to_numpy(found[0], np.int64), to_numpy(found[1], np.int64)


def arrivals_of(db: Transaction, id_type: str, given: Sequence[Any]) -> Arrivals:
    """For each id as a user gave it, its item's arrival or `ABSENT`."""
    ids = [as_stored(value, id_type) for value in given]
    if len(ids) <= LISTED_ARRIVALS:
        wanted = listed(own for own in ids if own is not None)
        stored = dict(db.run(f"SELECT id, arrival FROM {db}.hashdb_entries WHERE id IN ({wanted})"))
        return np.array([stored.get(own, ABSENT) for own in ids], np.int64)
    column = pa.array(ids, pa.string() if id_type == "VARCHAR" else pa.int64())
    rows, found = matching(db, pa.table({"id": column, "row": np.arange(len(ids))}))
    arrivals = np.full(len(ids), ABSENT)
    arrivals[rows] = found
    return arrivals


def keep_history(db: Transaction, arrivals: Arrivals, latest: Arrivals, number: int) -> bool:
    """Before items are deleted, to arrive again in round `number` as `latest`. Says whether any is older than it."""
    with _pairs(db, arrivals, latest) as (moves, bounds):
        db.run(f"UPDATE {db}.hashdb_relabelled r SET latest = n.latest FROM {moves} WHERE r.latest = n.arrival")
        kept = db.one(f"""INSERT INTO {db}.hashdb_relabelled (arrival, labels, until, latest)
            SELECT e.arrival, e.labels, {number}, n.latest
            FROM {db}.hashdb_entries e JOIN {moves} ON e.arrival = n.arrival
            WHERE e.round < {number} AND e.arrival {bounds}""")
    return bool(kept)


@contextmanager
def _pairs(db: Transaction, arrivals: Arrivals, latest: Arrivals) -> Iterator[tuple[str, str]]:
    bounds = f"BETWEEN {arrivals.min()} AND {arrivals.max()}"
    if len(arrivals) == 1:
        yield f"(SELECT {arrivals[0]} AS arrival, {latest[0]} AS latest) n", bounds
    else:
        with db.incoming(pa.table({"arrival": arrivals, "latest": latest})):
            yield "hashdb_incoming n", bounds


def delete(db: Transaction, stored: Catalog, arrivals: Arrivals, change: int) -> int:
    """Gives how many of them had a label."""
    pictures = any(modality.has_pictures for modality in stored.modalities.values())
    with _chosen(db, arrivals) as chosen:
        db.run(
            f"INSERT INTO {db}.hashdb_deleted (arrival, round, code, change) SELECT arrival, round, "
            f"{code_list(stored.settings.bits)}, {change} FROM {db}.hashdb_entries WHERE {chosen}"
        )
        labelled = db.one(f"DELETE FROM {db}.hashdb_entries WHERE {chosen} AND len(labels) > 0")
        for name in (
            ["hashdb_entries"] * (labelled < len(arrivals)) + ["hashdb_vectors"] + ["hashdb_thumbnails"] * pictures
        ):
            db.run(f"DELETE FROM {db}.{name} WHERE {chosen}")
    return int(labelled)
