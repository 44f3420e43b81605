"""`Store.update`: metadata changes in place, and new labels replace the item from its kept features."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from hashdb.errors import InputError
from hashdb.io.batches import BATCH_ROWS, checked, metadata_names
from hashdb.io.column_options import ColumnOptions
from hashdb.io.source import rebatched
from hashdb.io.spool import Spool
from hashdb.report import Report
from hashdb.settings import Train
from hashdb.storage import catalog, entries, metadata
from hashdb.storage.handle import Handle
from hashdb.write import conflicts, items, sources
from hashdb.write.append import log_notes
from hashdb.write.pipeline import Round
from hashdb.write.state import load
from hashdb.write.stats import ChunkStats


def update(handle: Handle, given: Any, choices: ColumnOptions, train: Train) -> Report:
    with handle.write_lock() as folder, handle.limit_blas():
        past = load(handle)
        if (stored := past.stored) is None:
            raise handle.missing()
        with sources.opened(handle, given, past.text_columns(choices)) as source:
            if not (reading := checked(source, choices, past.context, whole_items=False)):
                return log_notes(Report(source.name, notes=[f"{source.name} has no rows, so nothing was changed."]))
            layout, changes = reading[0].layout, Spool(folder / "changes", reading[1])
        names, notes = metadata_names(changes.schema), list(layout.notes)
        if not names and not layout.labels:
            raise InputError(
                f"{source.name} has neither labels nor metadata. To change vectors, ingest with --on-conflict replace."
            )
        if unused := [*layout.vectors, *(name for name in layout.contents if name in stored.modalities)]:
            notes.append(
                f"update leaves the vectors of {', '.join(unused)} as they are. To change them, "
                "ingest with --on-conflict replace."
            )

        clash = conflicts.find(handle, past, changes)
        conflicts.refuse_any(changes, source.name, layout.id, clash.repeats, "is repeated. Give each item one row.")
        unknown = np.setdiff1d(np.arange(changes.rows), clash.stored_rows)
        conflicts.refuse_any(changes, source.name, layout.id, unknown, "is not in the store. Use ingest to add items.")

        stats, replaced = ChunkStats(), [np.empty(0, np.int64)]
        batches = _relabelled(handle, stored, changes, clash.stored_arrivals, replaced) if layout.labels else iter(())
        spool = Spool(
            folder / "relabelled", (stats.count(batch, stored.modalities) for batch in rebatched(batches, BATCH_ROWS))
        )
        this = Round(past, source.name, stats) if spool.rows else None
        coded = this and this.learn_here(spool, train, folder)
        remembered = replace(past.context.remembered, metadata=layout.choices.metadata)
        with handle.database.write() as connection:
            metadata.evolve_schema(connection, stored.settings.bits, changes.reader, names, source.name)
            if this and coded:
                # The rows bring their old metadata, which fits whatever the columns were just widened to.
                this.write(connection, coded, spool, np.concatenate(replaced), remembered, {})
            else:
                catalog.count_change(connection)
            metadata.update(connection, changes.reader, names)
    report = this.report() if this else Report(source.name)
    return log_notes(
        replace(report, updated=changes.rows, replaced=spool.rows, roles=layout.roles(), notes=notes + report.notes)
    )


def _relabelled(
    handle: Handle,
    stored: catalog.Catalog,
    changes: Spool,
    arrivals: entries.Arrivals,
    replaced: list[entries.Arrivals],
) -> Iterator[pa.RecordBatch]:
    """The items whose labels differ from the file's, with the file's labels. Their arrivals are added to `replaced`."""
    with handle.reading() as connection:
        for batch in changes.batches(["labels"]):
            these, arrivals = arrivals[: len(batch)], arrivals[len(batch) :]
            old = entries.columns_at(connection, ["labels"], these)["labels"].to_pylist()
            rows = np.flatnonzero([set(a) != set(b) for a, b in zip(old, batch["labels"].to_pylist(), strict=True)])
            if not len(rows):
                continue
            if not stored.settings.keep_features:
                raise InputError(
                    "New labels need kept features, and this store was made with --no-keep-features. "
                    "Ingest the items again with --on-conflict replace."
                )
            rows = rows[np.argsort(these[rows])]
            replaced.append(these[rows])
            found = items.read(connection, stored, these[rows], [])
            yield found.set_column(1, "labels", batch["labels"].take(rows))
