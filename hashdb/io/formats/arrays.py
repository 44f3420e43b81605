"""Named arrays as the columns of a table. An array is anything with a shape whose rows can be sliced, in order."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from hashdb.errors import Option
from hashdb.io import class_names, frames
from hashdb.io.formats.unpacking import Unreadable
from hashdb.io.hints import Hints
from hashdb.io.source import READ_ROWS, Batches, first_few, normalize_name
from hashdb.limits import MAX_CLASSES, MAX_WIDTH

#: An array of one of these names, if it is not a column, names the numbers in the labels.
CLASS_NAMES = ("classes", "class_names", "classnames", "label_names", "target_names")
#: No row of a vector or of 0/1 labels has more values, so a wider array is refused before it is read.
WIDEST = max(MAX_WIDTH, MAX_CLASSES)


@dataclass(frozen=True)
class Lazy:
    shape: tuple[int, ...]
    rows: Callable[[slice], Any]

    def __getitem__(self, rows: slice) -> Any:
        return self.rows(rows)


def dense(matrix: Any) -> Lazy:
    """Of a SciPy sparse matrix, a few rows at a time."""
    if matrix.ndim != 2 or matrix.shape[1] > WIDEST:
        raise Unreadable(
            f"its sparse matrix has the shape {matrix.shape}, and a vector takes up to {MAX_WIDTH} values."
        )
    if hasattr(matrix, "check_format"):
        matrix.check_format()
    by_row = matrix.tocsr()
    return Lazy(matrix.shape, lambda rows: by_row[rows].toarray())


def squeezed(array: Any) -> Lazy:
    """Without the axes of length one, but the first."""
    shape = (*array.shape[:1], *(size for size in array.shape[1:] if size != 1))
    return Lazy(shape, lambda rows: np.reshape(array[rows], (-1, *shape[1:]))) if shape != array.shape else array


def row_count(arrays: Mapping[str, Any], hints: Hints) -> int:
    """That of the arrays that have a role, or else of the largest."""
    shaped = {name: array.shape for name, array in arrays.items() if array.shape}
    known = {name: shape[0] for name, shape in shaped.items() if normalize_name(name) in hints.known}
    vectors = {name: shape for name, shape in shaped.items() if len(shape) > 1}
    if vectors and known.keys().isdisjoint(vectors):
        matching = [name for name in vectors if vectors[name][0] in known.values()]
        largest = max(matching or vectors, key=lambda name: math.prod(vectors[name]))
        known[largest] = vectors[largest][0]
    if len(set(known.values())) > 1:
        lengths = ", ".join(f"{name!r} has {rows}" for name, rows in known.items())
        raise Unreadable(f"every column needs the same number of rows, but {lengths}.")
    return max(known.values(), default=max((shape[0] for shape in shaped.values()), default=0))


def only_chosen(arrays: Mapping[str, Any], hints: Hints, notes: list[str]) -> Mapping[str, Any]:
    """A workspace holds matrices of all sorts, so once the user has named the modalities no other becomes one."""
    if hints.modalities.isdisjoint(map(normalize_name, arrays)):
        return arrays
    others = [name for name in arrays if len(arrays[name].shape) > 1 and normalize_name(name) not in hints.known]
    if others:
        notes.append(f"Left out the matrices that no option names: {first_few(others)}.")
    return {name: array for name, array in arrays.items() if name not in others}


def read(source: str, arrays: Mapping[str, Any], hints: Hints, notes: list[str]) -> Batches:
    count = row_count(arrays, hints)
    columns = {name: array for name, array in arrays.items() if array.shape[:1] == (count,)}
    others, names = [name for name in arrays if name not in columns], None
    labels = next((name for name in columns if normalize_name(name) in (hints.label, "labels")), None)
    listing = next((name for name in others if name.lower() in CLASS_NAMES and len(arrays[name].shape) == 1), None)
    if labels and listing and len(columns[labels].shape) == 1 and arrays[listing].shape[0] <= MAX_CLASSES:
        names = list(map(str, _decoded(arrays[listing][:])))
        others.remove(listing)
    if others:
        shapes = first_few(f"{name} {arrays[name].shape}" for name in others)
        notes.append(f"Left out the arrays that do not have {count:,} rows: {shapes}.")
    for name, array in columns.items():
        if math.prod(array.shape[1:]) > WIDEST:
            problem = f"{name!r} has the shape {array.shape}, and a vector takes up to {MAX_WIDTH} values. "
            raise Unreadable(problem, "An item is a row; choose arrays with ", Option("modality"), ".")
    for start in range(0, count, READ_ROWS):
        rows = slice(start, min(start + READ_ROWS, count))
        some = {name: _decoded(array[rows]) for name, array in columns.items()}
        if labels and names:
            some[labels] = class_names.named(f"{source}, array {labels!r}", _whole(some[labels]), names)
        yield from frames.from_columns(source, some).to_batches()


def _decoded(values: Any) -> Any:
    if values.dtype.kind == "S":
        with suppress(UnicodeDecodeError):
            return np.char.decode(values)
    return values


def _whole(numbers: Any) -> pa.Array:
    """MATLAB keeps integers as doubles."""
    array = pa.array(numbers, from_pandas=True)
    return array.cast(pa.int64()) if pa.types.is_floating(array.type) else array
