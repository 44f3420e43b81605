"""Rows as they come from a file or a frame, before any column has a role."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

#: Read at a time. Few, so that input past a limit is refused before much of it is in memory.
READ_ROWS = 2048
READ_ROWS_OF_PICTURES = 128
#: An export states each column's role, as JSON under this key of its field, so that nothing is guessed again.
ROLE = b"hashdb"
#: In a field's metadata: the column was made from a range that pandas saved in the schema.
SAVED_RANGE = b"hashdb_range"


@dataclass(frozen=True)
class Source:
    name: str
    batches: Iterable[pa.RecordBatch]
    rows: int | None = None
    #: The format has no types of its own, so a cell of text may spell a number or a list.
    untyped: bool = False
    #: Where the relative paths of pictures start.
    folder: Path = Path()
    notes: tuple[str, ...] = ()


class Verbatim(NamedTuple):
    """Columns, normalize_name, whose type must not be guessed from their text."""

    text: set[str]
    id: str  # integers if every one is written as an integer, and else text


def normalize_name(column: str) -> str:
    """Headers match whatever their case and padding."""
    return column.strip().lower()


def read_rows(schema: pa.Schema) -> int:
    return READ_ROWS_OF_PICTURES if any("binary" in str(kind) for kind in schema.types) else READ_ROWS


def rebatched(batches: Iterable[pa.RecordBatch], rows: int | None = None) -> Iterator[pa.RecordBatch]:
    """Batches of one size, so that sums are taken in the same order however the rows were saved."""
    held: list[pa.RecordBatch] = []
    count = 0
    for batch in batches:
        rows = rows or read_rows(batch.schema)
        while len(batch):
            held.append(batch[: rows - count])
            batch, count = batch[len(held[-1]) :], count + len(held[-1])
            if count == rows:
                yield pa.concat_batches(held) if len(held) > 1 else held[0]
                held, count = [], 0
    if held:
        yield pa.concat_batches(held)
