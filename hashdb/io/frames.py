"""Python objects as sources: Arrow tables and readers, pandas, Polars, DuckDB relations, dicts of arrays."""

import json
import os
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import chain, compress, islice
from numbers import Number
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hashdb.arrays import to_arrow, unmasked
from hashdb.errors import InputError, summary
from hashdb.io import relations
from hashdb.io.source import READ_ROWS_OF_PICTURES, SAVED_RANGE, Source, normalize_name
from hashdb.io.types import is_list


def open_frame(frame: Any, name: str | None = None, keep_numbers: Callable[[], Container[str]] = set) -> Source:
    """`keep_numbers` gives the columns whose class numbers must not become names."""
    library = type(frame).__module__.partition(".")[0]
    name = name or f"<{type(frame).__name__}>"
    if library == "polars" and hasattr(frame, "lazy"):
        frame = _from_polars(name, frame)
    elif library == "pandas" and hasattr(frame, "columns"):
        named = [level for level in frame.index.names if level is not None and level not in frame.columns]
        if frame.columns.has_duplicates:
            raise InputError(f"{name}: two columns are called {frame.columns[frame.columns.duplicated()][0]!r}.")
        columns = dict((frame.reset_index(named) if named else frame).items())
        for place, level in enumerate(map(frame.index.get_level_values, range(frame.index.nlevels))):
            if level.name is None and level.dtype.kind not in "iu":
                columns[f"__index_level_{place}__"] = level.astype(str) if level.dtype.kind == "O" else level
        frame = from_columns(name, columns)
    elif library == "datasets":
        frame = _from_datasets(name, frame)
    elif isinstance(frame, duckdb.DuckDBPyRelation):
        with _reading(name):
            frame = relations.for_arrow(name, frame)
    elif isinstance(frame, Mapping):
        frame = from_columns(name, frame)
    if not hasattr(frame, "__arrow_c_stream__") or type(frame).__name__ == "Series":
        raise InputError(
            f"Cannot read a {type(frame).__name__}. Give a path, an Arrow table or reader, a pandas or Polars frame, "
            "a DuckDB relation, or a dict of columns such as {'image': matrix, 'label': labels}."
        )
    rows = getattr(frame, "num_rows", None)

    def batches() -> Iterator[pa.RecordBatch]:
        with _reading(name):
            given = frame.to_reader() if isinstance(frame, pa.Table) else frame
            reader = given if isinstance(given, pa.RecordBatchReader) else pa.RecordBatchReader.from_stream(given)
            if ranges := _saved_ranges(reader.schema):
                # Sorting or filtering a table leaves its schema as it was, and nothing shows that it happened.
                raise InputError(
                    f"{name}: its pandas index {ranges[0][0]!r} is only a range in the schema, which does not follow "
                    "rows that Arrow has moved. Pass the pandas frame or the file itself, or make the table with "
                    "from_pandas(frame, preserve_index=True)."
                )
            yield from (with_class_names(name, batch, keep_numbers) for batch in reader)

    return Source(name, batches(), rows)


@contextmanager
def _reading(name: str, errors: Any = (pa.ArrowException, duckdb.Error, OSError)) -> Iterator[None]:
    try:
        yield
    except errors as error:
        raise InputError(f"{name}: cannot be read: {summary(error)}") from error


def _from_datasets(name: str, dataset: Any) -> pa.RecordBatchReader:
    """Through its own iterator, since its table does not follow a shuffle or a filter."""
    if isinstance(dataset, Mapping):
        raise InputError(f"{name} has the splits {', '.join(map(str, dataset))}. Pass one of them.")
    tables = iter(dataset.with_format("arrow").iter(READ_ROWS_OF_PICTURES))
    first = list(islice(tables, 1))
    schema = first[0].schema if first else pa.schema([])
    schema = schema.with_metadata(dataset.features.arrow_schema.metadata) if dataset.features else schema
    batches = (batch for table in chain(first, tables) for batch in table.to_batches())
    return pa.RecordBatchReader.from_batches(schema, (pa.record_batch(b.columns, schema=schema) for b in batches))


def from_records(given: Any, changes: bool = False) -> Any:
    """One row as a dict, or a list of such, as a table. A dict of columns, or anything else, is given back as it is."""
    if isinstance(given, Mapping):
        sizes = {len(value) if _is_sequence(value) else None for value in given.values()}
        # A lone list of numbers is a vector, since a column of numbers alone could not make an item.
        lone = len(given) == 1 and None not in sizes and isinstance(next(chain(*given.values()), None), Number)
        if None not in sizes and len(sizes) < 2 and (changes or not lone):
            return given
        given = [given]
    if not (isinstance(given, list | tuple) and all(isinstance(row, Mapping) for row in given)):
        return given
    names = dict.fromkeys(name for row in given for name in row)
    if changes and (lacking := [(place, name) for place, row in enumerate(given) for name in names if name not in row]):
        place, name = lacking[0]
        raise InputError(
            f"Row {place} has no {name!r}, and other rows have. Give None to clear it, or update them apart."
        )
    return from_columns("<rows>", {name: [row.get(name) for row in given] for name in names})


