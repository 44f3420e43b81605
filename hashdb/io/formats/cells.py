"""Cells that were read as text. A column gets a type only if no cell in the whole file loses by it."""

import pyarrow as pa
import pyarrow.compute as pc

from hashdb.io.hints import Hints
from hashdb.io.source import normalize_name

#: Null in any column. The second is how Postgres and MySQL write it.
NULLS = pa.array(["", r"\N"])
#: Null among numbers and dates.
MISSING = pa.array([*NULLS.to_pylist(), "NA", "N/A", "n/a", "#N/A", "NULL", "null", "None"])

# As a program writes a number. "007", "+1555", "12E3" and a long account number stay text.
_DECIMAL = r"(?i)^-?((0|[1-9]\d{{0,14}})(e[-+]\d+|{0}\d*(e[-+]?\d+)?)?|{0}\d+(e[-+]?\d+)?|nan|inf|infinity)$"
_GROUPED = r"^-?(0|[1-9]\d{0,14}|[1-9]\d{0,2}(\.\d{3}){1,2})"
_MOMENT = r"^\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d+)?)?)?"
#: A column takes the first of these that all its cells match and can be cast to.
KINDS = {
    "integer": (r"^(0|-?[1-9]\d*)$", pa.int64()),
    "grouped": (_GROUPED + "$", pa.int64()),
    "decimal": (_DECIMAL.format(r"\."), pa.float64()),
    "decimal comma": (_DECIMAL.format(","), pa.float64()),
    "grouped decimal comma": (_GROUPED + r"(,\d+)?$", pa.float64()),
    "boolean": (r"(?i)^(true|false)$", pa.bool_()),
    "date": (r"^\d{4}-\d\d-\d\d$", pa.date32()),
    "moment": (_MOMENT + "$", pa.timestamp("us")),
    "zoned moment": (_MOMENT + r"(Z|[-+]\d\d(:?\d\d)?)$", pa.timestamp("us", "UTC")),
}
_WITH_COMMAS = ("decimal comma", "grouped decimal comma")
#: Matches a cell that cannot be a whole number written with a thousands separator, as 1,234 can.
_SURELY_DECIMAL_COMMA = r"^[-+]?(0?,|\d{4,},)|,(\d{0,2}|\d{4,})$|,\d*[eE]|\..*,"


class Column:
    """It must see every cell before it can type any."""

    def __init__(self, name: str, hints: Hints, delimiter: str = ",") -> None:
        self.name, self._delimiter, key = name, delimiter, normalize_name(name)
        kinds = [kind for kind in KINDS if kind not in _WITH_COMMAS or delimiter != ","]
        self._kinds = [] if key in hints.text else ["integer"] if key == hints.id else kinds
        self._stored_whole = key in hints.stored_integers
        self._has_values = self._has_text = self._comma_is_decimal = False
        self._first_point: str | None = None

    def see(self, texts: pa.Array) -> None:
        if not self._has_text:
            self._has_text = bool(len(texts)) and not pc.all(pc.is_in(pc.utf8_trim_whitespace(texts), NULLS)).as_py()
        if not self._kinds or not len(values := _values(texts).drop_null()):
            return
        self._has_values = True
        self._kinds = [kind for kind in self._kinds if _fits(values, kind)]
        if "integer" in self._kinds:
            return
        if any(kind in self._kinds for kind in _WITH_COMMAS):
            self._comma_is_decimal |= pc.any(pc.match_substring_regex(values, _SURELY_DECIMAL_COMMA)).as_py()
        if "grouped" in self._kinds and not self._first_point:
            self._first_point = values.filter(pc.match_substring(values, "."))[0].as_py()

    def decimal_mark(self) -> str | None:
        """The one that its own cells prove."""
        if self._comma_is_decimal and any(kind in self._kinds for kind in _WITH_COMMAS):
            return ","
        return "." if self._kinds == ["decimal"] else None

    def kind(self, marks: frozenset[str | None] = frozenset()) -> str | None:
        """None for text. `marks` are the decimal marks that the file's columns prove."""
        commas = self.decimal_mark() == "," or ("," in marks and "." not in marks)
        grouped = commas or (self._stored_whole and self._delimiter == ";" and "." not in marks)
        allowed = dict.fromkeys(_WITH_COMMAS, commas) | {"grouped": grouped}
        return next((kind for kind in self._kinds if self._has_values and allowed.get(kind, True)), None)

    def doubt(self, marks: frozenset[str | None]) -> str | None:
        """A note, where 1.200 could be either of two numbers."""
        kind, settled = self.kind(marks), "." in marks and "," not in marks
        if not (self._first_point and "grouped" in self._kinds and kind) or settled:
            return None
        if kind == "decimal" and self._delimiter != ";" and not (self._stored_whole or "," in marks):
            return None
        value = _cast(pa.array([self._first_point]), kind)[0]
        return (
            f"In the column {self.name!r}, {self._first_point} was read as {value}, though its point could mark either "
            "thousands or decimals. If that is wrong, save the numbers as 1200 or 1.2."
        )

    def typed(self, texts: pa.Array, kind: str | None) -> pa.Array:
        if not self._has_text:
            return pa.nulls(len(texts))
        return _cast(_values(texts), kind) if kind else pc.if_else(pc.is_in(texts, NULLS), None, texts)


def _values(texts: pa.Array) -> pa.Array:
    trimmed = pc.replace_substring(pc.utf8_trim_whitespace(texts), "\N{MINUS SIGN}", "-")
    return pc.if_else(pc.is_in(trimmed, MISSING), None, trimmed)


def _cast(values: pa.Array, kind: str) -> pa.Array:
    values = pc.replace_substring(values, ".", "") if kind.startswith("grouped") else values
    return (pc.replace_substring(values, ",", ".") if kind in _WITH_COMMAS else values).cast(KINDS[kind][1])


def _fits(values: pa.Array, kind: str) -> bool:
    # The first cell rules out most kinds without a pass over the rest.
    if not all(pc.all(pc.match_substring_regex(some, KINDS[kind][0])).as_py() for some in (values[:1], values)):
        return False
    try:
        _cast(values, kind)
    except pa.ArrowInvalid:
        return False
    return True
