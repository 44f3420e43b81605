"""Arrow has many spellings of each type. This reduces them to one, tells what a column holds, and opens structs."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from hashdb.io.source import normalize_name


class BadCell(Exception):
    """A row of one column of one batch is wrong. Whoever knows the file and the column turns it into an error."""

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(problem)
        self.row = int(row)


def is_list(kind: pa.DataType) -> bool:
    return isinstance(
        kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType | pa.ListViewType | pa.LargeListViewType
    )


def is_number(kind: pa.DataType) -> bool:
    checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)
    return any(check(kind) for check in checks)


def is_numbers(kind: pa.DataType) -> bool:
    return is_list(kind) and is_number(kind.value_type)


def mostly(column: pa.Array, pattern: str) -> bool:
    """Whether half or more of a text column's first few values match."""
    return pa.types.is_string(column.type) and mostly_true(column, re.compile(pattern).search)


def mostly_true(column: pa.Array, test: Callable[[Any], object]) -> bool:
    values = column.drop_null()[:16].to_pylist()
    return 2 * sum(bool(test(value)) for value in values) >= max(len(values), 1)


def blank_as_null(column: pa.Array) -> pa.Array:
    if not pa.types.is_string(column.type):
        return column
    return pc.if_else(pc.equal(pc.utf8_trim_whitespace(column), ""), None, column)


def is_spark_vector(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.StructType) and set(kind.names) == {"type", "size", "indices", "values"}


def plain(column: pa.Array) -> pa.Array:
    """The same values without dictionaries, views, 64-bit offsets, fixed sizes or half floats."""
    if isinstance(column.type, pa.UuidType):
        return pa.array([value and str(value) for value in column.to_pylist()], pa.string())
    if isinstance(column, pa.ExtensionArray):
        if column.type.extension_name == "pandas.period":
            raise pa.ArrowNotImplementedError("convert it to timestamps or strings")
        if column.type.extension_name not in ("arrow.bool8", "arrow.opaque"):
            return plain(column.storage)
    if isinstance(column, pa.DictionaryArray):
        return plain(column.dictionary).take(column.indices)
    if isinstance(column, pa.ListViewArray | pa.LargeListViewArray):
        column = pa.array(column.to_pylist(), pa.list_(column.type.value_type))
    return column if pa.types.is_null(column.type) else column.cast(_plain_type(column.type))


def _plain_type(kind: pa.DataType) -> pa.DataType:
    extension = getattr(kind, "extension_name", None)
    if extension == "arrow.opaque":
        raise pa.ArrowNotImplementedError("only the system that made it knows its meaning, so cast it there, to text")
    if extension in ("arrow.bool8", "arrow.json"):
        return pa.bool_() if extension == "arrow.bool8" else pa.string()
    if pa.types.is_dictionary(kind):
        return _plain_type(kind.value_type)
    if is_list(kind):
        return pa.list_(_plain_type(kind.value_type))
    if pa.types.is_decimal256(kind) or (pa.types.is_struct(kind) and not kind.num_fields):
        raise pa.ArrowNotImplementedError("DuckDB cannot store it")
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _plain_type(field.type)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(_plain_type(kind.key_type), _plain_type(kind.item_type))
    # DuckDB 1.4 cannot open a file with zoned nanoseconds in it. The cast fails if it would lose any.
    if pa.types.is_timestamp(kind) and kind.tz and kind.unit == "ns":
        return pa.timestamp("us", kind.tz)
    same = {
        pa.duration("ns"): pa.duration("us"),
        pa.null(): pa.string(),  # inside a list or a struct, where older DuckDB releases have no such type
        pa.large_string(): pa.string(),
        pa.string_view(): pa.string(),
        pa.large_binary(): pa.binary(),
        pa.binary_view(): pa.binary(),
        pa.float16(): pa.float32(),
    }
    return same.get(kind, kind)


def lifted(batch: pa.RecordBatch, paths: Iterable[str]) -> pa.RecordBatch:
    """A field inside a struct, named as in `payload.label`, becomes a column of its own.

    The struct keeps its other fields, and goes if it has none. A path that leads nowhere is passed over.
    """
    for path in paths:
        names = list(map(normalize_name, batch.schema.names))
        root, *inner = normalize_name(path).split(".")
        if root in names and normalize_name(path) not in names:
            place = names.index(root)
            if parts := _split(batch[place], inner):
                value, rest = parts
                batch, title = batch.append_column(path, value), batch.schema.names[place]
                batch = batch.remove_column(place) if rest is None else batch.set_column(place, title, rest)
    return batch


def _split(struct: pa.Array, path: list[str]) -> tuple[pa.Array, pa.Array | None] | None:
    if not path:
        return struct, None
    if not pa.types.is_struct(struct.type):
        return None
    fields = dict(zip(struct.type.names, struct.flatten(), strict=True))
    name = next((name for name in fields if normalize_name(name) == path[0]), None)
    if name is None or not (parts := _split(fields[name], path[1:])):
        return None
    fields = {key: values for key, values in (fields | {name: parts[1]}).items() if values is not None}
    rest = pa.StructArray.from_arrays(list(fields.values()), list(fields), mask=struct.is_null()) if fields else None
    return parts[0], rest


def dotted_names(fields: Iterable[pa.Field]) -> Iterator[str]:
    for field in fields:
        if pa.types.is_struct(field.type):
            yield from (f"{field.name}.{inner}" for inner in dotted_names(field.type))
        else:
            yield field.name
