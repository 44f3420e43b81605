"""An id column as 64-bit integers or strings, exactly as given."""

import hashlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hashdb.arrays import to_numpy
from hashdb.io.types import BadCell, is_number
from hashdb.schema import INT64, as_integer


def read(column: pa.Array) -> pa.Array:
    if column.null_count:
        raise BadCell(pc.index(column.is_null(), True).as_py(), "the id is missing")
    if pa.types.is_string(column.type):
        if (blank := pc.index(pc.utf8_trim_whitespace(column), "").as_py()) >= 0:
            raise BadCell(blank, "the id is blank")
        return column
    if not is_number(column.type) or pa.types.is_boolean(column.type):
        raise BadCell(0, f"an id must be an integer or a string, not {column.type}")
    if pa.types.is_signed_integer(column.type):
        return column.cast(pa.int64())
    # A float this large may already have been rounded from the id that was meant.
    exact = 2 ** (53 if column.type == pa.float64() else 24) if pa.types.is_floating(column.type) else None
    values = column.to_pylist()
    for row, value in enumerate(values):
        if value % 1 != 0 if exact else value != int(value):
            raise BadCell(row, f"the id {value} is not a whole number. Save the ids as integers or strings")
        if exact and abs(value) >= exact:
            raise BadCell(row, f"the id {value} is too large for a float to hold exactly. Save the ids as strings")
        if int(value) not in INT64:
            raise BadCell(row, f"the id {value} is past the signed 64-bit range. Save the ids as strings")
    return pa.array(map(int, values), pa.int64())


def from_text(ids: pa.Array) -> pa.Array:
    """As integers, if each is one that was quoted, padded, or written by a spreadsheet as 7.0."""
    digits = pc.replace_substring_regex(pc.utf8_trim_whitespace(ids), r"^(-?\d{1,15})\.0+$", r"\1")
    for row, text in enumerate(digits.to_pylist()):
        if as_integer(text) is None:
            raise BadCell(row, f"the id is {ids[row].as_py()!r}, but this store's ids are integers")
    return digits.cast(pa.int64())


def keys(ids: pa.Array) -> NDArray[np.uint64]:
    """A hash of each id that is the same in every process and release."""
    if pa.types.is_string(ids.type):
        digests = (hashlib.blake2b(text.encode(), digest_size=8).digest() for text in ids.to_pylist())
        return np.frombuffer(b"".join(digests), "<u8")
    # SplitMix64
    mixed = to_numpy(ids, np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ mixed >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ mixed >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(mixed ^ mixed >> np.uint64(31))
