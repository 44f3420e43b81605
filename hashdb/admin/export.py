"""The live items as Parquet files that `ingest` takes back."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hashdb.arrays import to_arrow
from hashdb.errors import InputError, StoreError
from hashdb.io.batches import BATCH_ROWS, THUMBNAIL, VECTOR, prefixed
from hashdb.io.progress import progress
from hashdb.io.source import ROLE, normalize_name
from hashdb.report import log_notes
from hashdb.storage import catalog, entries
from hashdb.storage.handle import Handle
from hashdb.storage.session import Session, word_columns
from hashdb.write import items


def export(handle: Handle, folder: Path) -> list[Path]:
    """A file for each round that still has items. The folder appears whole or not at all."""
    folder, names = folder.expanduser(), []
    with handle.reading() as (db, stored):
        try:
            if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
                raise InputError(f"{folder} is already there and is not an empty folder. Export to a new one.")
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as draft:
                for record in catalog.round_records(db):
                    name = f"round-{record.round:06}.parquet"
                    batches = progress(exported(db, stored, record.first_arrival, record.end), name, record.rows)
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
        log_notes(["This store keeps no features, so the export has codes but cannot be ingested again."])
    return [folder / name for name in names]


def exported(db: Session, stored: catalog.Catalog, start: int, end: int) -> Iterator[pa.RecordBatch]:
    words = word_columns(stored.settings.bits)
    for first in range(start, end, BATCH_ROWS):
        arrivals = entries.live_between(db, first, min(first + BATCH_ROWS, end))
        if len(arrivals):
            yield _with_roles(items.read(db, stored, arrivals, words), stored)


def _with_roles(batch: pa.RecordBatch, stored: catalog.Catalog) -> pa.RecordBatch:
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
