"""The commonest filters, worked out on the index's own columns, which takes less time than DuckDB needs to plan one.

They compare columns of numbers, text or truth values with literals or parameters, and join such tests by AND, OR and
NOT. Whatever DuckDB might cast, read otherwise or refuse is left to DuckDB.
"""

import re
from functools import cache
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hashdb.arrays import to_arrow, to_flags
from hashdb.index.index import Index
from hashdb.storage.filters import Filter

Flags = NDArray[np.bool_]

_VALUE = r"(?:(?:-?\d+(?:\.\d+)?(?:e[-+]?\d+)?|true|false|\?|\$[a-z]\w*)(?![\w.$])|'(?:[^'\0]|'')*')"
_TEST = rf"""(?P<name>[a-z_]\w*\b|"[^"]+")(?:
    \s*(?P<sign><=|>=|<>|!=|==?|<|>)(?!-)\s*{_VALUE} | \s+is\s+(?P<known>not\s+)?(?P<null>null)\b |
    \s+(?P<negated>not\s+)?
    (?:(?P<among>in)\s*\(\s*{_VALUE}(?:\s*,\s*{_VALUE})*\s*\) | between\s+{_VALUE}\s+and\s+{_VALUE})
)?"""
_TOKEN = re.compile(rf"\s*(?:(?P<word>[()]|(?:and|or|not)\b)|{_TEST})\s*|(?P<other>.)", re.I | re.X | re.A | re.S)
_VALUES = re.compile(_VALUE, re.I | re.A)
#: Each as a function and whether to negate it. NaN, which fails every function, then counts as the greatest number.
_SIGNS = {"<": ("less", False), ">=": ("less", True), "<=": ("less_equal", False), ">": ("less_equal", True)}
_SIGNS |= {"=": ("equal", False), "==": ("equal", False), "<>": ("equal", True), "!=": ("equal", True)}
_TAKES = {"double": (int, float), "string": (str,), "bool": (bool,)} | {
    f"int{bits}": (int,) for bits in (8, 16, 32, 64)
}
#: DuckDB's double for a number of more digits may not be the nearest, but is within this share of it.
_EXACT_DIGITS, _CAST_ERROR = 15, 1e-15
_MOST_TOKENS = 200


def passing(index: Index, classes: list[str], wanted: Filter) -> Flags | None:
    """By row. None unless the filter is simple. `classes` are the labels, by number."""
    if wanted.as_of is not None:
        return None
    keep = np.ones(index.starts[-1], np.bool_) if wanted.where is None else _Where(index, wanted).passing()
    if keep is None or wanted.labels is None:
        return keep
    listed = np.array([name in wanted.labels for name in classes], np.intp)
    for start, part in index.numbered():
        if (name := next((name for name in part.sets if len(part.sketches[name]) == len(part)), None)) is None:
            return None  # only a modality that every row has knows all their classes
        by_position = (part.sets[name].table.summed(listed) > 0).take(part.sets[name]["row_sets"])
        keep[start : start + len(part)] &= by_position.take(part.sketches[name]["positions"])
    return keep


