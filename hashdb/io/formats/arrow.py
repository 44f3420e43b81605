"""Parquet and Arrow files, alone or as the parts of one table in a folder."""

import json
from collections.abc import Callable
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from hashdb.errors import InputError
from hashdb.io import frames
from hashdb.io.formats import cells
from hashdb.io.hints import Hints
from hashdb.io.source import Batches, first_few, normalize_name, read_rows

PARQUET = (".parquet", ".pq")
_PARTS = (*PARQUET, ".arrow", ".arrows", ".feather", ".ipc")
#: What marks a table whose files are not all current.
_LOGS = {"_delta_log": "a Delta", "metadata/*.metadata.json": "an Iceberg", ".hoodie*": "a Hudi"}


def read(path: Path, hints: Hints, notes: list[str]) -> Batches:
    partition = _partitions([path], hints)
    for number, batch in enumerate(read_part(path, hints)):
        own, batch = batch.num_columns, _with_partition(batch, partition, 0)
        if not number and (added := batch.schema.names[own:]):
            notes.append(f"{path} has no {first_few(map(repr, added))}, so the name of its folder gave the value.")
        yield batch


def read_part(path: Path, hints: Hints) -> Batches:
    with pa.OSFile(str(path)) as file:
        rows = None
        if path.suffix.lower() in PARQUET:
            parquet = pq.ParquetFile(
                file, buffer_size=1 << 20, pre_buffer=False, coerce_int96_timestamp_unit=_unit(file)
            )
            batches, rows = parquet.iter_batches(read_rows(parquet.schema_arrow)), parquet.metadata.num_rows
        elif file.read_at(6, 0) == b"ARROW1":
            reader = pa.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            file.seek(0)
            batches = pa.ipc.open_stream(file)
        for batch in frames.with_index(batches, rows):
            yield frames.with_class_names(str(path), batch, lambda: hints.stored_integers)


def _unit(file: pa.NativeFile) -> str:
    """For INT96 timestamps. Nanoseconds wrap around past 2262, so they are taken only where they add digits."""
    fine, coarse = (pq.ParquetFile(file, coerce_int96_timestamp_unit=unit) for unit in ("ns", "us"))
    columns = [column.path for column in fine.schema if column.physical_type == "INT96"]
    nanoseconds, microseconds = fine.read(columns), coarse.read(columns)
    in_range = nanoseconds.cast(microseconds.schema, safe=False) == microseconds
    return "ns" if in_range and microseconds.cast(nanoseconds.schema) != nanoseconds else "us"


def parts_among(folder: Path, paths: list[Path]) -> list[Path]:
    """Without what writers leave beside their data: logs, and the caches of a saved Hugging Face dataset."""
    parts = [path for path in paths if path.suffix.lower() in _PARTS]
    # The folder may be the table's own, hold it, or be one of its partitions.
    inner = (here := folder.resolve(), *here.parents)
    above = [place.parent for place in takewhile(lambda place: "=" in place.name or place.name == "data", inner)]
    for place in {*above, *(folder / parent for part in parts for parent in part.parents)} if parts else ():
        for log, kind in _LOGS.items():
            if any(place.glob(log)):
                raise InputError(f"{folder} has the files of {kind} table, deleted rows and all. Export it as Parquet.")
    saved = {path.parent: _saved_parts(folder / path) for path in paths if path.name == "state.json"}
    return [
        folder / path
        for path in parts
        if not any(name.startswith((".", "_")) and "=" not in name for name in path.parts)
        and path.name in (saved.get(path.parent) or [path.name])
    ]


def _saved_parts(state: Path) -> list[str]:
    try:
        return [part["filename"] for part in json.loads(state.read_bytes())["_data_files"]]
    except (OSError, ValueError, LookupError, TypeError):  # some other program's file of that name
        return []


def joined(folder: Path, paths: list[Path], read: Callable[[Path], Batches], hints: Hints, notes: list[str]) -> Batches:
    """A column that some parts lack is null there."""
    partitions = _partitions(paths, hints)

    def part(number: int) -> Batches:
        return (_with_partition(batch, partitions, number) for batch in read(paths[number]))

    schemas = [first.schema for number in range(len(paths)) if (first := next(part(number), None)) is not None]
    if not schemas:
        return
    schema = pa.unify_schemas([*map(_without_dictionaries, schemas)], promote_options="permissive")
    if len(paths) > 1:
        names = first_few((path.relative_to(folder) for path in paths), 4)
        notes.append(f"{folder} is one round, of {len(paths):,} files: {names}")
    for number in range(len(paths)):
        for batch in part(number):
            held = batch.schema.names
            columns = [batch[f.name].cast(f.type) if f.name in held else pa.nulls(len(batch), f.type) for f in schema]
            yield pa.record_batch(columns, schema=schema)


def _without_dictionaries(schema: pa.Schema) -> pa.Schema:
    """A column may be categorical in only some parts."""
    fields = (own.with_type(own.type.value_type) if pa.types.is_dictionary(own.type) else own for own in schema)
    return pa.schema(fields, schema.metadata)


def _partitions(paths: list[Path], hints: Hints) -> dict[str, pa.Array]:
    """A value for each file, from the `name=value` folders just above it. They are typed as CSV cells are."""
    rows = []
    for path in paths:
        folders = takewhile(lambda name: "=" in name[1:], reversed(path.absolute().parent.parts))
        rows.append({unquote(name): unquote(value) for name, _, value in (part.partition("=") for part in folders)})
    partitions = {}
    for name in dict.fromkeys(name for row in rows for name in reversed(row)):
        texts = pa.array([row.get(name, "").replace("__HIVE_DEFAULT_PARTITION__", "") for row in rows])
        column = cells.Column(name, hints)
        column.see(texts)
        partitions[name] = column.typed(texts, column.kind({"."}))
    return partitions


def _with_partition(batch: pa.RecordBatch, partitions: dict[str, pa.Array], number: int) -> pa.RecordBatch:
    for name, values in partitions.items():
        if normalize_name(name) not in map(normalize_name, batch.schema.names):
            batch = batch.append_column(name, pa.repeat(values[number], len(batch)))
    return batch
