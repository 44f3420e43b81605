"""CSV and TSV. Cells are read as text, and a column gets a type only if no cell in the whole file loses by it."""

import csv
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from hashdb.io.source import Verbatim, normalize_name

DELIMITERS = ",;\t|"
MISSING = pa.array(["", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "None"])

# As a program writes a number. "007", "+1555", "12E3" and a long account number stay text.
_DECIMAL = r"(?i)^-?((0|[1-9]\d{{0,14}})(e[-+]\d+|{0}\d*(e[-+]?\d+)?)?|{0}\d+(e[-+]?\d+)?|nan|inf|infinity)$"
_MOMENT = r"^\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d+)?)?)?"
#: A column takes the first of these that all its cells match and can be cast to.
KINDS = {
    "integer": (r"^(0|-?[1-9]\d*)$", pa.int64()),
    "decimal": (_DECIMAL.format(r"\."), pa.float64()),
    "decimal comma": (_DECIMAL.format(","), pa.float64()),
    "boolean": (r"(?i)^(true|false)$", pa.bool_()),
    "date": (r"^\d{4}-\d\d-\d\d$", pa.date32()),
    "moment": (_MOMENT + "$", pa.timestamp("us")),
    "zoned moment": (_MOMENT + r"(Z|[-+]\d\d(:?\d\d)?)$", pa.timestamp("us", "UTC")),
}
#: Matches a cell that cannot be a whole number written with a thousands separator, as 1,234 can.
_SURELY_DECIMAL_COMMA = r"^[-+]?(0?,|\d{4,},)|,(\d{0,2}|\d{4,})$|,\d*[eE]"


def read(path: Path, verbatim: Verbatim) -> Iterator[pa.RecordBatch]:
    skip, delimiter, names = _header(path)
    if not names:
        return
    # A space after every delimiter in the header is the file's style, and no part of its values.
    padded = len(names) > 1 and all(name.startswith(" ") for name in names[1:])
    names = [name.strip(' "') for name in names]

    def cells() -> Iterator[pa.RecordBatch]:
        places = [str(place) for place in range(len(names))]
        with pa.OSFile(str(path)) as file:
            for batch in pyarrow.csv.open_csv(
                file,
                pyarrow.csv.ReadOptions(column_names=places, skip_rows=skip, block_size=1 << 24, use_threads=False),
                pyarrow.csv.ParseOptions(
                    delimiter=delimiter, newlines_in_values=True, invalid_row_handler=_skip_if_blank
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(places, pa.string())),
            ):
                joined = pc.binary_join_element_wise(*batch.columns, "")
                yield batch.filter(pc.not_equal(pc.utf8_trim_whitespace(joined), ""))

    columns = [_Column(_kinds(normalize_name(name), verbatim, delimiter), padded) for name in names]
    for batch in cells():
        for column, texts in zip(columns, batch.columns, strict=True):
            column.see(texts)
    for batch in cells():
        yield pa.record_batch(
            [column.typed(texts) for column, texts in zip(columns, batch.columns, strict=True)], names
        )


def _header(path: Path) -> tuple[int, str, list[str]]:
    """How many lines end with the header, the delimiter that splits it most, and the names in it."""
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            if line.strip().strip(DELIMITERS) and not line.startswith("sep="):
                splits = {mark: next(csv.reader([line], delimiter=mark)) for mark in DELIMITERS}
                delimiter = max(splits, key=lambda mark: len(splits[mark]))
                return number, delimiter, splits[delimiter]
    return 0, "", []


def _skip_if_blank(row: pyarrow.csv.InvalidRow) -> str:
    return "error" if row.text.strip().strip(DELIMITERS) else "skip"


def _kinds(name: str, verbatim: Verbatim, delimiter: str) -> list[str]:
    if name in verbatim.text:
        return []
    return (
        ["integer"] if name == verbatim.id else [kind for kind in KINDS if kind != "decimal comma" or delimiter != ","]
    )


class _Column:
    def __init__(self, kinds: list[str], padded: bool) -> None:
        self._kinds, self._padded = kinds, padded
        self._has_values = self._has_text = self._comma_is_decimal = False

    def see(self, texts: pa.Array) -> None:
        self._has_text |= bool(pc.any(pc.not_equal(pc.utf8_trim_whitespace(texts), "")).as_py())
        if not self._kinds or not len(values := _values(texts).drop_null()):
            return
        self._has_values = True
        self._kinds = [kind for kind in self._kinds if _fits(values, kind)]
        if "decimal comma" in self._kinds:
            self._comma_is_decimal |= pc.any(pc.match_substring_regex(values, _SURELY_DECIMAL_COMMA)).as_py()

    def typed(self, texts: pa.Array) -> pa.Array:
        if not self._has_text:
            return pa.nulls(len(texts))
        kinds = [kind for kind in self._kinds if kind != "decimal comma" or self._comma_is_decimal]
        if kinds and self._has_values:
            return _cast(_values(texts), kinds[0])
        texts = pc.utf8_ltrim(texts, " ") if self._padded else texts
        return pc.if_else(pc.equal(texts, ""), None, texts)


def _values(texts: pa.Array) -> pa.Array:
    trimmed = pc.utf8_trim_whitespace(texts)
    return pc.if_else(pc.is_in(trimmed, MISSING), None, trimmed)


def _cast(values: pa.Array, kind: str) -> pa.Array:
    return (pc.replace_substring(values, ",", ".") if kind == "decimal comma" else values).cast(KINDS[kind][1])


def _fits(values: pa.Array, kind: str) -> bool:
    # The first cell rules out most kinds without a pass over the rest.
    if not all(pc.all(pc.match_substring_regex(some, KINDS[kind][0])).as_py() for some in (values[:1], values)):
        return False
    try:
        _cast(values, kind)
    except pa.ArrowInvalid:
        return False
    return True
