"""Preparing an update: metadata changes in place, and new labels replace the item from its kept features."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from hashdb.errors import InputError, Message, Option
from hashdb.io import frames
from hashdb.io.batches import BATCH_ROWS, checked, metadata_names
from hashdb.io.hints import ColumnOptions, Hints, TextFormat
from hashdb.io.source import rebatched
from hashdb.io.spool import Spool
from hashdb.report import Report
from hashdb.schema import ABSENT
from hashdb.settings import Missing
from hashdb.storage import entries
from hashdb.storage.entries import Arrivals
from hashdb.write import column_types, conflicts, items, sources
from hashdb.write.append import no_rows
from hashdb.write.assignments import Assignments
from hashdb.write.change import Change, LocalExecutor
from hashdb.write.state import StoreState
from hashdb.write.stats import ChunkStats

_TO_CHANGE_VECTORS = Message("To change vectors, ingest with ", Option("on_conflict", "replace"), ".")
_TO_SKIP = Message("Use ingest to add items, or pass over it with ", Option("missing", "skip"), ".")


def prepare(
    given: Any, columns: ColumnOptions, text: TextFormat, missing: Missing, state: StoreState, folder: Path
) -> Change:
    stored = state.require_store()
    assigns, hints = isinstance(given, Assignments), Hints(columns, state.context, text, changes=True)
    with given.opened(state) if assigns else sources.opened(frames.from_records(given, changes=True), hints) as source:
        if not (reading := checked(source, columns, state.context, whole_items=False)):
            return Change(Report(source.name)) if assigns else no_rows(source.name)
        schema, updates = reading[0], Spool(folder / "updates", reading[1])
    notes = [*source.notes, *schema.notes]
    if not metadata_names(updates.schema) and not schema.labels:
        raise InputError(f"{source.name} has neither labels nor metadata. ", _TO_CHANGE_VECTORS)
    if unused := [*schema.vectors, *(name for name in schema.contents if name in stored.modalities)]:
        notes.append(Message(f"update leaves the vectors of {', '.join(unused)} as they are. ", _TO_CHANGE_VECTORS))
    notes += column_types.check(state, given, source.name, updates)

    clash = conflicts.find(state, updates)
    conflicts.refuse_any(updates, source.name, schema.id, clash.repeats, "is repeated. Give each item one row.")
    unknown = np.setdiff1d(np.arange(updates.rows), clash.stored_rows)
    if missing == "error":
        conflicts.refuse_any(updates, source.name, schema.id, unknown, "is not in the store. ", _TO_SKIP)
    if len(unknown):
        updates = Spool(folder / "known", conflicts.without(updates.batches(), unknown))
        if not updates.rows:
            return Change(Report(source.name, skipped=len(unknown), roles=schema.roles(), notes=notes))

    stats, replaced = ChunkStats(), [conflicts.NONE]
    batches = rebatched(
        _relabelled(state, updates, clash.stored_arrivals, replaced) if schema.labels else (), BATCH_ROWS
    )
    spool = Spool(folder / "relabelled", (stats.count(batch, stored.modalities) for batch in batches))
    report = Report(source.name, skipped=len(unknown), updated=updates.rows, roles=schema.roles(), notes=notes)
    remembered = replace(state.context.remembered, metadata=schema.remembered.metadata)
    executor = LocalExecutor(spool, folder) if spool.rows else None
    return Change(
        report, remembered, executor, stats, spool, replaced=np.concatenate(replaced), relabelled=True, updates=updates
    )


def _relabelled(
    state: StoreState, updates: Spool, arrivals: Arrivals, replaced: list[Arrivals]
) -> Iterator[pa.RecordBatch]:
    """The items whose labels differ from the file's, with the file's labels. Their arrivals are added to `replaced`."""
    stored = state.require_store()
    with state.reading() as db:
        for batch in updates.batches([name for name in ("labels", ABSENT) if name in updates.schema.names]):
            these, arrivals = arrivals[: len(batch)], arrivals[len(batch) :]
            old = entries.columns_at(db, ["labels"], these)["labels"].to_pylist()
            rows = np.flatnonzero([set(a) != set(b) for a, b in zip(old, batch["labels"].to_pylist(), strict=True)])
            if ABSENT in batch.schema.names:
                rows = rows[["labels" not in keys for keys in batch[ABSENT].take(rows).to_pylist()]]
            if len(rows):
                stored.require_features("Changing labels", " ", _TO_CHANGE_VECTORS)
                rows = rows[np.argsort(these[rows])]
                replaced.append(these[rows])
                yield items.read(db, stored, these[rows], []).set_column(1, "labels", batch["labels"].take(rows))