def _is_sequence(value: Any) -> bool:
    return (
        hasattr(value, "__len__")
        and not isinstance(value, str | bytes | Mapping | set | frozenset)
        and getattr(value, "ndim", 1) > 0
    )


def _from_polars(name: str, frame: Any) -> pa.Table:
    with _reading(name, Exception):  # Polars is not imported here, so its own errors cannot be named
        frame = frame.lazy().collect()
        if objects := [column for column, kind in frame.schema.items() if kind.is_object()]:
            raise TypeError(f"the column {objects[0]!r} holds Python objects. Convert it, or drop it.")
        return frame.to_arrow()


def with_index(batches: Iterable[pa.RecordBatch], rows: int | None) -> Iterator[pa.RecordBatch]:
    """pandas saves an index of evenly spaced integers in a file's schema alone. A named one becomes a column again."""
    done = 0
    for batch in batches:
        for name, numbers in _saved_ranges(batch.schema):
            if rows not in (None, len(numbers)) or done + len(batch) > len(numbers):
                raise pa.ArrowInvalid(
                    f"its pandas index {name!r} was saved for {len(numbers)} rows, and no longer fits. "
                    "Save the frame with index=True, or call reset_index() first."
                )
            field = pa.field(name, pa.int64(), metadata={SAVED_RANGE: ""})
            batch = batch.append_column(field, pa.array(numbers[done : done + len(batch)], pa.int64()))
        done += len(batch)
        yield batch


def _saved_ranges(schema: pa.Schema) -> list[tuple[str, range]]:
    return [
        (str(index["name"]), range(index["start"], index["stop"], index["step"]))
        for index in (schema.pandas_metadata or {}).get("index_columns", [])
        if isinstance(index, dict) and index["name"] is not None and index["name"] not in schema.names
    ]


def from_columns(name: str, columns: Mapping[Any, Any]) -> pa.Table:
    arrays = {}
    for column, values in columns.items():
        try:
            arrays[str(column)] = _array(values)
        except (pa.ArrowException, OverflowError, TypeError, ValueError) as error:
            raise InputError(f"{name}, column {str(column)!r}: cannot be read as one type: {error}") from error
    if len({len(array) for array in arrays.values()}) > 1:
        lengths = ", ".join(f"{column!r} has {len(array)}" for column, array in arrays.items())
        raise InputError(f"{name}: every column needs the same number of rows, but {lengths}.")
    return pa.table(arrays)


