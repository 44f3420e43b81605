"""The values of each role, checked: ids exactly as given, labels as lists of distinct strings, and vectors as lists
of finite float32 values of one width."""

import ast
import hashlib
import json
import re
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hashdb.arrays import to_lists, to_numpy
from hashdb.io.types import BadCell, blank_as_null, is_list, is_number, is_numbers, is_spark_vector
from hashdb.io.vector_text import packs_numbers
from hashdb.limits import MAX_LABELS_A_ROW, MAX_WIDTH
from hashdb.schema import INT64, as_integer, normalize_label

LABELS = pa.list_(pa.string())
#: An element of a list as JSON, Python, NumPy or DuckDB writes it into a cell.
_ELEMENT = re.compile(r"""\s*("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[^,]+)[\s,]*""")
#: Curly brackets are Postgres's. Round ones make a list only around quoted strings, as Python writes a tuple.
_OPENS = r"""([\[{]|\((['"]|np\.))"""
_NUMBER = r"-?\d+(\.\d*)?"
VECTORS = pa.list_(pa.float32())
_SPACES = " \t\r\n\N{NO-BREAK SPACE}"
#: As in "0,5; 1,25": something else parts the numbers, so their commas are decimal marks.
_DECIMAL_COMMAS = r"^{0}((,?\s+|\s*[;|]\s*){0})+$".format(r"[-+\x{2212}]?\d+(,\d+)?([eE][-+]?\d+)?")


def read_ids(column: pa.Array) -> pa.Array:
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


def ids_from_text(ids: pa.Array) -> pa.Array:
    """As integers, if each is one that was quoted, padded, or written by a spreadsheet as 7.0."""
    digits = pc.replace_substring_regex(pc.utf8_trim_whitespace(ids), r"^(-?\d{1,15})\.0+$", r"\1")
    for row, text in enumerate(digits.to_pylist()):
        if as_integer(text) is None:
            raise BadCell(row, f"the id is {ids[row].as_py()!r}, but this store's ids are integers")
    return digits.cast(pa.int64())


