"""A field inside a struct, named as in `payload.label`, becomes a column of its own."""

from collections.abc import Iterable, Iterator

import pyarrow as pa

from hashdb.io.source import normalize_name


def lifted(batch: pa.RecordBatch, paths: Iterable[str]) -> pa.RecordBatch:
    """The struct keeps its other fields, and goes if it has none. A path that leads nowhere is passed over."""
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
