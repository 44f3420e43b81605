"""CSV and TSV, in two passes: one to find each column's type, and one to give the rows."""

import csv
import re
from collections.abc import Callable, Iterable
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from hashdb.io.formats import header
from hashdb.io.formats.cells import Column
from hashdb.io.formats.header import DELIMITERS, Layout
from hashdb.io.formats.unpacking import BLOCK
from hashdb.io.hints import Hints
from hashdb.io.source import READ_ROWS, Batches
from hashdb.limits import MAX_LINE_BYTES

#: A block has at least this much of each column. Less saves memory, and costs more calls for each cell.
COLUMN_BYTES = 8192
_TOTAL = re.compile(r"(?i)(grand |sub-?)?(totals?|sum|summe|gesamt|totale|totaal|average|mean)\W*")


def read(path: Path, hints: Hints, notes: list[str]) -> Batches:
    if not (layout := header.find(path, hints, notes)):
        return
    columns = [Column(name, hints, layout.delimiter) for name in layout.names]

    def cells() -> Batches:
        return _cells(path, layout, keep_blank=hints.beside and len(columns) == 1)

    def see(batch: pa.RecordBatch) -> None:
        for column, texts in zip(columns, batch.columns, strict=True):
            column.see(texts)

    rows, last = 0, None
    for batch in cells():
        if last is not None:
            see(last)
        rows, last = rows + len(batch), batch
    if last is None:
        return
    if total := _total(last, cells):
        notes.append(f"Left out the last row, {total!r}, which sums up the others.")
        rows, last = rows - 1, last[:-1]
    see(last)

    marks = frozenset(column.decimal_mark() for column in columns)
    kinds = [column.kind(marks) for column in columns]
    notes += islice(filter(None, (column.doubt(marks) for column in columns)), 3)
    for batch in cells():
        batch, rows = batch[:rows], rows - len(batch)
        yield pa.record_batch(list(map(Column.typed, columns, batch.columns, kinds)), layout.names)


def _cells(path: Path, layout: Layout, keep_blank: bool) -> Batches:
    """As text. No batch is empty."""
    places = [str(place) for place in range(len(layout.names))]
    for batch in (_by_python if layout.padded or keep_blank else _by_arrow)(path, layout, places):
        if not keep_blank:
            joined = pc.binary_join_element_wise(*batch.columns, "")
            batch = batch.filter(pc.not_equal(pc.utf8_trim_whitespace(joined), ""))
        if len(batch):
            yield batch


def _by_arrow(path: Path, layout: Layout, places: list[str]) -> Batches:
    """Arrow reads 32 blocks ahead, so they are small unless a row turns out not to fit in one."""
    done = 0
    try:
        for batch in _in_blocks(path, layout, places, min(max(BLOCK, COLUMN_BYTES * len(places)), MAX_LINE_BYTES)):
            done += len(batch)
            yield batch
    except pa.ArrowInvalid:  # any other fault is raised again
        for batch in _in_blocks(path, layout, places, MAX_LINE_BYTES):
            yield batch[done:]
            done = max(done - len(batch), 0)


def _in_blocks(path: Path, layout: Layout, places: list[str], size: int) -> Batches:
    def skip_if_blank(row: pyarrow.csv.InvalidRow) -> str:
        return "skip" if _is_blank(row.text) else "error"

    with pa.OSFile(str(path)) as file:
        yield from pyarrow.csv.open_csv(
            file,
            pyarrow.csv.ReadOptions(column_names=places, skip_rows=layout.skip, block_size=size, use_threads=False),
            pyarrow.csv.ParseOptions(
                delimiter=layout.delimiter, newlines_in_values=True, invalid_row_handler=skip_if_blank
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(places, pa.string())),
        )


def _by_python(path: Path, layout: Layout, places: list[str]) -> Batches:
    """Arrow's reader does not see a quote that follows a space. Nor does it keep a blank line, which in a file of one
    column is a row with no value."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        # One column has no delimiter, and its cells may hold any.
        delimiter = layout.delimiter if len(places) > 1 else "\x1f"
        reader = csv.reader(islice(file, layout.skip, None), delimiter=delimiter, skipinitialspace=True)

        def rows() -> Iterable[list[str]]:
            blanks = 0
            for row in reader:
                if _is_blank("".join(row)):
                    blanks += 1  # held back, since those at the end are no rows
                    continue
                if len(row) != len(places):
                    line = layout.skip + reader.line_num
                    raise ValueError(f"line {line}: expected {len(places)} columns, got {len(row)}")
                yield from chain([[""] * len(places)] * blanks, [row])
                blanks = 0

        stream = iter(rows())
        while some := list(islice(stream, READ_ROWS)):
            yield pa.record_batch([pa.array(column) for column in zip(*some, strict=True)], places)


def _is_blank(text: str) -> bool:
    return text.strip().strip(DELIMITERS) in ("", "```")


def _total(last: pa.RecordBatch, cells: Callable[[], Batches]) -> str | None:
    """The title of the file's last row, if it is a spreadsheet's total and not an item that happens to be called so."""
    row = [column[-1].as_py().strip() for column in last.columns]
    place = next((place for place, text in enumerate(row) if text), 0)
    if not _TOTAL.fullmatch(row[place]):
        return None
    sums, counts, rows = np.zeros(len(row)), np.zeros(len(row)), -1
    for batch in cells():
        numbers = np.array([_numbers(column) for column in batch.columns])
        sums, counts, rows = sums + np.nansum(numbers, 1), counts + np.isfinite(numbers).sum(1), rows + len(batch)
    own = _numbers(pa.array(row))
    others, given = sums - np.nan_to_num(own), np.isfinite(own) & (own != 0)
    agree = (np.isclose(own, others, rtol=1e-3) | np.isclose(own * rows, others, rtol=1e-3))[given]
    adds_up = rows > 1 and 2 * agree.sum() > len(agree)
    return row[place] if adds_up or counts[place] == rows > 1 else None


def _numbers(texts: pa.Array) -> np.ndarray:
    texts = pc.replace_substring(pc.utf8_trim_whitespace(texts), ",", ".")
    numbers = pc.if_else(pc.match_substring_regex(texts, r"^-?\d+(\.\d+)?$"), texts, None)
    return np.asarray(numbers.cast(pa.float64()).to_numpy(zero_copy_only=False))
