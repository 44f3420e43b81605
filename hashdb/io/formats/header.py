"""Where a table of text starts, what separates its cells, and what its columns are called.

DuckDB's sniffer is not used. It picks the delimiter that splits the rows most, which is often the one inside a vector,
and then drops the header, which no longer fits.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.csv

from hashdb.errors import Message, Option
from hashdb.io.formats.cells import MISSING
from hashdb.io.formats.unpacking import Unreadable
from hashdb.io.hints import Hints
from hashdb.io.source import UNNAMED, normalize_name
from hashdb.io.vector_text import LIKE_A_NUMBER, NUMBER, VECTOR_WIDTH, prints_numbers
from hashdb.limits import MAX_LINE_BYTES

DELIMITERS = ",;\t|"
#: A title or a block of comments is looked for in this many lines.
TOP_LINES = 40
#: As 7, 7.0 or, by `numpy.savetxt`, 7.000e+00 and 1.200e+01.
_WHOLE = r"-?\d+(\.0*(e\+00)?|\.\d0*e\+01|\.\d\d0*e\+02)?"

#: A line, and those that a quoted cell in it goes on to, as a wrapped heading does.
_ROW = re.compile(r'((?:(?<![^,;\t|\n ])"(?:[^"]+|"")*+"(?=[,;\t|\n])|[^"\n]+|")*+)\n')


class Layout(NamedTuple):
    #: The lines above the first row of data.
    skip: int
    delimiter: str
    names: list[str]
    #: A space follows every delimiter as the file's style, and is no part of its values.
    padded: bool = False
    #: False where a quotation mark is a character like any other.
    quoted: bool = True


@dataclass
class Line:
    #: From 1.
    number: int
    text: str
    delimiters: str

    @property
    def end(self) -> int:
        return self.number + self.text.count("\n")

    @cached_property
    def delimiter(self) -> str:
        """The one that splits it most. A row of data has commas in its numbers, so others come first."""
        splits = {mark: _split(self.text, mark) for mark in self.delimiters}
        for mark in "\t;":
            if len(splits.get(mark, ())) > 1 and _is_data(splits[mark]) and not prints_numbers(splits[","][-1]):
                return mark
        return max(splits, key=lambda mark: len(splits[mark]))

    @cached_property
    def cells(self) -> list[str]:
        return _split(self.text, self.delimiter)

    @property
    def names(self) -> list[str]:
        """NumPy writes a header as a comment."""
        return [re.sub(r"(?i)^# (id|labels?|\w*[01])$", r"\1", self.cells[0]), *self.cells[1:]]

    @property
    def filled(self) -> int:
        """The first cell counts even if it is blank, as it is above an index."""
        return 1 + sum(map(bool, self.cells[1:]))

    def has(self, names: set[str]) -> bool:
        return not names.isdisjoint(map(normalize_name, self.names)) and not any(map(prints_numbers, self.cells))


def lines(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8-sig") as file:
        while line := file.readline(MAX_LINE_BYTES + 1):
            if len(line) > MAX_LINE_BYTES:
                raise Unreadable(f"a line has more than {MAX_LINE_BYTES:,} bytes, which is the limit.")
            yield line.rstrip("\n")


def _top(path: Path, delimiters: str) -> Iterator[Line]:
    """Without the blank ones."""
    blank, number = DELIMITERS + ' "\n', 1
    telling = (count for count, text in enumerate(lines(path), 1) if text.strip(blank))
    for text in _ROW.findall("\n".join(islice(lines(path), max(islice(telling, TOP_LINES), default=0))) + "\n"):
        if text.strip(blank) and not text.startswith("sep="):
            yield Line(number, text, delimiters)
        number += text.count("\n") + 1


def find(path: Path, hints: Hints, notes: list[str], delimiters: str) -> Layout | None:
    """None for a file with nothing in it."""
    if not (top := list(_top(path, delimiters))):
        return None
    is_list = hints.beside and path.suffix.lower() in (".tsv", ".txt") and all("\t" not in line.text for line in top)
    if is_list and not top[0].has(hints.known):  # a value on each line, commas and all
        return Layout(0, "\t", [lone_column(path, hints, notes)])
    place = _start(top, hints)
    first = top[place]
    if place:
        notes.append(f"Left out what is above line {first.number} as a title, from {top[0].text.strip(',;')[:40]!r}.")
    spaced = first.text.split(first.delimiter)[1:]
    padded = bool(spaced) and all(part.startswith(" ") for part in spaced)
    is_header = first.has(hints.known - {*map(str, range(len(first.cells)))}) and not _is_row(first)
    if is_header or not (_is_data(first.cells) or (hints.beside and len(first.cells) == 1)):
        _refuse_units(first, top[place + 1 : place + 7], hints)
        return Layout(first.end, first.delimiter, first.names, padded)
    rows = [_split(line.text, first.delimiter) for line in top[place:]]
    # In a file of one column, a blank line at the top is a row.
    skip = 0 if hints.beside and len(first.cells) == 1 else first.number - 1
    return Layout(skip, first.delimiter, _made_up_names(path, rows, hints, notes), padded)


def _refuse_units(header: Line, below: list[Line], hints: Hints) -> None:
    """A first row with words above numbers, and no number of its own, that lacks the id or the vector of an item."""

    def is_numbers(cell: str) -> bool:
        return bool(re.fullmatch(LIKE_A_NUMBER, cell)) or prints_numbers(cell)

    if len(below) < 2 or any(map(is_numbers, cells := _split(below[0].text, header.delimiter))):
        return
    rest, missing = [_split(line.text, header.delimiter) for line in below[1:]], MISSING.to_pylist()
    named = dict(zip(map(normalize_name, header.names), enumerate(cells), strict=False))
    odd = {
        name
        for name, (place, _) in named.items()
        if any(own := _at(rest, place)) and all(map(is_numbers, filter(None, own)))
    }
    lacks_id = hints.id in odd or not named.get(hints.id, (0, "none needed"))[1].strip("-")
    lacks_vector = len(odd) >= VECTOR_WIDTH or any(map(prints_numbers, rest[0]))
    if (lacks_id or lacks_vector) and any(named[name][1] not in missing for name in odd - {hints.id}):
        shown = f"line {below[0].number}, {below[0].text[:40]!r}"
        raise Unreadable(f"{shown}, looks like a row of units or a second header, and not like an item. Delete it.")


def has_quoting(path: Path, layout: Layout, beside: bool) -> bool:
    """Between tabs, a spreadsheet quotes cells as in CSV, but the Projector's files and word lists quote nothing."""
    rows = quoted = 0
    stray = needless = False
    for number, line in enumerate(lines(path), 1):
        if number < layout.skip or not line.strip():
            continue
        if line.count("\t") != len(layout.names) - 1 or (number == layout.skip and '"' in line):
            return True
        rows, quoted = rows + 1, quoted + ('"' in line)
        for cell in line.split("\t") if '"' in line else ():
            is_whole = re.fullmatch(r' *"([^"]|"")*+" *', cell)
            stray |= not is_whole and ('"' in cell if beside else cell.startswith('"'))
            needless |= beside and bool(re.fullmatch(r'"[^",]+"', cell))
    return not (stray or (needless and 2 * quoted < rows))


