"""Numbers with spaces between them, each line after a word or not: word2vec, GloVe, fastText and `numpy.savetxt`."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import pyarrow as pa

from hashdb.io.formats import delimited, header
from hashdb.io.formats.unpacking import Unreadable
from hashdb.io.hints import Hints
from hashdb.io.printed import NUMBER
from hashdb.io.source import READ_ROWS, Batches


def read(path: Path, hints: Hints, notes: list[str]) -> Batches:
    """Any other text is a table, as a spreadsheet saves one with tabs."""
    top = [_fields(line) for line in islice(_lines(path), header.TOP_LINES)]
    counted = len(top) > 1 and len(top[0]) == 2 and all(map(str.isdecimal, top[0])) and len(top[1]) > 2
    rows = top[counted:]
    is_spaced = bool(rows) and len(rows[0]) > 2 and all(map(NUMBER.fullmatch, rows[0][1:]))
    if hints.beside or hints.changes or not (is_spaced or counted):
        yield from delimited.read(path, hints, notes)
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
