"""Rows as they come from a file or a frame, before any column has a role, and what is done to any stream of them."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from pathlib import Path

import pyarrow as pa

from hashdb.errors import InputError
from hashdb.schema import ABSENT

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


def is_index(column: str, place: int) -> bool:
    """As pandas and R save one that has no name."""
    return bool(re.fullmatch(r"__index_level_\d+__|unnamed: 0", key := normalize_name(column))) or not (key or place)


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


def with_absent(batch: pa.RecordBatch, names: Sequence[Sequence[str]]) -> pa.RecordBatch:
    """For a batch of changes: the columns that each row says nothing of, which is not to say that they are null."""
    field = pa.field(ABSENT, pa.list_(pa.string()), metadata={ROLE: '{"role": "absent"}'})
    return batch.append_column(field, pa.array(names, field.type))


def first_few(names: Iterable[object], most: int = 12) -> str:
    some = list(map(str, islice(names, most + 1)))
    return ", ".join(some[:most] + ["..."] * (len(some) > most))


def side_by_side(sources: Sequence[Source]) -> Source:
    """Sources whose rows go together by their order, as a matrix and the file of its labels do."""
    main, notes = sources[0], list[str]()

    def batches() -> Batches:
        streams, done = [rebatched(source.batches, READ_ROWS) for source in sources], 0
        for parts in zip_longest(*streams, fillvalue=()):
            if len(set(map(len, parts))) > 1:
                counts = [done + len(part) + sum(map(len, rest)) for part, rest in zip(parts, streams, strict=True)]
                raise _mismatch(sources, counts)
            if not done:
                notes.extend(chain(*(source.notes for source in sources)))
            schema = pa.schema([field for part in parts for field in part.schema])
            yield pa.record_batch([column for part in parts for column in part.columns], schema=schema)
            done += len(parts[0])

    return Source(main.name, batches(), main.rows, any(source.untyped for source in sources), main.folder, notes)


def _mismatch(sources: Sequence[Source], counts: list[int]) -> InputError:
    other = next(place for place, count in enumerate(counts) if count != counts[0])
    cure = " If its first line is a header, call the column id or label." * (counts[other] == counts[0] + 1)
    return InputError(
        f"{sources[0].name} has {counts[0]:,} rows, but {sources[other].name} has {counts[other]:,}. "
        f"They are matched row by row.{cure * sources[other].untyped}"
    )


def progress(batches: Iterable[pa.RecordBatch], doing: str, rows: int | None) -> Iterator[pa.RecordBatch]:
    """A bar on stderr, shown only on a terminal and only once work has lasted a second."""
    from tqdm import tqdm

    with tqdm(desc=doing, total=rows, unit=" rows", unit_scale=True, disable=None, delay=1, leave=False) as bar:
        for batch in batches:
            yield batch
            bar.update(len(batch))
