"""Tables whose cells are text: CSV and TSV, a workbook's sheet, and numbers with spaces between them."""

import csv
import re
import warnings
from collections.abc import Iterator
from contextlib import closing, nullcontext
from datetime import datetime, time
from itertools import chain, compress, islice, takewhile
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from hashdb.errors import missing_extra
from hashdb.io.column_values import as_numbers
from hashdb.io.formats import header
from hashdb.io.formats.cells import UNKNOWN, Column
from hashdb.io.formats.header import DELIMITERS, TOP_LINES, Layout
from hashdb.io.formats.unpacking import BLOCK, Unreadable, check_archive, scratch
from hashdb.io.hints import Hints
from hashdb.io.source import READ_ROWS, UNNAMED, Batches, first_few, normalize_name, with_absent
from hashdb.io.vector_text import NUMBER
from hashdb.limits import MAX_LINE_BYTES
from hashdb.schema import as_integer

#: A block has at least this much of each column. Less saves memory, and costs more calls for each cell.
COLUMN_BYTES = 8192
#: For a list of values beside a matrix. Its cells may hold any delimiter, and a blank line is a row with no value.
_NO_DELIMITER = "\N{UNIT SEPARATOR}"
_TOTAL = re.compile(r"(?i)(grand |sub-?)?(totals?|sum|summe|gesamt|totale|totaal|average|avg|mean)\W*")
_SUMMARY = re.compile(rf"{_TOTAL.pattern}|median|min|max|std|count")
_ESCAPES = re.compile(r"(_x[\da-fA-F]{4}_)+")


def read_delimited(path: Path, hints: Hints, notes: list[str], shown: set[str] | None = None) -> Batches:
    """`shown` has the decimal mark of a workbook's numbers, if it has any. Its commas tell nothing of that."""
    if not (layout := header.find(path, hints, notes, DELIMITERS if shown is None else ",")):
        return
    columns = [Column(name, hints, layout.delimiter if shown is None else None) for name in layout.names]
    is_list = hints.beside and len(columns) == 1
    if layout.delimiter == "\t" or (is_list and path.suffix.lower() in (".tsv", ".txt")):
        layout = layout._replace(quoted=header.has_quoting(path, layout, hints.beside))
    if is_list:
        layout = layout._replace(delimiter=_NO_DELIMITER, padded=True)
    with scratch(path.name) if layout.padded else nullcontext(path) as plain:
        if layout.padded:
            with path.open(encoding="utf-8-sig", newline="") as file, plain.open("wb") as copy:
                copy.writelines(
                    map(str.encode, chain(islice(file, layout.skip), header.unpadded(file, layout.delimiter)))
                )
        rows = _surveyed(plain, layout, columns, notes)
        marks = {mark for column in columns if (mark := column.decimal_mark())} | (shown or set())
        kinds = [column.kind(marks) for column in columns]
        for texts in _cells(plain, layout):
            texts, rows = texts[:rows], max(rows - len(texts), 0)
            batch = pa.record_batch(list(map(Column.typed, columns, texts.columns, kinds)), layout.names)
            yield _with_blanks(batch, texts) if hints.changes and not hints.format.clear_blanks else batch


def _with_blanks(batch: pa.RecordBatch, texts: pa.RecordBatch) -> pa.RecordBatch:
    """In a file of changes, a cell that is blank, or NA among numbers, says nothing of the stored value."""
    blanks = []
    for values, cells in zip(batch.columns, map(pc.utf8_trim_whitespace, texts.columns), strict=True):
        blank = pc.or_(pc.equal(cells, ""), pc.and_(values.is_null(), pc.is_in(cells, UNKNOWN)))
        blanks.append(blank.to_numpy(zero_copy_only=False))
    names = batch.schema.names
    return with_absent(batch, [list(compress(names, row)) for row in np.transpose(blanks).tolist()])


def _surveyed(path: Path, layout: Layout, columns: list[Column], notes: list[str]) -> int:
    """The first pass, in which each column sees its cells. Gives the number of rows, without any totals."""

    def see(batch: pa.RecordBatch) -> None:
        for column, texts in zip(columns, batch.columns, strict=True):
            column.see(texts)

    rows, last = 0, None
    for batch in _cells(path, layout):
        if last is not None:
            see(last)
        rows, last = rows + len(batch), batch
    if last is None:
        return 0
    if layout.quoted:
        _refuse_open_quote(path, last.columns[-1][-1].as_py(), rows - 1)
    ends = ([column[row].as_py().strip() for column in last.columns] for row in reversed(range(len(last))))
    titled = list(takewhile(lambda row: _SUMMARY.fullmatch(next(filter(None, row), "")), ends))
    totals = list(takewhile(lambda row: _is_total(row, _cells(path, layout), rows - len(titled)), titled))
    notes += [f"Left out the row {next(filter(None, row))!r}, which sums up those above it." for row in totals]
    see(last[: len(last) - len(totals)])
    return rows - len(totals)


