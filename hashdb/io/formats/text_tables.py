"""Tables whose cells are text: CSV and TSV, a workbook's sheet, and numbers with spaces between them."""

import csv
import re
import warnings
from collections.abc import Iterator
from contextlib import closing, nullcontext
from datetime import datetime, time
from itertools import chain, islice
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from hashdb.errors import missing_extra
from hashdb.io.formats import header
from hashdb.io.formats.cells import Column
from hashdb.io.formats.header import DELIMITERS, TOP_LINES, Layout
from hashdb.io.formats.unpacking import BLOCK, Unreadable, check_archive, scratch
from hashdb.io.hints import Hints
from hashdb.io.source import READ_ROWS, Batches, first_few, normalize_name
from hashdb.io.vector_text import NUMBER
from hashdb.limits import MAX_LINE_BYTES

#: A block has at least this much of each column. Less saves memory, and costs more calls for each cell.
COLUMN_BYTES = 8192
#: For a list of values beside a matrix. Its cells may hold any delimiter, and a blank line is a row with no value.
_NO_DELIMITER = "\N{UNIT SEPARATOR}"
_TOTAL = re.compile(r"(?i)(grand |sub-?)?(totals?|sum|summe|gesamt|totale|totaal|average|mean)\W*")


def read_delimited(path: Path, hints: Hints, notes: list[str]) -> Batches:
    if not (layout := header.find(path, hints, notes)):
        return
    columns = [Column(name, hints, layout.delimiter) for name in layout.names]
    if hints.beside and len(columns) == 1:
        layout = layout._replace(delimiter=_NO_DELIMITER, padded=True)
    with scratch(path.name) if layout.padded else nullcontext(path) as plain:
        if layout.padded:
            with path.open(encoding="utf-8-sig", newline="") as file, plain.open("wb") as copy:
                copy.writelines(
                    map(str.encode, chain(islice(file, layout.skip), header.unpadded(file, layout.delimiter)))
                )
        yield from _typed(plain, layout, columns, notes)


def _typed(path: Path, layout: Layout, columns: list[Column], notes: list[str]) -> Batches:
    """In two passes: one to find each column's type, and one to give the rows."""

    def see(batch: pa.RecordBatch) -> None:
        for column, texts in zip(columns, batch.columns, strict=True):
            column.see(texts)

    rows, last = 0, None
    for batch in _cells(path, layout):
        if last is not None:
            see(last)
        rows, last = rows + len(batch), batch
    if last is None:
        return
    _refuse_open_quote(path, last.columns[-1][-1].as_py(), rows - 1)
    if total := _total(last, _cells(path, layout)):
        notes.append(f"Left out the last row, {total!r}, which sums up the others.")
        rows, last = rows - 1, last[:-1]
    see(last)

    marks = frozenset(column.decimal_mark() for column in columns)
    kinds = [column.kind(marks) for column in columns]
    notes += islice(filter(None, (column.doubt(marks) for column in columns)), 3)
    for batch in _cells(path, layout):
        batch, rows = batch[:rows], rows - len(batch)
        yield pa.record_batch(list(map(Column.typed, columns, batch.columns, kinds)), layout.names)


def _cells(path: Path, layout: Layout) -> Batches:
    """As text. No batch is empty, and blank lines at the end are never rows."""
    keep_blank, blanks = layout.delimiter == _NO_DELIMITER, list[pa.RecordBatch]()
    for batch in _parsed(path, layout):
        filled = pc.not_equal(pc.utf8_trim_whitespace(pc.binary_join_element_wise(*batch.columns, "")), "")
        if filled.true_count:
            end = pc.indices_nonzero(filled)[-1].as_py() + 1
            yield from filter(len, [*blanks, batch[:end]]) if keep_blank else [batch.filter(filled)]
            blanks, batch = [], batch[end:]
        blanks += [batch] if keep_blank else []


def _parsed(path: Path, layout: Layout) -> Batches:
    """Arrow reads 32 blocks ahead, so they are small unless a row turns out not to fit in one."""
    places = [str(place) for place in range(len(layout.names))]

    def skip_if_blank(row: pyarrow.csv.InvalidRow) -> str:
        return "skip" if row.text.strip().strip(DELIMITERS) in ("", "```") else "error"

    def in_blocks(size: int) -> Batches:
        with pa.OSFile(str(path)) as file:
            yield from pyarrow.csv.open_csv(
                file,
                pyarrow.csv.ReadOptions(column_names=places, skip_rows=layout.skip, block_size=size, use_threads=False),
                pyarrow.csv.ParseOptions(
                    delimiter=layout.delimiter,
                    newlines_in_values=True,
                    ignore_empty_lines=layout.delimiter != _NO_DELIMITER,
                    invalid_row_handler=skip_if_blank,
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(places, pa.string())),
            )

    done = 0
    try:
        for batch in in_blocks(min(max(BLOCK, COLUMN_BYTES * len(places)), MAX_LINE_BYTES)):
            done += len(batch)
            yield batch
    except pa.ArrowInvalid:  # any other fault is raised again
        for batch in in_blocks(MAX_LINE_BYTES):
            yield batch[done:]
            done = max(done - len(batch), 0)


def _refuse_open_quote(path: Path, last_cell: str, row: int) -> None:
    """Arrow gives the rest of the file as that cell, without a word."""
    unclosed = b'"' + last_cell.replace('"', '""').encode()
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - len(unclosed), 0))
        if last_cell.strip('"\r\n') and file.read() == unclosed:
            raise Unreadable(f"row {row} (rows count from 0) opens a quote at {last_cell[:24]!r}, and never closes it.")


