"""A new store from the live items of another."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from hashdb.admin.export import exported
from hashdb.errors import InputError
from hashdb.io.hints import ColumnOptions
from hashdb.io.source import Source
from hashdb.report import Report
from hashdb.storage import catalog, entries
from hashdb.storage.database import Database
from hashdb.write import append, pipeline
from hashdb.write.change import Change
from hashdb.write.indexer import Indexer
from hashdb.write.state import StoreState


def rebuild(database: Database, new: Database, asked: Mapping[str, object]) -> Report:
    """All the live items make one round, so that nothing is frozen on a poor first chunk again."""
    with database.reading() as (db, stored):
        live = entries.count(db)
    stored.require_features("rebuild")
    if not live:
        raise InputError(f"{database.name} has no items to rebuild from.")

    def batches() -> Iterator[pa.RecordBatch]:
        with database.reading() as (db, now):
            yield from exported(db, now, 0, now.last.end, {}, paths=True)

    def refuse_if_taken() -> None:
        if new.exists():
            raise InputError(f"{new.name} is already there. Rebuild into a new file.")

    def prepare(state: StoreState, folder: Path) -> Change:
        refuse_if_taken()  # by a writer that this one waited for
        context = replace(
            state.context, remembered=ColumnOptions(**stored.column_options), next_id=stored.counts.next_id
        )
        source = Source(database.name, batches(), live)
        change = append.prepare(source, append.IngestOptions(), replace(state, context=context), folder)
        # The ids of deleted items are not given out again.
        change.stats.largest_id = max(change.stats.largest_id, stored.counts.next_id - 1)
        kept = {name: own._replace(model_round=0) for name, own in stored.modalities.items()}
        return replace(change, modalities=kept, edit=lambda this: catalog.set_store(this.db, source=stored.source))

    refuse_if_taken()
    return pipeline.Writer(new, Indexer(new), stored.settings.inherited(asked)).write(prepare, "always")
