"""Queries in any file that `ingest` reads, or typed, or piped in."""

import io
import json
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from hashdb.arrays import to_matrix
from hashdb.errors import InputError
from hashdb.io import files
from hashdb.io.batches import VECTOR, Checker, plain_batch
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
#: How JPEG, PNG, WebP, GIF, BMP, TIFF, PPM, and AVIF or HEIC start.
_PICTURE = re.compile(
    rb"(?s)\xff\xd8|\x89PNG|RIFF....WEBP|GIF8[79]a|BM....\0|II[*+]\0|MM\0[*+]|P[4-6f]\s+[\d#]|\0...ftyp"
)


@contextmanager
def from_argument(value: str, stdin: IO[bytes], encoding: str = DEFAULT_ENCODING) -> Iterator[Any]:
    """What `search` takes for a command's argument: a path to numbers or a picture, a picture's bytes, or words."""
    path = Path(os.path.expanduser(value))  # noqa: PTH111 - words may be no valid path
    if value == "-":
        with _from_stdin(stdin.read(), encoding) as query:
            yield query
    elif not os.path.isfile(path):  # noqa: PTH113
        if " " not in value and files.format_of(path):
            log_notes([f"There is no file {value}, so the name itself is the query."])
        suffix = _suffix_for(value)
        with _saved("query", suffix, os.fsencode(value)) if suffix else nullcontext(value) as query:
            yield query
    elif (may_be_words := path.suffix.lower() in (".txt", ".md")) or ((form := files.format_of(path)) and form.text):
        with files.reading(path, "text"), unpacking.unpacked(path, encoding) as plain:
            text = plain.read_text("utf-8-sig") if may_be_words else None
            yield plain if text is None or _suffix_for(text) else text.strip()
    else:
        yield path if form else value


def _from_stdin(given: bytes, encoding: str) -> AbstractContextManager[Path | str | bytes]:
    if suffix := next((suffix for magic, suffix in _MAGIC.items() if given.startswith(magic)), None):
        return _saved("stdin", suffix, given)
    if _PICTURE.match(given):
        return nullcontext(given)
    with files.reading(Path("stdin"), "text"):
        text = "".join(unpacking.decoded(io.BytesIO(given), encoding))
    return _saved("stdin", suffix, text.encode()) if (suffix := _suffix_for(text)) else nullcontext(text.strip())


@contextmanager
def _saved(name: str, suffix: str, content: bytes) -> Iterator[Path]:
    with unpacking.scratch(name + suffix) as path:
        path.write_bytes(content)
        yield path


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
    checker, found = Checker(source.name, Schema(vectors={modality: choices[0]}), context), list[NDArray[np.float32]]()
    for batch in chain([first], batches):
        found.append(to_matrix(checker(batch, sum(map(len, found)))[VECTOR + modality], width))
    return np.concatenate(found)
