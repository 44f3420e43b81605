"""Ids that are repeated in a chunk, or already stored."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import NamedTuple

import duckdb
import numpy as np
import pyarrow as pa

from hashdb.errors import InputError, Message, Option
from hashdb.io.roles import Schema
from hashdb.io.spool import Spool
from hashdb.settings import OnConflict
from hashdb.storage import entries
from hashdb.storage.entries import Arrivals
from hashdb.storage.transaction import Transaction
from hashdb.write.state import StoreState

NONE = np.empty(0, np.int64)
CURE = Message("Pass ", Option("on_conflict", "skip"), " or ", Option("on_conflict", "replace"), ", or change the ids.")


class Clash(NamedTuple):
    """Rows of a chunk, counted from 0, whose id is already taken."""

    repeats: Arrivals  # by another row of the chunk, which wins
    stored_rows: Arrivals  # by a stored item...
    stored_arrivals: Arrivals  # ...which is this one


class Resolution(NamedTuple):
    dropped_rows: Arrivals  # of the chunk, sorted
    replaced: Arrivals  # stored items to delete
    unchanged: int = 0  # of the dropped rows, those that are just as their items


def find(state: StoreState, spool: Spool, last_wins: bool = False) -> Clash:
    """Only the clashes come back from DuckDB, so the ids need not fit in memory."""

    def numbered() -> Iterator[pa.RecordBatch]:
        done = 0
        for batch in spool.batches(["id"]):
            yield batch.append_column("row", pa.array(np.arange(done, done := done + len(batch))))

    if spool.rows <= entries.LISTED_ARRIVALS:
        return _among_few(state, [own for batch in spool.batches(["id"]) for own in batch[0].to_pylist()], last_wins)
    schema = pa.schema([spool.schema.field("id"), pa.field("row", pa.int64())])
    scratch = nullcontext(Transaction(duckdb.connect(), "memory", "main")) if state.stored is None else None
    with scratch or state.reading() as db:
        repeats = entries.repeated(db, pa.RecordBatchReader.from_batches(schema, numbered()), last_wins)
        if scratch:
            return Clash(repeats, NONE, NONE)
        return Clash(repeats, *entries.matching(db, pa.RecordBatchReader.from_batches(schema, numbered())))


def _among_few(state: StoreState, ids: list[int | str], last_wins: bool) -> Clash:
    winners = {own: row for row, own in sorted(enumerate(ids), reverse=not last_wins)}
    repeats = np.array([row for row, own in enumerate(ids) if winners[own] != row], np.int64)
    # No integer from the next automatic id on has ever been stored.
    if not state.stored or all(isinstance(own, int) and own >= state.stored.counts.next_id for own in ids):
        return Clash(repeats, NONE, NONE)
    with state.reading() as db:
        arrivals = entries.arrivals_of(db, state.stored.id_type, ids)
    rows = np.flatnonzero(arrivals != entries.ABSENT)
    return Clash(repeats, rows, arrivals[rows])


def resolve(state: StoreState, rule: OnConflict, source: str, schema: Schema, spool: Spool) -> Resolution:
    """Of rows that share an id, `skip` keeps the first and `replace` the last."""
    clash = find(state, spool, last_wins=rule == "replace")
    if rule == "error":
        refuse_any(spool, source, schema.id, clash.repeats, "is repeated in the chunk. ", CURE)
        refuse_any(spool, source, schema.id, clash.stored_rows, "is already stored. ", CURE)
    if rule == "skip":
        return Resolution(np.union1d(clash.repeats, clash.stored_rows), NONE)
    return Resolution(clash.repeats, np.unique(clash.stored_arrivals))


def refuse_any(spool: Spool, source: str, column: str | None, rows: Arrivals, *problem: str) -> None:
    if not len(rows):
        return
    place = int(rows[0])
    for batch in spool.batches(["id"]):
        if place < len(batch):
            others = f"; {len(rows) - 1:,} more like it" if len(rows) > 1 else ""
            raise InputError(
                f"{source}, column {column or 'id'!r}, row {rows[0]} (rows count from 0{others}): "
                f"the id {batch['id'][place].as_py()!r} ",
                *problem,
            )
        place -= len(batch)


def without(batches: Iterable[pa.RecordBatch], rows: Arrivals) -> Iterator[pa.RecordBatch]:
    done = 0
    for batch in batches:
        first, last = np.searchsorted(rows, [done, done + len(batch)])
        keep = np.ones(len(batch), np.bool_)
        keep[rows[first:last] - done] = False
        done += len(batch)
        yield batch if first == last else batch.filter(keep)
