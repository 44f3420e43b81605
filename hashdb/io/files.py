"""Opens a chunk file by its extension, or a folder by what it holds."""

import csv
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import duckdb
import pyarrow as pa

from hashdb.errors import InputError, summary
from hashdb.io import folders
from hashdb.io.formats import arrow, delimited, excel, hdf5, json_rows, matlab, numpy_files, unpacking, word_vectors
from hashdb.io.hints import Hints
from hashdb.io.source import Batches, Source


class Format(NamedTuple):
    title: str
    read: Callable[[Path, Hints, list[str]], Batches]
    #: Its reader is given UTF-8.
    text: bool = False
    #: Its cells may spell numbers and lists.
    untyped: bool = False


def _text(title: str, read: Callable[[Path, Hints, list[str]], Batches]) -> Format:
    return Format(title, read, text=True, untyped=True)


FORMATS = {
    **dict.fromkeys((".parquet", ".pq"), Format("Parquet", arrow.read)),
    **dict.fromkeys((".arrow", ".arrows", ".ipc"), Format("Arrow", arrow.read)),
    ".feather": Format("Feather", arrow.read),
    ".csv": _text("CSV", delimited.read),
    ".tsv": _text("TSV", delimited.read),
    ".json": _text("JSON", json_rows.read),
    **dict.fromkeys((".jsonl", ".ndjson"), _text("JSON Lines", json_rows.read)),
    **dict.fromkeys((".txt", ".vec"), _text("vectors in text", word_vectors.read)),
    ".xlsx": Format("an Excel workbook", excel.read, untyped=True),
    ".npy": Format("a NumPy array", numpy_files.read_npy),
    ".npz": Format("NumPy arrays", numpy_files.read_npz),
    **dict.fromkeys((".fvecs", ".bvecs"), Format("TEXMEX vectors", numpy_files.read_vecs)),
    **dict.fromkeys((".h5", ".hdf5"), Format("HDF5", hdf5.read)),
    ".mat": Format("MATLAB arrays", matlab.read),
}
_DAMAGE = (OSError, EOFError, ValueError, BadZipFile, csv.Error, lzma.LZMAError, zlib.error)


def format_of(path: Path) -> Format | None:
    return FORMATS.get(unpacking.inner_name(path).suffix.lower())


def open_file(path: Path, hints: Hints) -> Source:
    if path.is_dir():
        return _open_folder(path, hints)
    if not path.exists():
        raise InputError(f"There is no file {path}.")
    if not (form := format_of(path)):
        raise InputError(
            f"{path}: cannot tell its format. A chunk's name must end in one of {', '.join(FORMATS)}, "
            f"and then in one of {', '.join(unpacking.COMPRESSED)} if it is compressed."
        )
    notes: list[str] = []

    def batches() -> Batches:
        with reading(path, form.title), unpacking.unpacked(path, hints.encoding if form.text else None) as plain:
            yield from form.read(plain, hints, notes)

    source = Source(str(path), batches(), untyped=form.untyped, folder=path.parent, notes=notes)
    if path.suffix.lower() in arrow.PARQUET:
        with reading(path, form.title):
            return replace(source, rows=arrow.parquet_rows(path))
    return source


def _open_folder(folder: Path, hints: Hints) -> Source:
    paths = folders.walk(folder)
    tables, notes = arrow.parts_among(folder, paths), list[str]()
    if len(tables) <= sum(map(folders.is_picture, paths)):
        return folders.of_pictures(folder, paths)

    def read(path: Path) -> Batches:
        with reading(path, FORMATS[path.suffix.lower()].title):
            yield from arrow.read_part(path, hints)

    def batches() -> Batches:
        with reading(folder, "one table"):
            yield from arrow.joined(folder, tables, read, hints, notes)

    return Source(str(folder), batches(), folder=folder, notes=notes)


@contextmanager
def reading(path: Path, title: str) -> Iterator[None]:
    try:
        yield
    except unpacking.Unreadable as error:
        raise InputError(f"{path}: ", *error.args) from None
    except (*_DAMAGE, pa.ArrowException, duckdb.Error) as error:
        raise InputError(f"{path}: cannot be read as {title}: {summary(error)}") from error