class _Where:
    """A NOT is handed down to the tests, so a row that makes one of them null simply fails it."""

    def __init__(self, index: Index, wanted: Filter) -> None:
        self._index, self._tokens = index, [*_TOKEN.finditer(str(wanted.where))][::-1]
        given = wanted.parameters.values if wanted.parameters else []
        self._named, self._listed = (given, []) if isinstance(given, dict) else ({}, given[::-1])
        self._unused, self._simple = {*self._named}, len(self._tokens) <= _MOST_TOKENS

    def passing(self) -> Flags | None:
        keep = self._joined("or", False)
        return keep if self._simple and not (self._tokens or self._listed or self._unused) else None

    def _takes(self, word: str) -> bool:
        found = self._simple and bool(self._tokens) and (self._tokens[-1]["word"] or "").lower() == word
        return found and bool(self._tokens.pop())

    def _joined(self, word: str, negated: bool) -> Flags:
        keep = self._joined("and", negated) if word == "or" else self._term(negated)
        while self._takes(word):
            more = self._joined("and", negated) if word == "or" else self._term(negated)
            keep = keep | more if (word == "or") != negated else keep & more
        return keep

    def _term(self, negated: bool) -> Flags:
        if self._takes("not"):
            return self._term(not negated)
        if self._takes("("):
            keep = self._joined("or", negated)
            self._simple &= self._takes(")")
            return keep
        found = self._test(self._tokens.pop(), negated) if self._simple and self._tokens else None
        self._simple &= found is not None
        return np.zeros(1, np.bool_) if found is None else found

    def _test(self, token: re.Match[str], negated: bool) -> Flags | None:
        name = (token["name"] or "").lower()
        names = [own for own in self._index.schema.names if own.isascii() and own.lower() == name.strip('"')]
        if not names or name in _keywords() or not str(token["name"]).isascii():
            return None
        column = self._index.table(names)[0]
        if str(column.type) not in _TAKES:
            return None
        if token["null"]:
            return to_flags(column.is_valid()) ^ (negated == bool(token["known"]))
        texts = _VALUES.findall(token.string, token.end("name"), token.end()) or ["true"]
        values = [self._value(text, column) for text in texts]
        if None in values or (token["among"] and column.type == pa.float64()):
            return None
        given = _as_array(values)
        if token["among"]:
            holds = to_flags(pc.is_in(column.cast(given.type), given))
        elif len(values) == 2:
            holds = _compared(column, ">=", given[0]) & _compared(column, "<=", given[1])
        else:
            holds = _compared(column, token["sign"] or "=", given[0])
        holds ^= negated != bool(token["negated"])
        return holds & to_flags(column.is_valid()) if column.null_count else holds

    def _value(self, text: str, column: pa.ChunkedArray) -> Any:
        """As the column's type has it. None if that takes a cast that may differ from DuckDB's."""
        value: Any
        if text == "?":
            value = self._listed.pop() if self._listed else None
        elif text[0] == "$":
            self._unused.discard(text[1:])
            value = self._named.get(text[1:])
        elif text[0] == "'" or text.isalpha():
            value = text[1:-1].replace("''", "'") if text[0] == "'" else text.lower() == "true"
        else:
            value = None if len(text) > 36 else int(text) if text.lstrip("-").isdigit() else float(text)
        if type(value) not in _TAKES[str(column.type)]:
            return None
        if isinstance(value, str):
            return None if re.search("[\ud800-\udfff]", value) else value
        if not abs(value) < 2**63:
            return None
        if type(value) is float and text[0] not in "?$" and sum(map(str.isdigit, text)) > _EXACT_DIGITS:
            low, high = _as_array([value - abs(value) * _CAST_ERROR, value + abs(value) * _CAST_ERROR])
            if not np.array_equal(_compared(column, "<", low), _compared(column, "<=", high)):
                return None
        return float(value) if column.type == pa.float64() else value


def _compared(column: pa.ChunkedArray, sign: str, value: pa.Scalar) -> Flags:
    function, negated = _SIGNS[sign]
    return to_flags(pc.call_function(function, [column, value])) ^ negated


def _as_array(values: list[Any]) -> pa.Array:
    """By its buffers, for the reason that `arrays.py` gives."""
    if isinstance(values[0], str):
        texts = [value.encode() for value in values]
        starts = np.cumsum([0, *map(len, texts)], dtype=np.int32)
        return pa.StringArray.from_buffers(len(texts), pa.py_buffer(starts), pa.py_buffer(b"".join(texts)))
    return (
        to_arrow(np.array(values, np.uint8)).cast(pa.bool_()) if type(values[0]) is bool else to_arrow(np.array(values))
    )


@cache
def _keywords() -> frozenset[str]:
    """Those that need quotes to name a column."""
    with duckdb.connect(config={"threads": 1}) as scratch:
        query = "SELECT keyword_name FROM duckdb_keywords() WHERE keyword_category <> 'unreserved'"
        return frozenset(name for (name,) in scratch.execute(query).fetchall())
