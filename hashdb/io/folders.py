"""The files in a folder, and its pictures as a source: sub-folders are labels, and relative paths are ids."""

import os
from itertools import filterfalse
from pathlib import Path

import pyarrow as pa

from hashdb.errors import InputError
from hashdb.io.source import Source
from hashdb.schema import PICTURE_SUFFIXES


def walk(folder: Path) -> list[Path]:
    """Every file outside hidden folders, by its relative path, in order."""
    paths: list[Path] = []
    for parent, inner, names in os.walk(folder, onerror=_refuse, followlinks=True):
        # A link back to a folder above would never end.
        above = {path.resolve() for path in (Path(parent), *Path(parent).parents)}
        inner[:] = [name for name in inner if not _hidden(name) and Path(parent, name).resolve() not in above]
        paths += [Path(parent, name).relative_to(folder) for name in names]
    return sorted(paths)


def is_picture(path: Path) -> bool:
    return path.suffix.lower() in PICTURE_SUFFIXES and not _hidden(path.name)


def of_pictures(folder: Path, paths: list[Path]) -> Source:
    """A picture in `animals/cats` has both labels. One at the top has none."""
    pictures, strays = list(filter(is_picture, paths)), list(filterfalse(is_picture, paths))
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


def _hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _refuse(error: OSError) -> None:
    raise InputError(f"Cannot read the folder {error.filename}: {error.strerror}.")
