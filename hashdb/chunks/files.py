"""Opens a chunk file by its extension."""

import glob
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hashdb.chunks import delimited, folders, frames
from hashdb.chunks.source import READ_ROWS, Source, Verbatim, folded, read_rows
from hashdb.errors import InputError, summary

Batches = Iterator[pa.RecordBatch]


def open_file(path: Path, verbatim: Verbatim) -> Source:
    if path.is_dir():
        return folders.open_folder(path)
    if not path.exists():
        raise InputError(f"There is no file {path}.")
    suffix = path.suffix.lower()
    if suffix not in FORMATS:
        raise InputError(f"{path}: cannot tell its format. A chunk's name must end in one of {', '.join(FORMATS)}.")
    kind, read = FORMATS[suffix]

    def batches() -> Batches:
        with _reading(path, kind):
            yield from read(path, verbatim)

    source = Source(str(path), batches(), untyped=read in (delimited.read, _json_lines), folder=path.parent)
    if read is _parquet:
        with _reading(path, kind), path.open("rb") as file:
            return replace(source, rows=pq.read_metadata(file).num_rows)
    return source


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, ValueError, BadZipFile, pa.ArrowException, duckdb.Error) as error:
        raise InputError(f"{path}: cannot be read as {kind}: {summary(error)}") from error


def _parquet(path: Path, verbatim: Verbatim) -> Batches:
    with pa.OSFile(str(path)) as file:
        parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        yield from frames.with_index(parquet.iter_batches(read_rows(parquet.schema_arrow)), parquet.metadata.num_rows)


def _arrow_file(path: Path, verbatim: Verbatim) -> Batches:
    with pa.OSFile(str(path)) as file:
        reader = pa.ipc.open_file(file)
        yield from frames.with_index(map(reader.get_batch, range(reader.num_record_batches)), None)


def _arrow_stream(path: Path, verbatim: Verbatim) -> Batches:
    with pa.OSFile(str(path)) as file:
        yield from frames.with_index(pa.ipc.open_stream(file), None)


def _npz(path: Path, verbatim: Verbatim) -> Batches:
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
        yield from frames.from_columns(str(path), dict(arrays)).to_batches()


def _json_lines(path: Path, verbatim: Verbatim) -> Batches:
    if not path.stat().st_size:
        return
    pattern = glob.escape(str(path.resolve()))
    with duckdb.connect() as connection:
        options: dict[str, Any] = {"format": "newline_delimited", "records": "true", "hive_partitioning": False}
        guess = connection.read_json(
            pattern, sample_size=-1, date_format="iso", timestamp_format="iso", map_inference_threshold=-1, **options
        )
        # A column that mixes types is read as its JSON text, and so is left to the same rules as a CSV cell.
        types = {
            name: "VARCHAR"
            if "JSON" in kind or (folded(name) in {verbatim.id, *verbatim.text} and not _plain_json(kind))
            else kind
            for name, kind in zip(guess.columns, map(str, guess.types), strict=True)
        }
        yield from connection.read_json(pattern, columns=types, **options).arrow(READ_ROWS)


def _plain_json(kind: str) -> bool:
    return kind.rstrip("[]") in ("VARCHAR", "BOOLEAN", "DOUBLE", "BIGINT", "UBIGINT", "HUGEINT")


FORMATS: dict[str, tuple[str, Callable[[Path, Verbatim], Batches]]] = {
    ".parquet": ("Parquet", _parquet),
    ".pq": ("Parquet", _parquet),
    ".arrow": ("an Arrow file (an Arrow stream must be named .arrows)", _arrow_file),
    ".feather": ("Feather", _arrow_file),
    ".ipc": ("an Arrow file", _arrow_file),
    ".arrows": ("an Arrow stream", _arrow_stream),
    ".csv": ("UTF-8 CSV", delimited.read),
    ".tsv": ("UTF-8 TSV", delimited.read),
    ".jsonl": ("JSON Lines", _json_lines),
    ".ndjson": ("JSON Lines", _json_lines),
    ".npz": ("NumPy arrays", _npz),
}
