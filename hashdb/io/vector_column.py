"""A modality's column, or run of columns, as lists of finite float32 values of one width."""

import re
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hashdb.arrays import to_lists
from hashdb.io.printed import packs_numbers
from hashdb.io.types import BadCell, is_list, is_number, is_spark_vector
from hashdb.limits import MAX_WIDTH

VECTORS = pa.list_(pa.float32())
_SPACES = " \t\r\n\N{NO-BREAK SPACE}"
#: As in "0,5; 1,25": something else parts the numbers, so their commas are decimal marks.
_DECIMAL_COMMAS = r"^{0}((,?\s+|\s*[;|]\s*){0})+$".format(r"[-+\x{2212}]?\d+(,\d+)?([eE][-+]?\d+)?")


def as_lists(columns: list[pa.Array]) -> pa.Array:
    """A run of columns becomes one, in which a row that is blank throughout is null. Text is split, not yet parsed."""
    if len(columns) == 1:
        return _one_column(columns[0])
    kinds = {column.type for column in columns}
    common = pa.string() if pa.string() in kinds else pa.float64()
    by_column = pa.concat_arrays([column.cast(common, safe=False) for column in columns])
    places = np.arange(len(by_column)).reshape(len(columns), -1).T
    blank = by_column.is_null().to_numpy(zero_copy_only=False)[places].all(axis=1)
    rows = pa.FixedSizeListArray.from_arrays(by_column.take(places.ravel()), len(columns), mask=pa.array(blank))
    return rows.cast(pa.list_(common))


def _one_column(column: pa.Array) -> pa.Array:
    if pa.types.is_null(column.type):
        return column.cast(VECTORS)
    if pa.types.is_string(column.type):
        return _split(column)
    if is_spark_vector(column.type):
        return _from_spark(column)
    if pa.types.is_binary(column.type):
        problem = "these bytes are raw numbers, and do not say of what type"
        raise BadCell(0, f"{problem}. Save them as lists, as np.frombuffer(cell, np.float32) gives them")
    while is_list(column.type) and is_list(column.type.value_type):
        column = _squeezed(column)
    return column


def _split(texts: pa.Array) -> pa.Array:
    blank = pc.equal(pc.utf8_trim_whitespace(texts), "")
    inside = pc.if_else(blank, None, pc.utf8_rtrim(pc.utf8_ltrim(texts, "[({" + _SPACES), "])}" + _SPACES))
    if not pc.any(pc.match_substring_regex(inside, r"[^,\s]\s+[^,\s]|[;|]|\d,\d+,\s")).as_py():
        return pc.split_pattern(inside, ",")  # the usual form, several times faster
    commas = pc.match_substring_regex(inside, _DECIMAL_COMMAS)
    if pc.any(commas).as_py():
        inside = pc.if_else(commas, pc.replace_substring_regex(inside, r"(\d),(\d)", r"\1.\2"), inside)
    return pc.split_pattern_regex(inside, r"\s*[,;|]\s*|\s+")


def _squeezed(nested: pa.Array) -> pa.Array:
    """Lists of lists, where each row is 1 x d or d x 1, with one level less."""
    inner, counts = nested.flatten(), _lengths(nested)
    starts, sizes = np.r_[0, counts.cumsum()], np.r_[0, _lengths(inner).cumsum()]
    totals = np.diff(sizes[starts])
    if len(flat := np.flatnonzero((counts > 1) & (totals != counts))):
        problem = f"expected a list of numbers, not {counts[flat[0]]} lists"
        raise BadCell(flat[0], f"{problem}. Pool them into one vector, or flatten them")
    return pa.ListArray.from_arrays(sizes[starts].astype(np.int32), inner.flatten(), mask=nested.is_null())


def _from_spark(column: pa.Array) -> pa.Array:
    """Spark ML saves a dense vector as its values, and a sparse one, of type 0, with its size and their places."""
    fields = dict(zip(column.type.names, column.flatten(), strict=True))
    kind, size, places, values = (fields[name] for name in ("type", "size", "indices", "values"))
    sparse = pc.equal(kind, 0).fill_null(False).to_numpy(zero_copy_only=False)
    counts, whose = _lengths(values), pc.list_parent_indices(values).to_numpy()
    widths = np.where(sparse, size.fill_null(0).to_numpy(), counts)
    if len(odd := np.flatnonzero((widths > MAX_WIDTH) | (widths < 0))):
        raise BadCell(odd[0], f"a vector of {widths[odd[0]]} values, and the limit is 1 to {MAX_WIDTH}")
    if len(odd := np.flatnonzero(sparse & (_lengths(places) != counts))):
        raise BadCell(odd[0], "a sparse vector needs an index for each value")
    at = np.arange(len(whose)) - np.searchsorted(whose, whose)
    at[sparse[whose]] = places.filter(sparse).flatten().fill_null(-1).to_numpy()
    if len(odd := np.flatnonzero((at < 0) | (at >= widths[whose]))):
        raise BadCell(whose[odd[0]], f"the index {at[odd[0]]} is outside its sparse vector")
    starts = np.r_[0, widths.cumsum()].astype(np.int32)
    numbers = np.zeros(starts[-1])
    numbers[starts[whose] + at] = _numbers(values.flatten())
    return pa.ListArray.from_arrays(starts, numbers, mask=column.is_null())


