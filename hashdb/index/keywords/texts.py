"""The text in an item's metadata, however deep in lists, structs, maps or JSON it lies."""

import json
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hashdb.arrays import to_arrow, to_flags, to_numpy, whole
from hashdb.index.segment import NO_ROWS, Rows


def text_fields(schema: pa.Schema) -> list[pa.Field]:
    return [field for field in schema if field.name not in ("id", "labels") and _has_text(field.type)]


def texts(table: pa.Table) -> tuple[pa.Array, Rows]:
    """Every string, in order of rows, and the row of each."""
    found = [own for column in table.columns for own in _strings(whole(column), np.arange(len(table)))]
    strings = whole(pa.chunked_array([own for own, _ in found], pa.large_string()))
    rows = np.concatenate([NO_ROWS, *(own for _, own in found)])
    order = np.argsort(rows, kind="stable")
    return strings.take(to_arrow(order)), rows[order]


def _has_text(kind: pa.DataType) -> bool:
    return _is_string(kind) or any(_has_text(kind.field(place).type) for place in range(kind.num_fields))


def _is_string(kind: pa.DataType) -> bool:
    return (kind.value_type if pa.types.is_dictionary(kind) else kind) in (pa.string(), pa.large_string())


def _strings(column: pa.Array, rows: Rows) -> Iterator[tuple[pa.Array, Rows]]:
    kind = column.type
    if _is_string(kind):
        strings = column.cast(pa.large_string())
        is_object = pc.starts_with(strings, "{")
        yield strings.filter(is_plain := pc.invert(is_object)), rows[to_flags(is_plain)]
        if is_object.true_count:
            values = [_json_values(cell) for cell in strings.filter(is_object).to_pylist()]
            parents = np.repeat(rows[to_flags(is_object)], [*map(len, values)])
            yield pa.array(chain.from_iterable(values), pa.large_string()), parents
    elif pa.types.is_struct(kind):
        for member in column.flatten():
            yield from _strings(member, rows)
    elif _has_text(kind) and not pa.types.is_union(kind):
        lists = column.cast(pa.list_(kind.field(0)))
        filled = to_flags(lists.is_valid())
        elements, parents = lists.flatten(), np.repeat(rows, np.diff(to_numpy(lists.offsets, np.int32)) * filled)
        yield from _strings(elements.field(1) if pa.types.is_map(kind) else elements, parents)


def _json_values(cell: str) -> list[bytes]:
    """The names in a JSON object are no more its words than a struct's are."""
    try:
        return [*_values(json.loads(cell, parse_int=str, parse_float=str))]
    except (ValueError, RecursionError):
        return [cell.encode()]


def _values(parsed: Any) -> Iterator[bytes]:
    if isinstance(parsed, str):
        yield parsed.encode(errors="replace")  # JSON can escape half of a surrogate pair
    elif isinstance(parsed, dict | list):
        for inner in parsed.values() if isinstance(parsed, dict) else parsed:
            yield from _values(inner)
