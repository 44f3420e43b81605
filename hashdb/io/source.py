"""Rows as they come from a file or a frame, before any column has a role."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import pyarrow as pa

#: Read at a time. Few, so that input past a limit is refused before much of it is in memory.
READ_ROWS = 2048
READ_ROWS_OF_PICTURES = 128
#: An export states each column's role, as JSON under this key of its field, so that nothing is guessed again.
ROLE = b"hashdb"
#: In a field's metadata: the column was made from a range that pandas saved in the schema.
SAVED_RANGE = b"hashdb_range"
#: The modality of vectors that have no name.
UNNAMED = "vector"

Batches = Iterator[pa.RecordBatch]


@dataclass(frozen=True)
class Source:
    name: str
    batches: Iterable[pa.RecordBatch]
    rows: int | None = None
    #: The format has no types of its own, so a cell of text may spell a number or a list.
    untyped: bool = False
    #: Where the relative paths of pictures start.
    folder: Path = Path()
    #: Whole once the first batch has been read.
    notes: Sequence[str] = ()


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


def first_few(names: Iterable[object], most: int = 12) -> str:
    some = list(map(str, islice(names, most + 1)))
    return ", ".join(some[:most] + ["..."] * (len(some) > most))