def _lengths(lists: pa.Array) -> NDArray[np.int64]:
    return np.asarray(pc.list_value_length(lists).fill_null(0).to_numpy(), np.int64)


def require_all(lists: pa.Array) -> None:
    if lists.null_count:
        raise BadCell(pc.index(lists.is_null(), True).as_py(), "the row has no vector")


def usual_width(lists: pa.Array) -> int | None:
    """The commonest length, or None if no row has a vector."""
    lengths = pc.list_value_length(lists).drop_null() if is_list(lists.type) else []
    return int(pc.mode(lengths)[0]["mode"].as_py()) if len(lengths) else None


def read(lists: pa.Array, width: int | None) -> pa.ListArray:
    """`width` is None only if every row is null."""
    if not is_list(lists.type) or not (
        is_number(lists.type.value_type) or lists.type.value_type in (pa.string(), pa.null())
    ):
        raise BadCell(0, f"expected a list of numbers, not {lists.type}")
    present = lists.is_valid().to_numpy(zero_copy_only=False)
    rows = np.flatnonzero(present)
    if width is None or not len(rows):
        return pa.nulls(len(lists), VECTORS)
    if not 0 < width <= MAX_WIDTH:
        raise BadCell(rows[0], f"a vector of {width} values, and the limit is 1 to {MAX_WIDTH}")
    lengths = pc.list_value_length(lists).drop_null().to_numpy()
    if len(ragged := np.flatnonzero(lengths != width)):
        _refuse_printed(rows[ragged[0]], lists[rows[ragged[0]]].as_py())
        raise BadCell(rows[ragged[0]], f"a vector of {lengths[ragged[0]]} values, where {width} were expected")

    values = lists.flatten()
    given = _numbers(values)
    with np.errstate(over="ignore"):
        numbers = given.astype(np.float32, copy=False)
    if not np.isfinite(numbers).all():
        at = int(np.isfinite(numbers).argmin())
        value = values[at].as_py()
        value = value.strip() if isinstance(value, str) else value
        _refuse_printed(rows[at // width], [value])
        shown = "null" if value is None else "NaN" if value != value else f"{value!r:.40}"
        raise BadCell(rows[at // width], f"value {at % width} of the vector is {shown}, not a finite float32 number")
    return to_lists(numbers.reshape(-1, width), present)


def _refuse_printed(row: int, parts: list[object]) -> None:
    """Each library prints a vector its own way, often without all its digits, so none of those ways is parsed."""
    for part in parts:
        if isinstance(part, str) and (packs_numbers(part) or re.match(r"\s*[A-Za-z_][\w.]*[(\[]", part)):
            form = "packed as base64 or hexadecimal" if packs_numbers(part) else "a printed Python object"
            raise BadCell(
                row,
                f"the vector is {form}, from {part[:24]!r}. Save it as a plain list of numbers, such as [0.5, -1.2], "
                "which tolist() gives",
            )


def _numbers(values: pa.Array) -> NDArray[np.float32] | NDArray[np.float64]:
    """NaN for a null, and for text that is not a number."""
    if pa.types.is_string(values.type):
        values = pc.utf8_trim(values, _SPACES + "\"'")
        with suppress(pa.ArrowInvalid):
            return np.asarray(values.cast(pa.float64()).to_numpy(zero_copy_only=False))
        values = pc.replace_substring(pc.utf8_lower(values), "\N{MINUS SIGN}", "-")
        values = pc.replace_substring(pc.replace_substring(values, "true", "1"), "false", "0")
        values = pc.if_else(pc.match_substring_regex(values, r"^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$"), values, None)
    if values.type != pa.float32():
        values = values.cast(pa.float64(), safe=False)
    return np.asarray(values.to_numpy(zero_copy_only=False))
