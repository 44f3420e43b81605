"""A chunk against the store, before any time goes into training: ids that are taken, and columns of another type."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import duckdb
import numpy as np
import pyarrow as pa

from hashdb.errors import InputError, Message, Option
from hashdb.io.batches import metadata_names
from hashdb.io.roles import Schema
from hashdb.io.spool import Spool
from hashdb.settings import OnConflict
from hashdb.storage import entries, metadata
from hashdb.storage.entries import Arrivals
from hashdb.storage.transaction import Transaction
from hashdb.write import sources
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

    def numbered() -> pa.RecordBatchReader:
        batches = (batch.append_column("row", pa.array(rows)) for rows, batch in spool.numbered(["id"]))
        return pa.RecordBatchReader.from_batches(pa.schema([spool.schema.field("id"), ("row", pa.int64())]), batches)

    if spool.rows <= entries.LISTED_ARRIVALS:
        return _among_few(state, spool.values("id"), last_wins)
    with state.reading() if state.stored else nullcontext(Transaction(duckdb.connect(), "memory", "main")) as db:
        repeats = entries.repeated(db, numbered(), last_wins)
        return Clash(repeats, *(entries.matching(db, numbered()) if state.stored else (NONE, NONE)))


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
    for numbers, batch in spool.numbered(["id"]) if len(rows) else ():
        if rows[0] in numbers:
            own = batch["id"][int(rows[0] - numbers[0])].as_py()
            others = f"; {len(rows) - 1:,} more like it" if len(rows) > 1 else ""
            place = f"{source}, column {column or 'id'!r}, row {rows[0]} (rows count from 0{others})"
            raise InputError(f"{place}: the id {own!r} ", *problem)


def without(batches: Iterable[pa.RecordBatch], rows: Arrivals) -> Iterator[pa.RecordBatch]:
    done = 0
    for batch in batches:
        first, last = np.searchsorted(rows, [done, done + len(batch)])
        keep = np.ones(len(batch), np.bool_)
        keep[rows[first:last] - done] = False
        done += len(batch)
        yield batch if first == last else batch.filter(keep)


def check_types(state: StoreState, given: Any, source: str, rows: Spool) -> list[str]:
    """Gives notes. It looks only at text that meets another type, and leaves the rest to the commit.

    A file's types may have been guessed, so its text may turn out to be numbers, or stored numbers to be codes. A
    program that passes text for a number has made a mistake.
    """
    held = state.context.metadata
    names = [
        name
        for name in metadata_names(rows.schema)
        if name in held and held[name] != "VARCHAR" and rows.schema.field(name).type == pa.string()
    ]
    if not names:
        return []
    with state.reading() as db:
        wider = metadata.wider_types(db, held, rows.reader, names, source, lenient=sources.is_file(given))
    return [
        f"The column {name!r} held {held[name]}, and is text from now on, since {source} has values that are not."
        for name, kind in wider.items()
        if kind == "VARCHAR"
    ]