def _split(text: str, delimiter: str) -> list[str]:
    """By the parser of the rows, which takes the line for a header. A quote that is left open ends with the line."""
    if '"' not in text:
        return [cell.strip() for cell in text.split(delimiter)]
    line = f'{next(unpadded([text], delimiter))}\n"\n'.encode()
    table = pyarrow.csv.read_csv(
        pa.py_buffer(line),
        pyarrow.csv.ReadOptions(block_size=len(line), use_threads=False),
        pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True, invalid_row_handler=lambda row: "skip"),
    )
    return [cell.strip().strip(' "') for cell in table.column_names]


def unpadded(lines: Iterable[str], delimiter: str) -> Iterator[str]:
    """Without the spaces that start a cell, after which Arrow would not see a quote."""
    mark, is_open = re.escape(delimiter), False
    for line in lines:
        opening = delimiter + '"' * is_open  # for a cell that goes on from the line above
        parts = re.split(rf'{mark} *("(?:[^"]+|"")*+"?)', opening + line)
        is_open = len(parts) > 1 and parts[-2].count('"') % 2 == 1
        parts[::2] = [re.sub(f"{mark} +", delimiter, unquoted) for unquoted in parts[::2]]
        parts[1::2] = [delimiter + quoted for quoted in parts[1::2]]
        yield "".join(parts)[len(opening) :]


def _start(top: list[Line], hints: Hints) -> int:
    """Which line is the header, or else the first row."""
    for place, line in enumerate(top):
        # A row of data may hold a word such as "image", but then the header above it is as wide.
        above = [earlier for earlier in top[:place] if not earlier.text.startswith("#") or len(earlier.cells) > 1]
        set_apart = place and line.number > top[place - 1].end + 1 and line.has({hints.id})
        narrower = all(earlier.filled < line.filled for earlier in above)
        if line.has(hints.known) and (set_apart or narrower) and not _is_row(line):
            return place
    if hints.beside and len(top[0].cells) == 1:
        return 0
    for place, (line, following) in enumerate(pairwise([*top, top[-1]])):
        is_comment = line.text.startswith("#") and len(line.cells) != len(following.cells)
        if line.filled > 1 and not is_comment:
            return place
    return 0