def _array(values: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if not _is_sequence(values := unmasked(values)):
        raise TypeError(f"expected a value for each row, not one {type(values).__name__}")
    if hasattr(values, "__array__") and not hasattr(values, "isna"):
        values = _without_codes(np.asarray(values))
        if values.dtype.names and values.ndim == 1:
            return pa.StructArray.from_arrays([_array(values[name]) for name in values.dtype.names], values.dtype.names)
        if values.ndim > 2 and sum(size != 1 for size in values.shape[1:]) < 2:  # as a pooling layer leaves them
            values = values.reshape(len(values), max(values.shape[1:]))
        if values.ndim == 2 and values.dtype.kind in "biuf":
            flat = pa.array(values.ravel()) if values.dtype.kind == "b" else to_arrow(values)
            return pa.FixedSizeListArray.from_arrays(flat, values.shape[1])
        if values.ndim > 2:
            raise TypeError(f"expected 1 or 2 dimensions, not the shape {values.shape}. Pool or flatten each row")
        values = values.tolist() if values.ndim == 2 else values
    if getattr(values, "dtype", object) == object:  # noqa: E721 - a dtype equals `object` without being it
        values = [_cell(unmasked(cell)) for cell in values]
    try:
        array = pa.array(values, from_pandas=True)
    except OverflowError:
        return _unsigned(values)
    except (pa.ArrowInvalid, pa.ArrowTypeError):
        return _mixed(values)
    if isinstance(values, list) and pa.types.is_temporal(array.type):
        cells = compress(values, array.is_valid().to_pylist())  # which Arrow has made of the first one's kind
        kinds = {(type(cell) is int, isinstance(cell, datetime), not getattr(cell, "tzinfo", None)) for cell in cells}
        if len(kinds) > 1:
            raise TypeError("it mixes dates, times, times with a zone, or numbers. Give one of them throughout")
    return array


def _without_codes(values: Any) -> Any:
    """HDF5's enums as their names, and strings of a fixed width as Python's, since Arrow would end them at a NUL."""
    if names := (values.dtype.metadata or {}).get("enum"):
        if len(stray := np.setdiff1d(values, list(names.values()))):
            raise ValueError(f"its enum has no name for {stray[0]}")
        return np.frompyfunc({number: name for name, number in names.items()}.get, 1, 1)(values)
    if values.dtype.kind == "S" and not is_text(values):
        values = values.astype(bytes_type(values))
    return values.astype(object) if values.dtype.kind in "SUV" and not values.dtype.names else _native(values)


def bytes_type(values: Any) -> str:
    """For an array of bytes that are no text. If most fill its width they are digests, and no NUL is padding."""
    return f"V{values.itemsize}" if 2 * np.sum(np.char.str_len(values) == values.itemsize) >= values.size else "O"


def is_text(values: Any) -> bool:
    """Of an array of bytes: UTF-8, without control characters."""
    text = b" ".join(values.ravel().tolist()).decode(errors="surrogateescape")
    return not re.search("[\0-\x08\x0e-\x1f\udc80-\udcff]", text)


def _unsigned(values: Any) -> pa.Array:
    """Arrow takes every Python integer for a signed one."""
    for kind in (pa.uint64(), pa.list_(pa.uint64())):
        with suppress(pa.ArrowException, OverflowError, TypeError):
            return pa.array(values, kind, from_pandas=True)
    raise OverflowError("no 64-bit type holds all its integers. Give them as strings")


def _native(values: Any) -> Any:
    return values.astype(values.dtype.newbyteorder("="), copy=False)


def _cell(cell: Any) -> Any:
    if isinstance(cell, os.PathLike):
        return os.fspath(cell)
    if isinstance(cell, set | frozenset):
        return sorted(cell, key=str)
    return _native(np.asarray(cell)) if hasattr(cell, "__array__") and np.ndim(cell) else cell


def _mixed(values: Iterable[Any]) -> pa.Array:
    """Cells of several types, such as the labels 3, "cat" and ["cat", "dog"], as text; mixed arrays as doubles."""
    cells = [None if isinstance(cell, float) and np.isnan(cell) else cell for cell in values]
    if all(cell is None or (isinstance(cell, np.ndarray) and cell.dtype.kind in "biuf") for cell in cells):
        return pa.array([cell if cell is None else cell.astype(np.float64) for cell in cells])
    nested = any(isinstance(cell, list | tuple | np.ndarray) for cell in cells)

    def text(cell: Any) -> str | None:
        if not isinstance(cell, str | int | float | np.number | None):
            raise TypeError(f"Arrow has no type for {type(cell).__name__} values, or none that also fits the rest")
        return None if cell is None else str(cell)

    if not nested:
        return pa.array([text(cell) for cell in cells])
    rows = [cell if cell is None or isinstance(cell, list | tuple | np.ndarray) else [cell] for cell in cells]
    return pa.array([None if row is None else [text(cell) for cell in row] for row in rows])


def with_class_names(source: str, batch: pa.RecordBatch, keep_numbers: Callable[[], Container[str]]) -> pa.RecordBatch:
    """Hugging Face datasets keep a class as a number, and its name in the schema."""
    if not (described := (batch.schema.metadata or {}).get(b"huggingface")):
        return batch
    for column, feature in (json.loads(described).get("info", {}).get("features") or {}).items():
        place, names = batch.schema.get_field_index(column), _class_label(feature)
        if names and place >= 0 and normalize_name(column) not in keep_numbers():
            batch = batch.set_column(place, column, class_names(f"{source}, column {column!r}", batch[place], names))
    return batch


def class_names(where: str, numbers: pa.Array, names: list[str], first: int = 0) -> pa.Array:
    """-1 is no class. A column that does not hold integers is given back as it is."""
    if is_list(numbers.type) and pa.types.is_integer(numbers.type.value_type):
        lists = pa.concat_arrays([numbers.cast(pa.list_(pa.int64()))])  # a slice's offsets must start at 0
        return pa.ListArray.from_arrays(lists.offsets, class_names(where, lists.values, names), mask=lists.is_null())
    if not pa.types.is_integer(numbers.type):
        return numbers
    numbers = numbers.cast(pa.int64())
    places = pc.subtract(pc.if_else(pc.equal(numbers, -1), None, numbers), first)
    if len(stray := numbers.filter(pc.or_(pc.less(places, 0), pc.greater_equal(places, len(names))))):
        raise InputError(f"{where}: the class {stray[0]} has no name. The {len(names)} names count from {first}.")
    return pa.array(names, pa.string()).take(places)


def _class_label(feature: Any) -> list[str] | None:
    """Of a ClassLabel, or of a list of them as any release of the library writes it."""
    if isinstance(feature, list):
        return _class_label(feature[0]) if feature else None
    if not isinstance(feature, dict):
        return None
    return feature.get("names") if feature.get("_type") == "ClassLabel" else _class_label(feature.get("feature"))
