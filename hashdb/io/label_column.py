"""A label column, in any of its forms, as a list of distinct strings a row."""

import ast
import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hashdb.io.types import BadCell, is_list, is_number, is_numbers
from hashdb.limits import MAX_LABELS_A_ROW
from hashdb.schema import normalize_label

LABELS = pa.list_(pa.string())
#: An element of a list as JSON, Python, NumPy or DuckDB writes it into a cell.
_ELEMENT = re.compile(r"""\s*("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[^,]+)[\s,]*""")
#: Curly brackets are Postgres's. Round ones make a list only around quoted strings, as Python writes a tuple.
_OPENS = r"""([\[{]|\((['"]|np\.))"""
_NUMBER = r"-?\d+(\.\d*)?"


def read(column: pa.Array, multi_hot: bool) -> pa.ListArray:
    """`multi_hot` means that a list of numbers is a 0/1 row, whose classes are named by position."""
    if pa.types.is_null(column.type):
        column = column.cast(LABELS)
    values = column.flatten() if is_list(column.type) else column
    rows = np.arange(len(column))
    if is_list(column.type):
        rows = np.repeat(rows, pc.list_value_length(column).fill_null(0).to_numpy())
    if multi_hot and is_numbers(column.type):
        widths = np.bincount(rows, minlength=len(column))
        if len(odd := np.flatnonzero((widths > 0) & (widths != max(widths.max(), 2)))):
            problem = f"a multi-hot row of {widths[odd[0]]} values. This store reads a list of numbers as a 0/1 row"
            raise BadCell(odd[0], f"{problem}, with a value for every class. Give the names of classes as strings")
        hot = values.cast(pa.float64()).to_numpy(zero_copy_only=False)
        if len(wrong := np.flatnonzero((hot != 0) & (hot != 1))):
            raise BadCell(rows[wrong[0]], f"a multi-hot row holds only 0 and 1, not {values[wrong[0]]}")
        positions = np.arange(len(rows)) - np.searchsorted(rows, rows)
        values, rows = pa.array(positions[hot == 1]), rows[hot == 1]
    if not (is_number(values.type) or values.type in (pa.string(), pa.binary(), pa.null())):
        raise BadCell(0, f"a label must be a string, a number or a list of either, not {column.type}")

    if values.type == pa.float32() or not is_number(values.type):
        values = values.cast(pa.string())
    encoded = values.dictionary_encode(null_encoding="encode")
    named = pa.array(
        [normalize_label(value) for value in encoded.dictionary.to_pylist()], pa.string()
    ).dictionary_encode()
    classes = named.indices.fill_null(-1).to_numpy()[encoded.indices.to_numpy()]
    first = np.sort(np.unique(rows * (len(named) + 1) + classes + 1, return_index=True)[1])
    first = first[classes[first] >= 0]
    counts = np.bincount(rows[first], minlength=len(column))
    if counts.max() > MAX_LABELS_A_ROW:
        raise BadCell(int(counts.argmax()), f"{counts.max()} labels, and the limit is {MAX_LABELS_A_ROW} a row")
    return pa.ListArray.from_arrays(np.r_[0, counts.cumsum()].astype(np.int32), named.dictionary.take(classes[first]))


def looks_multi_hot(column: pa.Array) -> bool:
    """Lists of one length that hold only 0 and 1."""
    if not is_numbers(column.type):
        return False
    lengths = pc.unique(pc.list_value_length(column.drop_null())).to_pylist()
    return len(lengths) == 1 and lengths[0] > 1 and set(pc.unique(column.flatten()).to_pylist()) <= {0, 1}


def from_text(column: pa.Array) -> pa.Array:
    """Cells of a format without types, where one in square brackets is a list."""
    if not pa.types.is_string(column.type) or not pc.any(pc.match_substring_regex(column, rf"^\s*{_OPENS}")).as_py():
        return column
    encoded = column.dictionary_encode()
    cells = [_elements(cell.strip()) for cell in encoded.dictionary.to_pylist()]
    lists = pa.array(cells, LABELS).take(encoded.indices)
    bits = {element for cell in cells for element in cell} <= {"0", "1", "0.", "1.", "0.0", "1.0"}
    return lists.cast(pa.list_(pa.float64())) if bits else lists


def _elements(cell: str) -> list[str | None]:
    if not re.fullmatch(rf"{_OPENS}.*[\])}}]", cell, re.S):
        return [cell]
    inside = re.sub(r"""np\.\w+\(('[^']*'|"[^"]*"|[^)]*)\)""", r"\1", cell[1:-1]).strip()
    if re.fullmatch(rf"{_NUMBER}(\s+{_NUMBER})*", inside):
        return [number.rstrip(".") for number in inside.split()]
    return [_unquoted(element.strip()) for element in _ELEMENT.findall(inside)]


def _unquoted(element: str) -> str | None:
    if element in ("null", "NULL", "None"):
        return None
    if not element.startswith(("'", '"')):
        return element
    try:
        return str(ast.literal_eval(element) if element.startswith("'") else json.loads(element))
    except (ValueError, SyntaxError):
        return element
