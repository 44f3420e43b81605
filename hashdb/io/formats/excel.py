"""A workbook's sheet, written out as CSV so that the same rules find its header and type its cells."""

import csv
import warnings
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime, time
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from zipfile import ZipFile

from hashdb.errors import missing_extra
from hashdb.io.formats import delimited
from hashdb.io.formats.header import TOP_LINES
from hashdb.io.formats.unpacking import Unreadable, check_archive
from hashdb.io.hints import Hints
from hashdb.io.source import Batches, first_few, normalize_name


def read(path: Path, hints: Hints, notes: list[str]) -> Batches:
    with ZipFile(path) as archive:
        check_archive(archive)
    with TemporaryDirectory(prefix="hashdb-") as folder:
        copy = Path(folder, path.name)
        with copy.open("w", encoding="utf-8", newline="") as file, warnings.catch_warnings(action="ignore"):
            try:
                csv.writer(file).writerows(_rows(path, hints, notes))
            except (LookupError, SyntaxError, TypeError) as error:  # a part is missing, or is not the XML it should be
                raise ValueError(error) from error
        yield from delimited.read(copy, hints, notes)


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
