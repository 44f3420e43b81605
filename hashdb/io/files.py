"""Opens a chunk file by its extension."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from zipfile import BadZipFile

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hashdb.errors import InputError, summary
from hashdb.io import delimited, folders, frames, json_lines
from hashdb.io.source import Source, Verbatim, read_rows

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

    source = Source(str(path), batches(), untyped=read in (delimited.read, json_lines.read), folder=path.parent)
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


FORMATS: dict[str, tuple[str, Callable[[Path, Verbatim], Batches]]] = {
    ".parquet": ("Parquet", _parquet),
    ".pq": ("Parquet", _parquet),
    ".arrow": ("an Arrow file (an Arrow stream must be named .arrows)", _arrow_file),
    ".feather": ("Feather", _arrow_file),
    ".ipc": ("an Arrow file", _arrow_file),
    ".arrows": ("an Arrow stream", _arrow_stream),
    ".csv": ("UTF-8 CSV", delimited.read),
    ".tsv": ("UTF-8 TSV", delimited.read),
    ".jsonl": ("JSON Lines", json_lines.read),
    ".ndjson": ("JSON Lines", json_lines.read),
    ".npz": ("NumPy arrays", _npz),
}