def _cells(path: Path, layout: Layout) -> Batches:
    """As text. No batch is empty. Blank lines at the end are never rows, nor is the header of a file joined on."""
    keep_blank, blanks = layout.delimiter == _NO_DELIMITER, list[pa.RecordBatch]()
    for batch in _parsed(path, layout):
        batch = _without_header(batch, layout.names)
        filled = pc.not_equal(pc.utf8_trim_whitespace(pc.binary_join_element_wise(*batch.columns, "")), "")
        if filled.true_count:
            end = pc.indices_nonzero(filled)[-1].as_py() + 1
            yield from filter(len, [*blanks, batch[:end]]) if keep_blank else [batch.filter(filled)]
            blanks, batch = [], batch[end:]
        blanks += [batch] if keep_blank else []


def _without_header(batch: pa.RecordBatch, names: list[str]) -> pa.RecordBatch:
    """One word, or numbers, could as well be an item. A file that is joined on may bring its byte order mark."""
    if len(names) < 2 or all(name.isdecimal() or name == UNNAMED for name in names):
        return batch
    same = pa.repeat(True, len(batch))
    for texts, name in zip(reversed(batch.columns), reversed(names), strict=True):
        same = pc.and_(same, pc.equal(pc.utf8_trim(texts, '\N{BYTE ORDER MARK} "'), name.strip(' "')))
        if not same.true_count:
            return batch
    return batch.filter(pc.invert(same))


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
                    quote_char=layout.quoted and '"',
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


def _is_total(row: list[str], cells: Batches, count: int) -> bool:
    """Whether each cell after its title is the sum or the mean of the first `count` rows. An item's are not."""
    title, *filled = (place for place, text in enumerate(row) if text)
    sums, counts, left = np.zeros((2, len(row))), np.zeros((2, len(row))), count
    for batch in cells:
        numbers = np.stack([_numbers(column[:left]) for column in batch.columns], 1)
        sums, counts = sums + np.nansum(numbers, 2), counts + np.isfinite(numbers).sum(2)
        left = max(left - len(batch), 0)
    # To the digits that it shows.
    rounding = [10.0 ** -len(digits[1]) if (digits := re.search(r"[.,](\d+)$", text)) else 0 for text in row]
    own, right = _numbers(pa.array(row)), [sums, sums / np.maximum(counts, 1)]
    agree = ((np.abs(own - right) <= np.maximum(rounding, 1e-3 * np.abs(own))) & (counts > 0)).any((0, 1))[filled]
    agree &= bool(_TOTAL.fullmatch(row[title]))
    among_numbers, adds_up = counts[:, title].max() == count > 0, count > 1 and 2 * agree.sum() > len(agree)
    if (among_numbers or adds_up) and not agree.all():
        raise Unreadable(
            f"the row {row[title]!r} at its end looks like a total, but {row[filled[agree.argmin()]][:24]!r} is not "
            "the sum or mean of its column. Delete the row or, if it is an item, move it further up."
        )
    return bool(among_numbers or adds_up)


def _numbers(texts: pa.Array) -> np.ndarray:
    """Read with each decimal mark in turn. NaN for text."""
    with_commas = pc.replace_substring(pc.replace_substring(texts, ".", ""), ",", ".")
    return np.array([as_numbers(pc.replace_substring(texts, ",", "")), as_numbers(with_commas)])


def read_workbook(path: Path, hints: Hints, notes: list[str]) -> Batches:
    """A sheet is written out as CSV, so that the same rules find its header and type its cells."""
    with ZipFile(path) as archive:
        check_archive(archive)
    mark, shown = hints.format.decimal or ".", set[str]()
    with scratch(path.name) as copy:
        with copy.open("w", encoding="utf-8", newline="") as file, warnings.catch_warnings(action="ignore"):
            try:
                for row in _rows(path, hints, notes):
                    shown |= {mark for value in row if isinstance(value, float) and not value.is_integer()}
                    csv.writer(file).writerow(_text(value, mark) for value in row)
            except (LookupError, SyntaxError, TypeError) as error:  # a part is missing, or is not the XML it should be
                raise ValueError(error) from error
        yield from read_delimited(copy, hints, notes, shown)


