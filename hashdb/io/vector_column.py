"""A modality's column, or run of columns, as lists of finite float32 values of one width."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hashdb.arrays import to_lists
from hashdb.io.types import BadCell, is_list, is_number
from hashdb.limits import MAX_WIDTH

VECTORS = pa.list_(pa.float32())


def as_lists(columns: list[pa.Array]) -> pa.Array:
    """A run of columns becomes one, in which a row that is blank throughout is null. Text is split, not yet parsed."""
    if len(columns) == 1 and pa.types.is_null(columns[0].type):
        return columns[0].cast(VECTORS)
    if len(columns) == 1 and pa.types.is_string(columns[0].type):
        inside = pc.replace_substring_regex(columns[0], r"^\s*[\[({]?\s*|\s*[\])}]?\s*$", "")
        blank = pc.equal(pc.utf8_trim_whitespace(columns[0]), "")
        return pc.split_pattern_regex(pc.if_else(blank, None, inside), r"\s*,\s*|\s+")
    if len(columns) == 1:
        return columns[0]
    kinds = {column.type for column in columns}
    common = pa.string() if pa.string() in kinds else pa.float64()
    by_column = pa.concat_arrays([column.cast(common, safe=False) for column in columns])
    places = np.arange(len(by_column)).reshape(len(columns), -1).T
    blank = by_column.is_null().to_numpy(zero_copy_only=False)[places].all(axis=1)
    rows = pa.FixedSizeListArray.from_arrays(by_column.take(places.ravel()), len(columns), mask=pa.array(blank))
    return rows.cast(pa.list_(common))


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
        raise BadCell(rows[ragged[0]], f"a vector of {lengths[ragged[0]]} values, where {width} were expected")

    values = lists.flatten()
    given = _numbers(values)
    with np.errstate(over="ignore"):
        numbers = given.astype(np.float32, copy=False)
    if not np.isfinite(numbers).all():
        at = int(np.isfinite(numbers).argmin())
        value = values[at].as_py()
        shown = "null" if value is None else "NaN" if value != value else repr(value)
        raise BadCell(rows[at // width], f"value {at % width} of the vector is {shown}, not a finite float32 number")
    return to_lists(numbers.reshape(-1, width), present)


def _numbers(values: pa.Array) -> NDArray[np.float32] | NDArray[np.float64]:
    """NaN for a null, and for text that is not a number."""
    if pa.types.is_string(values.type):
        values = pc.utf8_lower(pc.utf8_trim_whitespace(values))
        values = pc.replace_substring(pc.replace_substring(values, "true", "1"), "false", "0")
        values = pc.if_else(pc.match_substring_regex(values, r"^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$"), values, None)
    if values.type != pa.float32():
        values = values.cast(pa.float64(), safe=False)
    return np.asarray(values.to_numpy(zero_copy_only=False))
