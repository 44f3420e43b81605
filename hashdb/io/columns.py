"""A chunk's columns, found by name or as numbered runs, and what each seems to hold."""

import re

import pyarrow as pa
import pyarrow.compute as pc

from hashdb.errors import InputError, Option
from hashdb.io.folders import PICTURE_SUFFIXES
from hashdb.io.source import ROLE, SAVED_RANGE, normalize_name
from hashdb.io.types import is_number, is_numbers, mostly
from hashdb.schema import Content

#: A list or a run of columns is a modality from this many numbers up.
VECTOR_WIDTH = 8


class Columns:
    """The columns that have no role yet. A name finds a column, or else a run of numbered ones."""

    def __init__(self, source: str, first: pa.RecordBatch, notes: list[str]) -> None:
        self.source, self.first = source, first
        self._free: dict[str, str] = {}
        for place, column in enumerate(first.schema.names):
            key, marks = normalize_name(column), first.schema[place].metadata or {}
            if SAVED_RANGE in marks:
                notes.append(
                    f"The column {column!r} is a pandas index, saved as a range. If Arrow sorted the rows before they "
                    "were written, its values are on the wrong rows. Saving with index=True makes sure."
                )
            if re.fullmatch(r"__index_level_\d+__|unnamed: 0", key) or (not key and place == 0):
                notes.append("Left out an index column that has no name. To use it as the ids, call it 'id'.")
            elif not key and first.column(place).null_count < len(first):
                raise InputError(
                    f"{source}: column {place + 1} has values but no name. The first row must be the header."
                )
            elif key in self._free:
                raise InputError(f"{source}: the columns {self._free[key]!r} and {column!r} have the same name.")
            elif key.startswith("hashdb_") and ROLE not in marks:
                notes.append(f"Left out the column {column!r}: names that start with hashdb_ are the store's own.")
            elif key:
                self._free[key] = column
        self._runs = self._find_runs()

    def _find_runs(self) -> dict[str, tuple[str, dict[int, str]]]:
        runs: dict[str, tuple[str, dict[int, str]]] = {}
        for column in self._free.values():
            if numbered := re.fullmatch(r"(.*?)[_. ]?(\d+)", column.strip()):
                title = numbered[1] or "vector"
                runs.setdefault(normalize_name(title), (title, {}))[1][int(numbered[2])] = column
        return {key: run for key, run in runs.items() if len(run[1]) > 1}

    def has(self, name: str) -> bool:
        return normalize_name(name) in self._free

    def find(self, name: str) -> list[str]:
        if self.has(name):
            return [self._free[normalize_name(name)]]
        title, run = self._runs.get(normalize_name(name), ("", {}))
        run = {number: column for number, column in run.items() if self.has(column)}
        if run and (gaps := set(range(min(min(run), 1), min(max(run), len(run) + 1))) - set(run)):
            raise InputError(
                f"{self.source}: the columns {title}_N skip number {min(gaps)}, so they are not a whole vector. "
                "Add the column, or name each of them with ",
                Option("metadata"),
                ".",
            )
        return [run[number] for number in sorted(run)]

    def take(self, name: str | None, required: bool = False) -> list[str]:
        columns = self.find(name) if name is not None else []
        if name is not None and required and not columns:
            names = self.first.schema.names
            listing = ", ".join(names[:12]) + (", ..." if len(names) > 12 else "")
            raise InputError(
                f"{self.source}: there is no column {name!r}, or it has two roles. The columns are {listing}."
            )
        return [self._free.pop(normalize_name(column)) for column in columns]

    def rest(self) -> list[str]:
        return list(self._free.values())

    def vector_like(self, untyped: bool) -> list[tuple[list[str], str]]:
        def wide_enough(name: str, width: int) -> bool:
            return width >= VECTOR_WIDTH or (width > 0 and normalize_name(name) in ("image", "text"))

        found = [
            ([column], column.strip())
            for column in self.rest()
            if wide_enough(column, _widest(self.first[column], untyped))
        ]
        for title, run in self._runs.values():
            columns = [self.first[column] for column in run.values() if self.has(column)]
            # One bad cell makes a CSV column text. The run is still a vector, so that the cell is refused.
            numeric = sum(is_number(column.type) or mostly(column, r"^\s*[-+.]?\d[-+\d.,eE\s]*$") for column in columns)
            if (
                wide_enough(title, len(columns))
                and 2 * numeric > len(columns)
                and min(run) <= 1
                and not self.has(title)
            ):
                found.append((self.find(title), title))
        return found


def _widest(column: pa.Array, untyped: bool) -> int:
    """The most numbers in a cell. Lists of floats that are all null so far are taken to be vectors."""
    if is_numbers(column.type):
        widest = pc.max(pc.list_value_length(column)).as_py()
        if widest is None:
            return VECTOR_WIDTH if pa.types.is_floating(column.type.value_type) else 0
        return int(widest)
    if untyped and _spells_vectors(column):
        return int(pc.max(pc.count_substring_regex(column, r"[^\s,\[\]]+")).as_py())
    return 0


def _spells_vectors(column: pa.Array) -> bool:
    return mostly(column, r"(?i)^\s*[\[({]([-+\d.,e\s]|nan|inf|true|false)+[\])}]\s*$")


def content_of(column: pa.Array) -> Content | None:
    if pa.types.is_binary(column.type) or (
        pa.types.is_struct(column.type) and {"bytes", "path"} & set(column.type.names)
    ):
        return "pictures"
    if not pa.types.is_string(column.type) or _spells_vectors(column):
        return None
    return "pictures" if mostly(column, rf"(?i)({'|'.join(map(re.escape, PICTURE_SUFFIXES))})$") else "text"
