"""`Store.export` and `Store.rebuild`: the live items out, as Parquet files or into a new store."""

import json
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hashdb.arrays import to_arrow
from hashdb.errors import InputError, StoreError
from hashdb.io.batches import BATCH_ROWS, THUMBNAIL, VECTOR, prefixed
from hashdb.io.column_options import ColumnOptions
from hashdb.io.progress import progress
from hashdb.io.roles import ROLE
from hashdb.io.source import Source, normalize_name
from hashdb.report import Report
from hashdb.storage import catalog, entries
from hashdb.storage.handle import Handle
from hashdb.storage.sqltext import Connection, word_columns
from hashdb.write import items
from hashdb.write.append import Options, ingest_after, log, log_notes
from hashdb.write.state import load


def export(handle: Handle, folder: Path) -> list[Path]:
    """A file for each round that still has items. The folder appears whole or not at all."""
    folder, names = folder.expanduser(), []
    with handle.reading() as connection:
        stored = catalog.load(connection)
        try:
            if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
                raise InputError(f"{folder} is already there and is not an empty folder. Export to a new one.")
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as draft:
                for record in catalog.round_records(connection):
                    name = f"round-{record.round:06}.parquet"
                    batches = progress(
                        _batches(connection, stored, record.first_arrival, record.end), name, record.rows
                    )
                    if (first := next(batches, None)) is not None:
                        with (
                            pa.OSFile(str(Path(draft, name)), "w") as file,
                            pq.ParquetWriter(file, first.schema) as writer,
                        ):
                            for batch in chain([first], batches):
                                writer.write_batch(batch)
                        names.append(name)
                for name in names:
                    shutil.move(Path(draft, name), folder)
        except OSError as error:
            raise StoreError(f"Cannot write {folder}: {error.strerror or error}.") from error
    if not stored.settings.keep_features:
        log.warning("This store keeps no features, so the export has codes but cannot be ingested again.")
    return [folder / name for name in names]


def rebuild(handle: Handle, new: Handle) -> Report:
    """All the live items make one round, so that nothing is frozen on a poor first chunk again."""
    with handle.reading() as connection:
        stored = catalog.load(connection)
        live = entries.count(connection)
    if not stored.settings.keep_features:
        raise InputError("rebuild needs kept features, and this store was made with --no-keep-features.")
    if not live:
        raise InputError(f"{handle.database.name} has no items to rebuild from.")
    new.asked = _inherited(stored.settings.flat(), set(stored.settings.own), new.asked)

    def batches() -> Iterator[pa.RecordBatch]:
        with handle.reading() as connection:
            now = catalog.load(connection)
            yield from _batches(connection, now, 0, now.last.end)

    with new.write_lock() as folder, new.limit_blas():
        if new.database.exists():
            raise InputError(f"{new.database.name} is already there. Rebuild into a new file.")
        past = load(new)
        past = replace(
            past, context=replace(past.context, remembered=ColumnOptions(**stored.layout), next_id=stored.next_id)
        )
        return log_notes(ingest_after(new, past, Source(handle.database.name, batches(), live), Options(), folder))


def _inherited(old: Mapping[str, Any], own: set[str], asked: Mapping[str, object]) -> dict[str, object]:
    """The old settings, less those whose default follows from one that the user changed."""
    dropped: set[str] = set()
    if asked.get("method", old["method"]) != old["method"]:
        dropped = own | {"bits", "detail_bits"}
    elif str(asked.get("bits", old["bits"])) != str(old["bits"]) and old["detail_bits"]:
        dropped = {"detail_bits"}
    return {name: value for name, value in old.items() if name not in dropped} | dict(asked)


def _batches(connection: Connection, stored: catalog.Catalog, start: int, end: int) -> Iterator[pa.RecordBatch]:
    words = word_columns(stored.settings.bits)
    for first in range(start, end, BATCH_ROWS):
        arrivals = entries.live_between(connection, first, min(first + BATCH_ROWS, end))
        if len(arrivals):
            yield _exported(items.read(connection, stored, arrivals, words), stored)


def _exported(batch: pa.RecordBatch, stored: catalog.Catalog) -> pa.RecordBatch:
    """Each column states its role, so that `ingest` takes it back as it was."""
    fields, columns = [], []

    def add(name: str, column: pa.Array, **role: object) -> None:
        fields.append(pa.field(name, column.type, metadata={ROLE: json.dumps(role)}))
        columns.append(column)

    add("id", batch["id"], role="id")
    add("labels", batch["labels"], role="labels")
    taken = {"id", "labels", *map(normalize_name, stored.metadata)}
    for name, column in prefixed(batch.schema, VECTOR).items():
        title = f"hashdb_vector_{name}" if normalize_name(name) in taken else name
        add(title, batch[column], role="modality", modality=name, encoder=stored.modalities[name].encoder)
    for name in stored.metadata:
        add(name, batch[name], role="metadata")
    for name, column in prefixed(batch.schema, THUMBNAIL).items():
        add(f"hashdb_thumbnail_{name}", batch[column], role="thumbnail", modality=name)
    size = -(-stored.settings.bits // 8)
    as_bytes = entries.codes_of(batch, stored.settings.bits).view(np.uint8)[:, :size]
    add("hashdb_code", pa.FixedSizeListArray.from_arrays(to_arrow(as_bytes), size), role="code")
    return pa.record_batch(columns, schema=pa.schema(fields))
