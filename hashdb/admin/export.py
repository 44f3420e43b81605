"""The live items as Parquet files that `ingest` takes back."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hashdb.arrays import to_arrow
from hashdb.errors import InputError, StoreError, summary
from hashdb.io import relations
from hashdb.io.batches import BATCH_ROWS, ORIGINAL, THUMBNAIL, VECTOR, prefixed
from hashdb.io.source import ROLE, normalize_name, progress
from hashdb.report import log_notes
from hashdb.schema import Catalog
from hashdb.storage import catalog, entries
from hashdb.storage.copies import move_into_place, sync_folder
from hashdb.storage.database import Database
from hashdb.storage.transaction import Transaction, quoted, word_columns
from hashdb.write import items


class Recast(NamedTuple):
    sql_type: str
    as_text: bool


def export(database: Database, folder: Path) -> list[Path]:
    """A file for each round that still has items. The folder appears whole or not at all."""
    folder, names = folder.expanduser(), []
    with database.reading() as (db, stored):
        recast = _for_spark(db, stored)
        try:
            if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
                raise InputError(f"{folder} is already there and is not an empty folder. Export to a new one.")
            new = [path for path in (folder, *folder.parents) if not path.exists()]
            folder.mkdir(parents=True, exist_ok=True)
            for path in new:
                sync_folder(path.parent)
            with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as draft:
                for record in catalog.round_records(db):
                    name = f"round-{record.round:06}.parquet"
                    rows = exported(db, stored, record.first_arrival, record.end, recast)
                    batches = progress(rows, name, record.rows)
                    if (first := next(batches, None)) is not None:
                        with (
                            pa.OSFile(str(Path(draft, name)), "w") as file,
                            pq.ParquetWriter(file, first.schema) as writer,
                        ):
                            for batch in chain([first], batches):
                                writer.write_batch(batch)
                        names.append(name)
                for name in names:
                    move_into_place(Path(draft, name), folder / name)
        except OSError as error:
            raise StoreError(f"Cannot write {folder}: {error.strerror or error}.") from error
        except pa.ArrowNotImplementedError as error:
            raise StoreError(f"Parquet cannot hold one of this store's columns: {summary(error)}") from error
    if text := ", ".join(name for name, kind in recast.items() if kind.as_text):
        log_notes([f"The times in {text} are exported as text, since Spark cannot read them as they are."])
    if not stored.settings.keep_features:
        log_notes(["This store keeps no features, so the export has codes but cannot be ingested again."])
    return [folder / name for name in names]


def _for_spark(db: Transaction, stored: Catalog) -> dict[str, Recast]:
    """The metadata columns that need another type. The whole store decides, so that every file has one schema."""
    recast = {}
    for name, held in stored.metadata.items():
        kind, column = db.connection.sqltype(held), quoted(name)
        inside, as_text = relations.leaves(kind), dict.fromkeys(("time", "time_ns", "interval"), "VARCHAR")
        micros = {"timestamp_ns": "TIMESTAMP"}
        if "timestamp_ns" in inside:
            changed = f"TRY_CAST({column}::{relations.replaced(kind, micros)} AS {held}) IS DISTINCT FROM {column}"
            if db.one(f"SELECT bool_or({changed}) FROM {db}.hashdb_entries"):
                as_text["timestamp_ns"] = "VARCHAR"
        if inside & (new := micros | as_text).keys():
            recast[name] = Recast(relations.replaced(kind, new), bool(inside & as_text.keys()))
    return recast


def exported(
    db: Transaction, stored: Catalog, start: int, end: int, recast: Mapping[str, Recast], paths: bool = False
) -> Iterator[pa.RecordBatch]:
    """With `paths`, the rows also say where their pictures' files are on this machine."""
    words = word_columns(stored.settings.bits)
    for first in range(start, end, BATCH_ROWS):
        arrivals = entries.live_between(db, first, min(first + BATCH_ROWS, end))
        if len(arrivals):
            batch = items.read(db, stored, arrivals, words)
            for name, kind in recast.items():
                values = relations.cast(db.connection, batch[name], kind.sql_type)
                batch = batch.set_column(batch.schema.get_field_index(name), name, values)
            yield _with_roles(batch, stored, recast, paths)


def _with_roles(batch: pa.RecordBatch, stored: Catalog, recast: Mapping[str, Recast], paths: bool) -> pa.RecordBatch:
    """Each column states its role, so that `ingest` takes it back as it was."""
    fields, columns = [], []

    def add(name: str, column: pa.Array, **role: object) -> None:
        fields.append(pa.field(name, column.type, metadata={ROLE: json.dumps(role)}))
        columns.append(column)

    add("id", batch["id"], role="id", settings=asdict(stored.settings), columns=stored.column_options)
    add("labels", batch["labels"], role="labels")
    taken = {"id", "labels", *map(normalize_name, stored.metadata)}
    for name, column in prefixed(batch.schema, VECTOR).items():
        title = f"hashdb_vector_{name}" if normalize_name(name) in taken else name
        add(title, batch[column], role="modality", modality=name, encoder=stored.modalities[name].encoder)
    for name in stored.metadata:
        add(name, batch[name], role="metadata", **({"type": stored.metadata[name]} if name in recast else {}))
    for name, column in prefixed(batch.schema, THUMBNAIL).items():
        add(f"hashdb_thumbnail_{name}", batch[column], role="thumbnail", modality=name)
        if paths:
            add(f"hashdb_original_{name}", batch[ORIGINAL + name], role="original", modality=name)
    size = -(-stored.settings.bits // 8)
    as_bytes = entries.codes_of(batch, stored.settings.bits).view(np.uint8)[:, :size]
    add("hashdb_code", pa.FixedSizeListArray.from_arrays(to_arrow(as_bytes), size), role="code")
    return pa.record_batch(columns, schema=pa.schema(fields))