def id_keys(ids: pa.Array) -> NDArray[np.uint64]:
    """A hash of each id that is the same in every process and release."""
    if pa.types.is_string(ids.type):
        digests = (hashlib.blake2b(text.encode(), digest_size=8).digest() for text in ids.to_pylist())
        return np.frombuffer(b"".join(digests), "<u8")
    # SplitMix64
    mixed = to_numpy(ids, np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ mixed >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ mixed >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(mixed ^ mixed >> np.uint64(31))


def read_labels(column: pa.Array, multi_hot: bool) -> pa.ListArray:
    """`multi_hot` means that a list of numbers is a 0/1 row, whose classes are named by position."""
    if pa.types.is_null(column.type):
        column = column.cast(LABELS)
    values = column.flatten() if is_list(column.type) else column
    rows = np.repeat(np.arange(len(column)), _lengths(column) if is_list(column.type) else 1)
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


def labels_from_text(column: pa.Array) -> pa.Array:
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


def as_lists(columns: list[pa.Array]) -> pa.Array:
    """A run of columns becomes one, in which a row that is blank throughout is null. Text is split, not yet parsed."""
    if len(columns) == 1:
        return _one_column(columns[0])
    kinds = {column.type for column in columns}
    common = pa.string() if pa.string() in kinds else pa.float64()
    by_column = pa.concat_arrays([column.cast(common, safe=False) for column in columns])
    places = np.arange(len(by_column)).reshape(len(columns), -1).T
    blank = by_column.is_null().to_numpy(zero_copy_only=False)[places].all(axis=1)
    rows = pa.FixedSizeListArray.from_arrays(by_column.take(places.ravel()), len(columns), mask=pa.array(blank))
    return rows.cast(pa.list_(common))


def _one_column(column: pa.Array) -> pa.Array:
    if pa.types.is_null(column.type):
        return column.cast(VECTORS)
    if pa.types.is_string(column.type):
        return _split(column)
    if is_spark_vector(column.type):
        return _from_spark(column)
    if pa.types.is_binary(column.type):
        problem = "these bytes are raw numbers, and do not say of what type"
        raise BadCell(0, f"{problem}. Save them as lists, as np.frombuffer(cell, np.float32) gives them")
    while is_list(column.type) and is_list(column.type.value_type):
        column = _squeezed(column)
    return column


def _split(texts: pa.Array) -> pa.Array:
    inside = pc.utf8_rtrim(pc.utf8_ltrim(blank_as_null(texts), "[({" + _SPACES), "])}" + _SPACES)
    if not pc.any(pc.match_substring_regex(inside, r"[^,\s]\s+[^,\s]|[;|]|\d,\d+,\s")).as_py():
        return pc.split_pattern(inside, ",")  # the usual form, several times faster
    commas = pc.match_substring_regex(inside, _DECIMAL_COMMAS)
    if pc.any(commas).as_py():
        inside = pc.if_else(commas, pc.replace_substring_regex(inside, r"(\d),(\d)", r"\1.\2"), inside)
    return pc.split_pattern_regex(inside, r"\s*[,;|]\s*|\s+")


def _squeezed(nested: pa.Array) -> pa.Array:
    """Lists of lists, where each row is 1 x d or d x 1, with one level less."""
    inner, counts = nested.flatten(), _lengths(nested)
    starts, sizes = np.r_[0, counts.cumsum()], np.r_[0, _lengths(inner).cumsum()]
    totals = np.diff(sizes[starts])
    if len(flat := np.flatnonzero((counts > 1) & (totals != counts))):
        problem = f"expected a list of numbers, not {counts[flat[0]]} lists"
        raise BadCell(flat[0], f"{problem}. Pool them into one vector, or flatten them")
    return pa.ListArray.from_arrays(sizes[starts].astype(np.int32), inner.flatten(), mask=nested.is_null())


def _from_spark(column: pa.Array) -> pa.Array:
    """Spark ML saves a dense vector as its values, and a sparse one, of type 0, with its size and their places."""
    fields = dict(zip(column.type.names, column.flatten(), strict=True))
    kind, size, places, values = (fields[name] for name in ("type", "size", "indices", "values"))
    sparse = pc.equal(kind, 0).fill_null(False).to_numpy(zero_copy_only=False)
    counts, whose = _lengths(values), pc.list_parent_indices(values).to_numpy()
    widths = np.where(sparse, size.fill_null(0).to_numpy(), counts)
    if len(odd := np.flatnonzero((widths > MAX_WIDTH) | (widths < 0))):
        raise BadCell(odd[0], f"a vector of {widths[odd[0]]} values, and the limit is 1 to {MAX_WIDTH}")
    if len(odd := np.flatnonzero(sparse & (_lengths(places) != counts))):
        raise BadCell(odd[0], "a sparse vector needs an index for each value")
    at = np.arange(len(whose)) - np.searchsorted(whose, whose)
    at[sparse[whose]] = places.filter(sparse).flatten().fill_null(-1).to_numpy()
    if len(odd := np.flatnonzero((at < 0) | (at >= widths[whose]))):
        raise BadCell(whose[odd[0]], f"the index {at[odd[0]]} is outside its sparse vector")
    starts = np.r_[0, widths.cumsum()].astype(np.int32)
    numbers = np.zeros(starts[-1])
    numbers[starts[whose] + at] = as_numbers(values.flatten())
    return pa.ListArray.from_arrays(starts, numbers, mask=column.is_null())


def _lengths(lists: pa.Array) -> NDArray[np.int64]:
    return np.asarray(pc.list_value_length(lists).fill_null(0).to_numpy(), np.int64)


def usual_width(lists: pa.Array) -> int | None:
    """The commonest length, or None if no row has a vector."""
    lengths = pc.list_value_length(lists).drop_null() if is_list(lists.type) else []
    return int(pc.mode(lengths)[0]["mode"].as_py()) if len(lengths) else None


def read_vectors(lists: pa.Array, width: int | None) -> pa.ListArray:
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
        _refuse_printed(rows[ragged[0]], lists[rows[ragged[0]]].as_py())
        raise BadCell(rows[ragged[0]], f"a vector of {lengths[ragged[0]]} values, where {width} were expected")

    values = lists.flatten()
    given = as_numbers(values)
    with np.errstate(over="ignore"):
        numbers = given.astype(np.float32, copy=False)
    if not np.isfinite(numbers).all():
        at = int(np.isfinite(numbers).argmin())
        value = values[at].as_py()
        value = value.strip() if isinstance(value, str) else value
        _refuse_printed(rows[at // width], [value])
        shown = "null" if value is None else "NaN" if value != value else f"{value!r:.40}"
        raise BadCell(rows[at // width], f"value {at % width} of the vector is {shown}, not a finite float32 number")
    return to_lists(numbers.reshape(-1, width), present)


def _refuse_printed(row: int, parts: list[object]) -> None:
    """Each library prints a vector its own way, often without all its digits, so none of those ways is parsed."""
    for part in parts:
        if isinstance(part, str) and (packs_numbers(part) or re.match(r"\s*[A-Za-z_][\w.]*[(\[]", part)):
            form = "packed as base64 or hexadecimal" if packs_numbers(part) else "a printed Python object"
            raise BadCell(
                row,
                f"the vector is {form}, from {part[:24]!r}. Save it as a plain list of numbers, such as [0.5, -1.2], "
                "which tolist() gives",
            )


def as_numbers(values: pa.Array) -> NDArray[np.float32] | NDArray[np.float64]:
    """NaN for a null, and for text that is not a number."""
    if pa.types.is_string(values.type):
        values = pc.utf8_trim(values, _SPACES + "\"'")
        with suppress(pa.ArrowInvalid):
            return np.asarray(values.cast(pa.float64()).to_numpy(zero_copy_only=False))
        values = pc.replace_substring(pc.utf8_lower(values), "\N{MINUS SIGN}", "-")
        values = pc.replace_substring(pc.replace_substring(values, "true", "1"), "false", "0")
        values = pc.if_else(pc.match_substring_regex(values, r"^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$"), values, None)
    if values.type != pa.float32():
        values = values.cast(pa.float64(), safe=False)
    return np.asarray(values.to_numpy(zero_copy_only=False))
