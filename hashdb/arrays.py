"""Between NumPy and Arrow by their buffers.

pyarrow's own conversions import pandas when it is installed, which takes longer than a whole `hashdb query`.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

_arrow_type = cache(pa.from_numpy_dtype)


def to_arrow(numbers: NDArray[Any]) -> pa.Array:
    numbers = np.ascontiguousarray(numbers)
    return pa.Array.from_buffers(_arrow_type(numbers.dtype), numbers.size, [None, pa.py_buffer(numbers)])


def unmasked(values: Any) -> Any:
    """A masked array with None in its masked places, where `np.asarray` would give the numbers under the mask."""
    return values.tolist() if hasattr(values, "filled") and np.ma.is_masked(values) else values


def whole(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if not isinstance(column, pa.ChunkedArray):
        return column
    if column.num_chunks == 1:
        return column.chunk(0)
    return pa.concat_arrays(column.chunks) if column.num_chunks else pa.nulls(0, column.type)


def to_numpy(column: pa.Array | pa.ChunkedArray, dtype: type[np.generic]) -> NDArray[Any]:
    """A read-only view of a column that has this type and no nulls."""
    array = whole(column)
    if not len(array):
        return np.empty(0, dtype)
    return np.frombuffer(array.buffers()[1], dtype)[array.offset : array.offset + len(array)]


def to_flags(column: pa.Array | pa.ChunkedArray) -> NDArray[np.bool_]:
    """A boolean column, in which null is false."""
    array, flags = whole(column), np.ones(len(column), np.bool_)
    for buffer in array.buffers() if len(array) else ():
        if buffer is not None:
            bits = np.unpackbits(np.frombuffer(buffer, np.uint8), count=array.offset + len(array), bitorder="little")
            flags &= bits[array.offset :].view(np.bool_)
    return flags


def to_python(column: pa.ChunkedArray) -> list[Any]:
    """A column with nanoseconds, or a year that Python's dates do not have, is given as DuckDB's text."""
    try:
        return list(column.to_pylist())
    except (ValueError, OverflowError):
        with duckdb.connect() as connection:
            return [text for (text,) in connection.from_arrow(pa.table({"v": column})).select("v::VARCHAR").fetchall()]


def to_matrix(column: pa.Array | pa.ChunkedArray, width: int) -> NDArray[np.float32]:
    """The non-null rows of a column of float32 lists, each `width` long."""
    lists = whole(column)
    offsets = to_numpy(lists.offsets, np.int64 if pa.types.is_large_list(lists.type) else np.int32)
    return to_numpy(lists.values, np.float32)[offsets[0] : offsets[-1]].reshape(-1, width)


def to_lists(matrix: NDArray[Any], present: NDArray[np.bool_] | None = None) -> pa.ListArray:
    """A list for each row of `matrix`, with nulls between them where `present` is false."""
    present = np.ones(len(matrix), np.bool_) if present is None else present
    offsets = np.concatenate([[0], np.cumsum(present)]) * matrix.shape[1]
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), to_arrow(matrix), mask=pa.array(~present))


def in_local_zone(given: pa.Schema, types: Mapping[str, str]) -> pa.Schema:
    """DuckDB gives a zoned timestamp in the zone of the process that asks, which need not be the one that saved it."""
    for name, kind in types.items():
        if "TIME ZONE" in kind:
            with duckdb.connect() as scratch:
                local = scratch.sql("SELECT NULL").select(duckdb.ConstantExpression(None).cast(scratch.sqltype(kind)))
                given = given.set(given.get_field_index(name), pa.field(name, local.to_arrow_table()[0].type))
    return given
