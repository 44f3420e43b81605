"""Cells that were read as text. A column gets a type only if no cell in the whole file loses by it."""

import pyarrow as pa
import pyarrow.compute as pc

from hashdb.errors import Option
from hashdb.io.formats.unpacking import Unreadable
from hashdb.io.hints import Hints
from hashdb.io.source import normalize_name

#: Null in any column. The second is how Postgres and MySQL write it.
NULLS = pa.array(["", r"\N"])
#: These say that the value is not known, rather than that there is none.
UNKNOWN = pa.array(["", "NA", "N/A", "n/a", "#N/A"])
#: Null among numbers and dates.
MISSING = pa.concat_arrays([NULLS, UNKNOWN, pa.array(["NULL", "null", "None"])])

# As a program writes a number. "007", "+1555", "12E3" and a long account number stay text.
_DECIMAL = r"(?i)^-?((0|[1-9]\d{{0,14}})(e[-+]\d+|{0}\d*(e[-+]?\d+)?)?|{0}\d+(e[-+]?\d+)?|nan|inf|infinity)$"
_GROUPED = r"^-?(0|[1-9]\d{0,14}|[1-9]\d{0,2}(\.\d{3}){1,4})"
_COMMA_GROUPED = _GROUPED.replace(r"\.", ",")
_MOMENT = r"^\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d+)?)?)?"
#: A column takes the first of these that all its cells match and can be cast to.
KINDS = {
    "integer": (r"^(0|-?[1-9]\d*)$", pa.int64()),
    "grouped": (_GROUPED + "$", pa.int64()),
    "decimal": (_DECIMAL.format(r"\."), pa.float64()),
    "decimal comma": (_DECIMAL.format(","), pa.float64()),
    "grouped decimal comma": (_GROUPED + r"(,\d+)?$", pa.float64()),
    "comma-grouped": (_COMMA_GROUPED + "$", pa.int64()),
    "comma-grouped decimal": (_COMMA_GROUPED + r"(\.\d+)?$", pa.float64()),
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

    def __init__(self, name: str, hints: Hints, delimiter: str | None = ",") -> None:
        self.name, self._delimiter, key = name, delimiter, normalize_name(name)
        self._decimal = hints.format.decimal
        kinds = [kind for kind in KINDS if self._decimal == "." or not kind.startswith("comma")]
        self._kinds = [] if key in hints.text else ["integer"] if key == hints.id else kinds
        self._stored_whole, self._stored_typed = key in hints.stored_integers, key in hints.stored_typed
        self._has_values = self._has_text = self._comma_is_decimal = False
        self._first_point: str | None = None

    def see(self, texts: pa.Array) -> None:
        if not self._has_text:
            nulls = MISSING if self._stored_typed else NULLS
            self._has_text = bool(len(texts)) and not pc.all(pc.is_in(pc.utf8_trim_whitespace(texts), nulls)).as_py()
        if not self._kinds or not len(values := _values(texts).drop_null()):
            return
        self._has_values = True
        if "integer" in self._kinds and pc.max(pc.binary_length(values)).as_py() < 16 and _fits(values, "integer"):
            self._kinds = [kind for kind in self._kinds if KINDS[kind][1] in (pa.int64(), pa.float64())]
            return  # which spares a pass for each other spelling of a number
        self._kinds = [kind for kind in self._kinds if _fits(values, kind)]
        if "integer" in self._kinds:
            return
        if any(kind in self._kinds for kind in _WITH_COMMAS):
            self._comma_is_decimal |= pc.any(pc.match_substring_regex(values, _SURELY_DECIMAL_COMMA)).as_py()
        if "grouped" in self._kinds and not self._first_point:
            self._first_point = next(iter(values.filter(pc.match_substring(values, "."))[:1].to_pylist()), None)

    def decimal_mark(self) -> str | None:
        """The one that its own cells prove."""
        if self._comma_is_decimal and any(kind in self._kinds for kind in _WITH_COMMAS):
            return ","
        return "." if self._kinds[:1] == ["decimal"] and not set(self._kinds) & {*_WITH_COMMAS} else None

    def _mark(self, shown: set[str]) -> str | None:
        """None if nothing settles it. Between commas, a cell such as "1,5" may as well be a list."""
        own, between_commas = self.decimal_mark(), self._delimiter in (",", None)
        if own == "." or (own and not between_commas):
            return own
        if self._decimal or (between_commas and "." in shown):
            return self._decimal or "."
        if "," in shown:
            return None if between_commas or "." in shown else ","
        if self._stored_whole and not shown:
            return "," if self._delimiter == ";" and self._first_point else None
        return "." if shown or self._delimiter == "," else None

    def kind(self, shown: set[str]) -> str | None:
        """None for text. `shown` are the decimal marks that the file's columns prove."""
        mark = self._mark(shown)
        kinds = [kind for kind in self._kinds if mark == "," or kind not in (*_WITH_COMMAS, "grouped")]
        if not mark and kinds[:1] == ["decimal"] and "grouped" in self._kinds and (cell := self._first_point):
            raise Unreadable(
                f"in the column {self.name!r}, {cell} could be {float(cell)} or {cell.replace('.', '')}. Pass ",
                *(Option("decimal", "."), " for the first, or ", Option("decimal", ","), " for the second."),
            )
        return kinds[0] if kinds and self._has_values else None

    def typed(self, texts: pa.Array, kind: str | None) -> pa.Array:
        if not self._has_text:
            return pa.nulls(len(texts))
        return _cast(_values(texts), kind) if kind else pc.if_else(pc.is_in(texts, NULLS), None, texts)


def _values(texts: pa.Array) -> pa.Array:
    trimmed = pc.replace_substring(pc.utf8_trim_whitespace(texts), "\N{MINUS SIGN}", "-")
    return pc.if_else(pc.is_in(trimmed, MISSING), None, trimmed)


def _cast(values: pa.Array, kind: str) -> pa.Array:
    values = pc.replace_substring(values, ",", "") if kind.startswith("comma") else values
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