def _rows(path: Path, hints: Hints, notes: list[str]) -> Iterator[list[Any]]:
    """By openpyxl, which unlike the faster readers tells an error or a formula that has no value from a blank."""
    try:
        from openpyxl import load_workbook
    except ImportError as error:
        raise missing_extra("formats", "Reading a workbook", error) from error

    with (
        closing(_saved_values(path)) as values,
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
            row = [cell.value for cell in cells]
            yield row if any(map(_text, row[width:])) else (row + [None] * width)[:width]


def _saved_values(path: Path) -> Any:
    """openpyxl drops the mark that tells the text _x000D_ from an escaped character, so that is put back."""
    from openpyxl.cell.text import Text
    from openpyxl.reader.excel import ExcelReader
    from openpyxl.xml import constants, functions

    (reader := ExcelReader(path, read_only=True, data_only=True)).read()
    part = reader.package.find(constants.SHARED_STRINGS)
    if part and b"x005F_" in (xml := reader.archive.read(part.PartName[1:])):
        reader.shared_strings[:] = [Text.from_tree(node).content for node in functions.fromstring(xml).findall("{*}si")]
    return reader.wb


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


def _text(value: object, mark: str = ".") -> str:
    """A workbook has no separate types for whole numbers and days, and escapes what XML cannot hold."""
    if isinstance(value, str):
        return _ESCAPES.sub(lambda run: bytes.fromhex(re.sub("[_x]", "", run[0])).decode("utf-16-be", "replace"), value)
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    return "" if value is None else str(value).replace(".", mark if isinstance(value, float) else ".")


def read_spaced(path: Path, hints: Hints, notes: list[str]) -> Batches:
    """word2vec, GloVe, fastText and `numpy.savetxt`. Other text is a table, as a spreadsheet saves with tabs."""
    first = list(islice(_lines(path), TOP_LINES))
    top = list(map(_fields, first))
    counted = len(top) > 1 and len(top[0]) == 2 and all(map(str.isdecimal, top[0])) and len(top[1]) > 2
    rows = top[counted:]
    headed = not counted and _is_headed(first)
    if hints.beside or hints.changes or not (counted or headed or (rows and _is_spaced(rows[0]))):
        yield from read_delimited(path, hints, notes)
        return
    named = counted or not all(NUMBER.fullmatch(row[0]) for row in rows) or _numbered(rows)
    if headed or not (named or header.is_matrix(list(map(list, zip(*rows, strict=False))), hints)):
        with scratch(path.name) as copy:  # as a table, whose columns can be given roles
            with copy.open("w", encoding="utf-8", newline="") as file:
                # NumPy puts "# " before a header.
                csv.writer(file).writerows(map(_shortest, re.split(r"(?<!^#)[ \t]+", line)) for line in _lines(path))
            yield from read_delimited(copy, hints, notes)
        return
    starts = (_fields(line[:32])[0] for line in islice(_lines(path), counted, None))
    numeric = named and None not in map(as_integer, starts)
    width = int(top[0][1]) if counted else len(rows[0]) - named
    lines, done = islice(_lines(path), counted, None), 0
    while some := list(islice(lines, READ_ROWS)):
        words, vectors = zip(*(_entry(line, width) if named else ("", line) for line in some), strict=True)
        ids = {hints.id: list(map(int, words)) if numeric else words} if named else {}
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


def _is_spaced(row: list[str]) -> bool:
    return len(row) > 2 and all(map(NUMBER.fullmatch, row[1:]))


def _is_headed(top: list[str]) -> bool:
    """Rows of numbers with spaces between them, below comments or a name for each column."""
    above = list(takewhile(lambda line: not _is_spaced(_fields(line)), top))
    rows = top[len(above) :]
    if not (above and rows) or set(rows[0]) & set(DELIMITERS):
        return False
    return above[-1].startswith("#") or len(_fields(above[-1])) == len(_fields(rows[0]))


def _shortest(field: str) -> str:
    """7.000e+00 as 7, which can be an id. A float would round a long integer, so that stays as it is."""
    return _text(float(field)) if NUMBER.fullmatch(field) and as_integer(field) is None else field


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