def _is_row(line: Line) -> bool:
    """A row whose label happens to be a word such as "text"."""
    return _is_data(line.cells) and sum(bool(re.search(r"\d[.,]\d", cell)) for cell in line.cells) > 1


def _is_data(cells: list[str]) -> bool:
    """pandas names a matrix's columns 0, 1, 2, so numbers that count up are a header."""
    numbers = [cell for cell in cells if NUMBER.fullmatch(cell.replace(",", "."))]
    if any(map(prints_numbers, cells)):
        return True
    counts = len(numbers) > 1 and all(map(str.isdecimal, numbers))
    if counts and sorted(map(int, numbers)) == list(range(least := min(map(int, numbers)), least + len(numbers))):
        return False
    return 2 * len(numbers) >= sum(map(bool, cells))


def _made_up_names(path: Path, rows: list[list[str]], hints: Hints, notes: list[str]) -> list[str]:
    """A column is called by its place, and those that no option names are the vector, unless that is in doubt."""
    names = [str(place) for place in range(len(rows[0]))]
    if hints.beside and len(names) == 1:
        return [lone_column(path, hints, notes)]
    free = [place for place, name in enumerate(names) if name not in hints.known and any(_at(rows, place))]
    printed = [place for place in free if prints_numbers(rows[0][place])]
    if any("..." in choice for choice in hints.modalities):
        return names
    if not (hints.beside or hints.changes):
        if len(printed) == 1 and (len(free) == 1 or len(free) < len(names)):
            names[printed[0]] = hints.unnamed
            return names
        if free and is_matrix([_at(rows, place) for place in free], hints):
            problem = f"{path.name} has no header, so its {len(free)} columns of numbers are one vector. "
            notes += [] if hints.queries else [Message(problem, *_name_them(len(names)))]
            return [f"{hints.unnamed}_{free.index(at)}" if at in free else name for at, name in enumerate(names)]
    if len(free) < len(names) and not hints.known.isdisjoint(names):
        return names
    problem = f"there is no header: its first row, {', '.join(rows[0])[:40]!r}..., is data. "
    all_of_them = Option("modality", {UNNAMED: f"0...{len(names) - 1}"})
    raise Unreadable(problem, *_name_them(len(names)), " If all are one vector, pass ", all_of_them, ".")


def _at(rows: list[list[str]], place: int) -> list[str]:
    return [row[place] for row in rows if place < len(row)]


def is_matrix(columns: list[list[str]], hints: Hints) -> bool:
    """Numbers, without a column at either end that could be the ids or the labels."""
    # One bad cell does not make a column text. It will be refused by its row.
    if not all(any(re.fullmatch(LIKE_A_NUMBER, cell) for cell in column) for column in columns):
        return False
    if len(columns[0]) < 3 or any(own.width == len(columns) for own in hints.context.modalities.values()):
        return True
    # A feature that is 0.0 throughout is neither.
    whole = [all(re.fullmatch(_WHOLE, cell) for cell in column) for column in columns]
    ends = [whole[at] and (len(set(columns[at])) > 1 or "." not in columns[at][0]) for at in (0, -1)]
    # Among other whole numbers, only the width shows it: 785 is 28 x 28 and a label.
    return not any(ends) or (2 * sum(whole) > len(whole) and len(columns) % 8 != 1)


def _name_them(width: int) -> tuple[str | Option, ...]:
    return (
        "To give columns their roles, add a first line of names, or count them from 0, as in ",
        Option("id_column", "0"),
        " and ",
        Option("label_column", str(width - 1)),
        ".",
    )


def lone_column(path: Path, hints: Hints, notes: list[str]) -> str:
    """The name for the one column of a file that describes another's rows: the file's own if an option gives it."""
    stem = normalize_name(path.stem)
    if stem in hints.known | set(hints.context.remembered.metadata):
        return path.stem
    if re.search(r"(^|[\W_])ids?$", stem):
        return hints.id
    if "label" not in stem:
        problem = f"The column in {path.name} has no name, and was taken for the labels. Otherwise pass "
        notes.append(Message(problem, Option("id_column", path.stem), " or ", Option("metadata", path.stem), "."))
    return hints.label
