"""A dry run: a change is prepared with no model run, and then checked in place of being learned and written."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from hashdb.arrays import to_python
from hashdb.io.batches import CONTENT, VECTOR, metadata_names, prefixed
from hashdb.io.roles import Schema
from hashdb.report import Report
from hashdb.storage import metadata
from hashdb.write.change import Change
from hashdb.write.fit import check_vectors, doubts_about_labels, next_round
from hashdb.write.state import StoreState


def foreseen(change: Change, state: StoreState) -> Report:
    """Refuses what the fit and the commit would."""
    report, stats, held = change.report, change.stats, state.context.metadata
    for rows in filter(None, (change.updates, change.features)) if held else ():
        with state.reading() as db:
            metadata.wider_types(db, held, rows.reader, metadata_names(rows.schema), report.source)
    if not change.executor:
        return report
    next_round(state, report.source, stats)
    before = state.all_learned
    new = (classes := stats.classes_after(before.classes))[len(before.classes) :]
    given = {name for name, own in state.context.modalities.items() if not own.encoder} & stats.scales.keys()
    stats = replace(stats, scales={name: stats.scales[name] for name in given})
    notes = [
        *doubts_about_labels(classes, new),
        *check_vectors(state, report.source, stats, before.newest, change.lesson),
    ]
    count = report.rows if report.examples else stats.rows
    return replace(report, rows=count, new_classes=new, notes=[*report.notes, *notes])


def lightened(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Only the first keeps its vectors, so that a dry run needs no room for a copy of its chunk."""
    for number, batch in enumerate(batches):
        for column in prefixed(batch.schema, VECTOR).values() if number else ():
            nulls = pa.nulls(len(batch), batch[column].type)
            batch = batch.set_column(batch.schema.get_field_index(column), column, nulls)
        yield batch


def columns(schema: Schema, batch: pa.RecordBatch, widths: dict[str, int]) -> dict[str, tuple[str, Any]]:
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