def _total(last: pa.RecordBatch, cells: Batches) -> str | None:
    """The title of the file's last row, if it is a spreadsheet's total and not an item that happens to be called so."""
    row = [column[-1].as_py().strip() for column in last.columns]
    place = next((place for place, text in enumerate(row) if text), 0)
    if not _TOTAL.fullmatch(row[place]):
        return None
    sums, counts, rows = np.zeros(len(row)), np.zeros(len(row)), -1
    for batch in cells:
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


def read_workbook(path: Path, hints: Hints, notes: list[str]) -> Batches:
    """A sheet is written out as CSV, so that the same rules find its header and type its cells."""
    with ZipFile(path) as archive:
        check_archive(archive)
    with scratch(path.name) as copy:
        with copy.open("w", encoding="utf-8", newline="") as file, warnings.catch_warnings(action="ignore"):
            try:
                csv.writer(file).writerows(_rows(path, hints, notes))
            except (LookupError, SyntaxError, TypeError) as error:  # a part is missing, or is not the XML it should be
                raise ValueError(error) from error
        yield from read_delimited(copy, hints, notes)


def _rows(path: Path, hints: Hints, notes: list[str]) -> Iterator[list[str]]:
    """By openpyxl, which unlike the faster readers tells an error or a formula that has no value from a blank."""
    try:
        from openpyxl import load_workbook
    except ImportError as error:
        raise missing_extra("formats", "Reading a workbook", error) from error

    with (
        closing(load_workbook(path, read_only=True, data_only=True)) as values,
        closing(load_workbook(path, read_only=True)) as formulas,
    ):
        for sheet in (*values.worksheets, *formulas.worksheets):
            sheet.reset_dimensions()  # some programs state them wrongly
        if not (title := _chosen(values, hints, notes)):
            return
        width = max(map(len, values[title].iter_rows(max_row=TOP_LINES)))
        for cells, typed in zip(values[title].iter_rows(), formulas[title].iter_rows(), strict=True):
            for cell, formula in zip(cells, typed, strict=True):
                if formula.data_type == "f" and cell.value is None and cell.data_type == "n":
                    raise Unreadable(
                        f"the formula in cell {cell.coordinate} has no saved value. Open and save it in a spreadsheet."
                    )
            texts = [_text(cell.value) for cell in cells]
            yield texts if any(texts[width:]) else (texts + [""] * width)[:width]


def _chosen(book: Any, hints: Hints, notes: list[str]) -> str | None:
    """Of the visible sheets, the first that names the most known columns."""
    known = {}
    for sheet in book.worksheets:
        top = {normalize_name(_text(value)) for row in islice(sheet.values, TOP_LINES) for value in row} - {""}
        if top and sheet.sheet_state == "visible":
            known[sheet.title] = len(top & hints.known)
    title = max(known, key=known.__getitem__, default=None)
    if others := [repr(other) for other in known if other != title]:
        notes.append(f"Read the sheet {title!r}, and left out {first_few(others)}.")
    return title


def _text(value: object) -> str:
    """A workbook has no separate types for whole numbers and days."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    return "" if value is None else str(value)


def read_spaced(path: Path, hints: Hints, notes: list[str]) -> Batches:
    """word2vec, GloVe, fastText and `numpy.savetxt`. Other text is a table, as a spreadsheet saves with tabs."""
    top = [_fields(line) for line in islice(_lines(path), TOP_LINES)]
    counted = len(top) > 1 and len(top[0]) == 2 and all(map(str.isdecimal, top[0])) and len(top[1]) > 2
    rows = top[counted:]
    is_spaced = bool(rows) and len(rows[0]) > 2 and all(map(NUMBER.fullmatch, rows[0][1:]))
    if hints.beside or hints.changes or not (is_spaced or counted):
        yield from read_delimited(path, hints, notes)
        return
    named = counted or not all(NUMBER.fullmatch(row[0]) for row in rows) or _numbered(rows)
    width = int(top[0][1]) if counted else len(rows[0]) - named
    lines, done = islice(_lines(path), counted, None), 0
    while some := list(islice(lines, READ_ROWS)):
        words, vectors = zip(*(_entry(line, width) if named else ("", line) for line in some), strict=True)
        ids = {hints.id: words} if named else {}
        # In brackets, as in a cell of a CSV file.
        yield pa.record_batch(ids | {hints.unnamed: [f"[{vector}]" for vector in vectors]})
        done += len(some)
    if counted and done != int(top[0][0]):
        raise Unreadable(f"its first line promises {int(top[0][0]):,} vectors, but it has {done:,}.")


def _lines(path: Path) -> Iterator[str]:
    return filter(None, (line.strip(" \t") for line in header.lines(path)))


def _fields(line: str) -> list[str]:
    """A word may hold any other white space."""
    return re.split(r"[ \t]+", line)


def _numbered(rows: list[list[str]]) -> bool:
    """Each line starts with an integer of its own, as a graph's nodes do, and goes on with fractions."""
    starts = {row[0] for row in rows if row[0].isdecimal()}
    return len(starts) == len(rows) > 1 and any("." in field for field in rows[0][1:])


def _entry(line: str, width: int) -> tuple[str, str]:
    """GloVe has a few words with spaces in them. A number too many is left in the vector, which is then refused."""
    word, vector = (*re.split(r"[ \t]+", line, maxsplit=1), "")[:2]
    while vector.count(" ") >= width and not NUMBER.fullmatch(part := vector.partition(" ")[0]):
        word, vector = f"{word} {part}", vector.partition(" ")[2]
    return word, vector
