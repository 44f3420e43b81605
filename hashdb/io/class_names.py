"""Hugging Face datasets keep a class as a number, and its name in the schema."""

import json
from collections.abc import Container
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from hashdb.errors import InputError
from hashdb.io.source import normalize_name
from hashdb.io.types import is_list


def restored(source: str, batch: pa.RecordBatch, keep_numbers: Container[str]) -> pa.RecordBatch:
    """With each ClassLabel column as its names."""
    if not (described := (batch.schema.metadata or {}).get(b"huggingface")):
        return batch
    for column, feature in (json.loads(described).get("info", {}).get("features") or {}).items():
        place, names = batch.schema.get_field_index(column), _names(feature)
        if names and place >= 0 and normalize_name(column) not in keep_numbers:
            batch = batch.set_column(place, column, named(f"{source}, column {column!r}", batch[place], names))
    return batch


def named(where: str, numbers: pa.Array, names: list[str]) -> pa.Array:
    """-1 is no class. A column that does not hold integers is given back as it is."""
    if is_list(numbers.type) and pa.types.is_integer(numbers.type.value_type):
        lists = pa.concat_arrays([numbers.cast(pa.list_(pa.int64()))])  # a slice's offsets must start at 0
        return pa.ListArray.from_arrays(lists.offsets, named(where, lists.values, names), mask=lists.is_null())
    if not pa.types.is_integer(numbers.type):
        return numbers
    numbers = numbers.cast(pa.int64())
    if len(stray := numbers.filter(pc.or_(pc.less(numbers, -1), pc.greater_equal(numbers, len(names))))):
        raise InputError(f"{where}: the class {stray[0]} has no name. The {len(names)} names count from 0.")
    return pa.array(names, pa.string()).take(pc.if_else(pc.equal(numbers, -1), None, numbers))


def _names(feature: Any) -> list[str] | None:
    """Of a ClassLabel, or of a list of them as any release of the library writes it."""
    if isinstance(feature, list):
        return _names(feature[0]) if feature else None
    if not isinstance(feature, dict):
        return None
    return feature.get("names") if feature.get("_type") == "ClassLabel" else _names(feature.get("feature"))
