"""Queries in any file that `ingest` reads, or typed, or piped in."""

import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from hashdb.arrays import to_matrix
from hashdb.errors import InputError
from hashdb.io import column_values, files
from hashdb.io.batches import Checker, plain_batch
from hashdb.io.formats import unpacking
from hashdb.io.hints import Context, Hints
from hashdb.io.roles import Columns, Schema
from hashdb.io.source import first_few, rebatched
from hashdb.io.types import is_number
from hashdb.io.vector_text import NUMBER, holds_vector, prints_numbers
from hashdb.report import log_notes
from hashdb.schema import Modality
from hashdb.settings import DEFAULT_ENCODING

_MAGIC = {b"\x93NUMPY": ".npy", b"PAR1": ".parquet", b"PK\x03\x04": ".npz", b"ARROW1": ".arrow"}


@contextmanager
def from_argument(value: str, stdin: IO[bytes], encoding: str = DEFAULT_ENCODING) -> Iterator[Any]:
    """What `search` takes for a command's argument: a path to numbers or a picture, a picture's bytes, or words."""
    if value == "-":
        with _from_bytes(stdin.read(), "stdin", encoding) as query:
            yield query
    elif not os.path.isfile(file := os.path.expanduser(value)):  # noqa: PTH111, PTH113 - words may be no valid path
        with _from_bytes(os.fsencode(value), "query", DEFAULT_ENCODING) as query:
            if " " not in value and files.format_of(Path(value)):
                log_notes([f"There is no file {value}, so the name itself is the query."])
            yield query if isinstance(query, Path) else value
    else:
        path = Path(file)
        form, may_be_words = files.format_of(path), path.suffix.lower() in (".txt", ".md")
        if not (may_be_words or (form and form.text)):
            yield path if form else value
            return
        with files.reading(path, "text"), unpacking.unpacked(path, encoding) as plain:
            text = plain.read_text("utf-8-sig") if may_be_words else None
            yield plain if text is None or _suffix_for(text) else text.strip()


@contextmanager
def _from_bytes(given: bytes, name: str, encoding: str) -> Iterator[Path | str | bytes]:
    suffix = next((suffix for magic, suffix in _MAGIC.items() if given.startswith(magic)), None)
    try:
        text = None if suffix else "".join(unpacking.decoded(io.BytesIO(given), encoding))
    except unpacking.Unreadable:
        text = None
    if suffix := suffix or (text and _suffix_for(text)):
        with TemporaryDirectory(prefix="hashdb-") as folder:
            (path := Path(folder, name + suffix)).write_bytes(given if text is None else text.encode())
            yield path
    else:
        yield given if text is None else text.strip()


def _suffix_for(text: str) -> str | None:
    """The format of text that holds numbers. None for words."""
    lines = text.strip().splitlines()
    if text.lstrip().startswith(("[", "{")) and any(map(str.isdigit, text)):
        for candidate in (text, lines[0]):
            try:
                json.loads(candidate)
            except ValueError:
                continue
            return ".json"
    has_vector = prints_numbers(text) or (len(lines) > 1 and holds_vector(lines[-1]))
    return ".txt" if has_vector or (len(lines) > 2 and all(map(NUMBER.fullmatch, lines))) else None


def read(path: Path, modality: str, width: int) -> NDArray[np.float32]:
    """A query for each row, from the column named after the modality, or else from the only one that is a vector."""
    context = Context(modalities={modality: Modality(width)})
    source = files.open_file(path, Hints(context=context, queries=True))
    batches = (plain_batch(source.name, batch) for batch in rebatched(source.batches, max(width, 1024)))
    if (first := next(batches, None)) is None:
        raise InputError(f"{path} holds no query.")
    log_notes(source.notes)
    if first.num_columns == 1 and is_number(first[0].type):  # one vector, written downwards
        return np.concatenate([batch[0].to_numpy(zero_copy_only=False) for batch in chain([first], batches)])

    free = Columns(source.name, first, [])
    choices = [named] if (named := free.find(modality)) else [columns for columns, _ in free.vectors(source.untyped)]
    if len(choices) != 1:
        problem = f"{len(choices)} columns could be the query" if choices else "no column holds a vector"
        raise InputError(f"{path}: {problem}. Call one {modality!r}. The columns are {first_few(first.schema.names)}.")
    checker, found = Checker(source.name, Schema(), context), [np.empty((0, width), np.float32)]
    for batch in chain([first], batches):
        with checker.locating(choices[0], sum(map(len, found))):
            lists = column_values.read_vectors(column_values.as_lists([batch[column] for column in choices[0]]), width)
            column_values.require_all(lists)
        found.append(to_matrix(lists, width))
    return np.concatenate(found)
