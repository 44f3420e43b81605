"""Opens a chunk file by its extension, or a folder by what it holds."""

import csv
import lzma
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import filterfalse
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from hashdb.errors import InputError, summary
from hashdb.io.formats import array_files, arrow, json_rows, text_tables, unpacking
from hashdb.io.hints import Hints
from hashdb.io.source import Batches, Source
from hashdb.schema import PICTURE_SUFFIXES


class Format(NamedTuple):
    title: str
    read: Callable[[Path, Hints, list[str]], Batches]
    #: Its reader is given UTF-8.
    text: bool = False
    #: Its cells may spell numbers and lists.
    untyped: bool = False


_text = partial(Format, text=True, untyped=True)
FORMATS = {
    **dict.fromkeys((".parquet", ".pq"), Format("Parquet", arrow.read)),
    **dict.fromkeys((".arrow", ".arrows", ".ipc"), Format("Arrow", arrow.read)),
    ".feather": Format("Feather", arrow.read),
    ".csv": _text("CSV", text_tables.read_delimited),
    ".tsv": _text("TSV", text_tables.read_delimited),
    ".json": _text("JSON", json_rows.read),
    **dict.fromkeys((".jsonl", ".ndjson"), _text("JSON Lines", json_rows.read)),
    **dict.fromkeys((".txt", ".vec", ".emb", ".emd"), _text("vectors in text", text_tables.read_spaced)),
    ".xlsx": Format("an Excel workbook", text_tables.read_workbook, untyped=True),
    ".npy": Format("a NumPy array", array_files.read_npy),
    ".npz": Format("NumPy arrays", array_files.read_npz),
    **dict.fromkeys((".fvecs", ".bvecs"), Format("TEXMEX vectors", array_files.read_vecs)),
    **dict.fromkeys((".h5", ".hdf5"), Format("HDF5", array_files.read_hdf5)),
    ".mat": Format("MATLAB arrays", array_files.read_matlab),
}
_DAMAGE = (OSError, EOFError, ValueError, BadZipFile, csv.Error, lzma.LZMAError, zlib.error)


def format_of(path: Path) -> Format | None:
    inner = path.with_suffix("") if path.suffix.lower() in unpacking.COMPRESSED else path
    return FORMATS.get(inner.suffix.lower())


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
        with reading(path, form.title), unpacking.unpacked(path, hints.format.encoding if form.text else None) as plain:
            yield from form.read(plain, hints, notes)

    source = Source(str(path), batches(), untyped=form.untyped, folder=path.parent, notes=notes)
    if path.suffix.lower() in arrow.PARQUET:
        with reading(path, form.title), path.open("rb") as file:
            return replace(source, rows=pq.read_metadata(file).num_rows)
    return source


def _open_folder(folder: Path, hints: Hints) -> Source:
    paths = _walk(folder)
    tables, notes = arrow.parts_among(folder, paths), list[str]()
    if len(tables) <= sum(map(_is_picture, paths)):
        return _of_pictures(folder, paths)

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


def _walk(folder: Path) -> list[Path]:
    """Every file outside hidden folders, by its relative path, in order."""
    paths: list[Path] = []
    for parent, inner, names in os.walk(folder, onerror=_refuse, followlinks=True):
        # A link back to a folder above would never end.
        above = {path.resolve() for path in (Path(parent), *Path(parent).parents)}
        inner[:] = [name for name in inner if not _hidden(name) and Path(parent, name).resolve() not in above]
        paths += [Path(parent, name).relative_to(folder) for name in names]
    return sorted(paths)


def _of_pictures(folder: Path, paths: list[Path]) -> Source:
    """Relative paths are ids, and sub-folders labels: a picture in `animals/cats` has both, one at the top none."""
    pictures, strays = list(filter(_is_picture, paths)), list(filterfalse(_is_picture, paths))
    if not pictures:
        raise InputError(
            f"{folder} holds no pictures, and no Parquet or Arrow files. To ingest others, name them: {folder}/*.csv"
        )
    try:
        ids = pa.array([path.as_posix() for path in pictures])
    except UnicodeEncodeError as error:
        raise InputError(f"{folder}: the name {error.object!r} is not valid UTF-8. Rename the file.") from error
    table = pa.table(
        {
            "id": ids,
            "labels": pa.array([path.parts[:-1] for path in pictures], pa.list_(pa.string())),
            "image": pa.StructArray.from_arrays([ids], ["path"]),
        }
    )
    notes = (f"Files skipped as hidden or not pictures: {len(strays):,}, such as {min(strays)}.",) if strays else ()
    return Source(str(folder), table.to_batches(), len(table), folder=folder, notes=notes)


def _is_picture(path: Path) -> bool:
    return path.suffix.lower() in PICTURE_SUFFIXES and not _hidden(path.name)


def _hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _refuse(error: OSError) -> None:
    raise InputError(f"Cannot read the folder {error.filename}: {error.strerror}.")
