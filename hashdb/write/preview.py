"""A dry run of `ingest`: the chunk is read and checked to its end, and nothing is embedded, learned or written."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from hashdb.arrays import to_python
from hashdb.io.batches import CONTENT, VECTOR, checked, metadata_names
from hashdb.io.hints import Hints
from hashdb.io.roles import Schema
from hashdb.io.source import progress
from hashdb.io.spool import Spool
from hashdb.report import Report
from hashdb.storage import catalog, metadata
from hashdb.write import conflicts, sources
from hashdb.write.append import IngestOptions, no_rows, review
from hashdb.write.embed import Embedder
from hashdb.write.fit import doubts_about_labels, next_round
from hashdb.write.state import StoreState
from hashdb.write.stats import ChunkStats


def read(given: Any, options: IngestOptions, state: StoreState, folder: Path) -> Report:
    context, stats, first = state.context, ChunkStats(), list[pa.RecordBatch]()

    def counted(batch: pa.RecordBatch) -> pa.RecordBatch:
        first[:] = first or [batch]
        return stats.count(batch, context.modalities).select(["id", "labels", *metadata_names(batch.schema)])

    with sources.opened(given, Hints(options.columns, context, options.format), state.database) as source:
        if not (reading := checked(source, options.columns, context)):
            return no_rows(source.name).report
        schema, batches = reading
        report = review(source, schema, context, options.on_conflict)
        embedder = Embedder(source, schema, context.modalities, options.encoders, options.skip_unreadable)
        spool = Spool(folder / "checked", map(counted, progress(batches, "Reading", source.rows)))

    embedder.attach(stats.widths)
    next_round(state, source.name, stats)
    notes = report.notes + conflicts.check_types(state, given, source.name, spool, thorough=True)
    dropped, replaced, _ = conflicts.resolve(state, options.on_conflict, source.name, schema, spool)
    kept, known = ChunkStats(), []
    for batch in conflicts.without(spool.batches(["id", "labels"]), dropped):
        kept.count(batch, {})
    if state.stored:
        with state.reading() as db:
            known = catalog.classes(db)
    classes = kept.classes_after(known)
    return replace(
        report,
        rows=kept.rows,
        new_classes=classes[len(known) :],
        skipped=len(dropped),
        replaced=len(replaced),
        notes=[*notes, *doubts_about_labels(classes, classes[len(known) :])],
        preview=_columns(schema, first[0], stats.widths),
    )


def _columns(schema: Schema, batch: pa.RecordBatch, widths: dict[str, int]) -> dict[str, tuple[str, Any]]:
    """Each column's type in the store, and its first value that is not null."""
    stored_as = {"id": "id", "labels": "labels"}
    stored_as |= {f"modality {name}": VECTOR + name for name in schema.vectors}
    stored_as |= {f"modality {name}, encoded": CONTENT + name for name in schema.contents}
    titles, found = {column: title for title, column in schema.metadata.items()}, {}
    for column, role in schema.roles().items():
        name = stored_as.get(role) or titles[column]
        width = widths.get(name.removeprefix(VECTOR)) if name.startswith(VECTOR) else None
        values = to_python(pa.chunked_array([batch[name].drop_null()[:1]]))
        value = next(iter(values), None)
        if width and value:  # with the fewest digits that tell each float32 from the next
            value = [float(str(number)) for number in np.array(value, np.float32)]
        found[column] = (f"FLOAT[{width}]" if width else metadata.sql_type(batch[name].type), value)
    return found
