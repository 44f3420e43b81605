"""A new store from the live items of another."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from hashdb.admin.export import exported
from hashdb.errors import InputError
from hashdb.io.column_options import ColumnOptions
from hashdb.io.source import Source
from hashdb.report import Report
from hashdb.settings import Settings
from hashdb.storage import entries
from hashdb.storage.handle import Handle
from hashdb.write import append, pipeline
from hashdb.write.change import Change
from hashdb.write.state import StoreState


def rebuild(handle: Handle, new: Handle) -> Report:
    """All the live items make one round, so that nothing is frozen on a poor first chunk again."""
    with handle.reading() as (db, stored):
        live = entries.count(db)
    stored.require_features("rebuild")
    if not live:
        raise InputError(f"{handle.database.name} has no items to rebuild from.")

    def batches() -> Iterator[pa.RecordBatch]:
        with handle.reading() as (db, now):
            yield from exported(db, now, 0, now.last.end, {})

    def refuse_if_taken() -> None:
        if new.database.exists():
            raise InputError(f"{new.database.name} is already there. Rebuild into a new file.")

    def prepare(state: StoreState, folder: Path) -> Change:
        refuse_if_taken()  # by a writer that this one waited for
        context = replace(state.context, remembered=ColumnOptions(**stored.column_options), next_id=stored.next_id)
        source = Source(handle.database.name, batches(), live)
        change = append.prepare(source, append.IngestOptions(), replace(state, context=context), folder)
        # The ids of deleted items are not given out again.
        change.stats.largest_id = max(change.stats.largest_id, stored.next_id - 1)
        return change

    refuse_if_taken()
    new.asked = _inherited(stored.settings, dict(new.asked))
    return pipeline.write(new, prepare, "always")


def _inherited(old: Settings, asked: dict[str, Any]) -> dict[str, Any]:
    """The old settings, less those whose default follows from one that the user changed."""
    dropped: set[str] = set()
    if asked.get("method", old.method) != old.method:
        dropped = {*old.own, "bits", "detail_bits"}
    elif str(asked.get("bits", old.bits)) != str(old.bits) and old.detail_bits:
        dropped = {"detail_bits"}
    return {name: value for name, value in old.flat().items() if name not in dropped} | asked
