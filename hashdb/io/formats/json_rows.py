"""JSON and JSON Lines. DuckDB reads them, but a guess that would change a value is not taken: "1-2-3" is no date."""

import glob
import json
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from hashdb.io.formats import header
from hashdb.io.formats.cells import KINDS
from hashdb.io.formats.unpacking import Unreadable
from hashdb.io.hints import Hints
from hashdb.io.relations import quoted, replaced, type_id
from hashdb.io.source import READ_ROWS, ROLE, Batches, normalize_name, rebatched
from hashdb.io.types import is_list
from hashdb.limits import MAX_LINE_BYTES
from hashdb.schema import ABSENT

Rows = Callable[..., duckdb.DuckDBPyRelation]

#: DuckDB guesses these from strings.
_GUESSED = dict.fromkeys(("date", "time", "timestamp", "timestamp with time zone", "timestamp_ns", "uuid"), "VARCHAR")
#: A column of strings takes one of these types by the same rule as a CSV column.
_MOMENTS = {"date": "DATE", "moment": "TIMESTAMP", "zoned moment": "TIMESTAMPTZ"}
_INTEGERS = ("bigint", "ubigint", "hugeint")
_EXACT = "DECIMAL(38, 0)"
#: What may be wrong with DuckDB's type for a value, by that type, as SQL about the value `{}`.
_DOUBTS = {
    "rounded": (("double",), f"abs({{}}) >= {2**53}"),
    "past 64 bits": (_INTEGERS, f"abs({{}}) >= {2**63}"),
    # JSON is its type for values of several types, but also for those of none.
    "mixed": (("json",), "{}::VARCHAR NOT IN ('null', '{{}}')"),
}


def read(path: Path, hints: Hints, notes: list[str]) -> Batches:
    with path.open(encoding="utf-8-sig") as file:
        if not file.read(4096).strip() and path.stat().st_size < 4096:
            return
    # Each further thread would hold its own buffers, and the rows come in order from one anyway.
    with duckdb.connect(config={"threads": 1}) as connection, connection.cursor() as second:
        name = glob.escape(str(path.resolve()))
        rows = partial(connection.read_json, name, hive_partitioning=False, maximum_object_size=MAX_LINE_BYTES)
        try:
            guess = rows(sample_size=-1, map_inference_threshold=-1)
        except duckdb.Error as error:
            if "maximum_object_size" not in str(error):
                raise
            problem = f"one value has more than {MAX_LINE_BYTES:,} bytes, which is the limit."
            raise Unreadable(f"{problem} Save an array of objects, or JSON Lines.") from error
        if guess.columns == ["json"]:
            yield from _values(path, guess, hints, notes)
            return
        rows, keys = partial(rows, records="true"), partial(_keys, second, name)
        _refuse_twins(guess.columns, keys)
        types, blank = _types(rows, dict(zip(guess.columns, guess.types, strict=True)), hints)
        batches = (_blanked(batch, blank) for batch in rows(columns=types).arrow(READ_ROWS))
        if (first := next(batches, None)) is None:
            return
        if path.suffix.lower() == ".json" and len(first) == 1 and (inside := _wrapped(first, hints)):
            yield inside
            return
        every = chain([first], batches)
        yield from _with_absent(every, keys().arrow(READ_ROWS)) if hints.changes else every


def _values(path: Path, values: duckdb.DuckDBPyRelation, hints: Hints, notes: list[str]) -> Batches:
    """Rows that are not objects: the vectors of a matrix, or one column."""
    if "json" in map(type_id, values.types):
        if values.filter("json::VARCHAR <> '{}'").limit(1).to_arrow_table().num_rows:
            raise Unreadable("its rows are of several kinds. Each must be an object, or each a list of numbers.")
        return
    name = header.lone_column(path, hints, notes) if hints.beside else hints.unnamed
    for batch in values.arrow(READ_ROWS):
        yield batch.rename_columns([name])


def _keys(connection: duckdb.DuckDBPyConnection, name: str) -> duckdb.DuckDBPyRelation:
    quoted = name.replace("'", "''")
    objects = f"read_json_objects('{quoted}', format = 'auto', hive_partitioning = false)"
    return connection.sql(f"SELECT json_keys(json) AS keys FROM {objects}")


def _refuse_twins(columns: list[str], keys: Callable[[], duckdb.DuckDBPyRelation]) -> None:
    """DuckDB calls the second of `note` and `Note` `Note_1`, and then finds no values for it."""
    names = {name.lower() for name in columns}
    if any(name.removesuffix("_1") in names for name in names if name.endswith("_1")):
        spellings: dict[str, str] = {}
        for key in keys().select("unnest(keys)").distinct().to_arrow_table()[0].to_pylist():
            if (other := spellings.setdefault(key.lower(), key)) != key:
                raise Unreadable(f"the keys {other!r} and {key!r} differ only in case. Spell them one way.")


def _types(rows: Rows, guessed: dict[str, Any], hints: Hints) -> tuple[dict[str, str], list[str]]:
    """The SQL type to read each column as. Also the columns that hold nothing but nulls and empty objects."""
    doubts = _doubts(rows, guessed)
    plain = _GUESSED | {"json": "VARCHAR", "null": "VARCHAR", "hugeint": "BIGINT"}
    types, blank = {}, []
    for name, kind in guessed.items():
        key, text = normalize_name(name), str(kind)
        as_written = key == hints.id or key in hints.text
        strings = partial(rows, columns={name: "VARCHAR"})
        has_chosen_field = any(choice.startswith(f"{key}.") for choice in hints.known)
        types[name] = replaced(kind, plain)
        if (name, "past 64 bits") in doubts and _any_integer(strings(), "TRY_CAST(n AS BIGINT) IS NULL"):
            types[name] = "VARCHAR" if as_written else replaced(kind, plain | dict.fromkeys(_INTEGERS, _EXACT))
        if (name, "rounded") in doubts and _any_integer(strings(), "length(n) > 15"):
            whole = not as_written and _all_match(strings(), [r"^-?\d{1,38}$"])[0]
            types[name] = _EXACT if whole else "VARCHAR"
        elif (name, "mixed") in doubts and not has_chosen_field:
            types[name] = "VARCHAR"  # the JSON itself, which is then left to the same rules as a CSV cell
        elif ("JSON" in text and key in hints.stored_text) or (key in hints.text and text == "DOUBLE"):
            types[name] = "VARCHAR"
        elif type_id(kind) in ("json", "null"):
            blank.append(name)
        elif text.startswith(("DATE", "TIMESTAMP")) and types[name] == "VARCHAR" and not as_written:
            fits = _all_match(strings(), [KINDS[moment][0] for moment in _MOMENTS])
            types[name] = next((sql for sql, fit in zip(_MOMENTS.values(), fits, strict=True) if fit), "VARCHAR")
    return types, blank


def _doubts(rows: Rows, guessed: dict[str, Any]) -> set[tuple[str, str]]:
    """Each column and doubt that some value bears out, in one pass over the file."""
    tests = {
        (name, doubt): f"bool_or({test})"
        for name, kind in guessed.items()
        for doubt, (ids, template) in _DOUBTS.items()
        if (test := " OR ".join(_tests(quoted(name), kind, ids, template)))
    }
    if not tests:
        return set()
    # Integers as doubles, since DuckDB 1.4 fails on some that it has itself called BIGINT.
    loose = _GUESSED | dict.fromkeys(_INTEGERS, "DOUBLE") | {"null": "JSON"}
    columns = {name: replaced(guessed[name], loose) for name, _ in tests}
    found = rows(columns=columns).aggregate(", ".join(tests.values())).to_arrow_table().columns
    return {pair for pair, holds in zip(tests, found, strict=True) if holds[0].as_py()}


def _tests(value: str, kind: Any, ids: tuple[str, ...], template: str) -> Iterator[str]:
    if kind.id == "struct":
        for name, inner in kind.children:
            yield from _tests(f"({value}).{quoted(name)}", inner, ids, template)
    elif kind.id == "list":
        for test in _tests("item", kind.child, ids, template):
            yield f"list_bool_or(list_transform({value}, lambda item: {test}))"
    elif type_id(kind) in ids:
        yield template.format(value)


def _any_integer(strings: duckdb.DuckDBPyRelation, test: str) -> bool:
    """Whether a number that is written as an integer, at any depth, passes a test on its text `n`."""
    numbers = strings.select(r"unnest(regexp_extract_all(#1, '-?\d[-+\d.eE]*')) AS n")
    return bool(numbers.filter(rf"regexp_full_match(n, '-?\d+') AND {test}").limit(1).to_arrow_table().num_rows)


def _all_match(strings: duckdb.DuckDBPyRelation, patterns: list[str]) -> list[bool]:
    tests = ", ".join(f"bool_and(regexp_matches(#1, '{pattern}'))" for pattern in patterns)
    return [bool(holds[0].as_py()) for holds in strings.aggregate(tests).to_arrow_table().columns]


def _blanked(batch: pa.RecordBatch, blank: list[str]) -> pa.RecordBatch:
    for name in blank:
        batch = batch.set_column(batch.schema.get_field_index(name), name, pa.nulls(len(batch)))
    return batch


def _wrapped(whole: pa.RecordBatch, hints: Hints) -> pa.RecordBatch | None:
    """The rows inside a file that is one object: under one key, as an API answers, or as a list for each column."""
    lists = {name: whole[name].flatten() for name in whole.schema.names if is_list(whole[name].type)}
    objects = [values for values in lists.values() if pa.types.is_struct(values.type)]
    is_row = not hints.known.isdisjoint(map(normalize_name, whole.schema.names))
    if len(objects) == len(lists) == 1 and not (is_row or hints.changes):  # a struct does not show absent keys
        return pa.RecordBatch.from_struct_array(objects[0])
    columnar = any(is_list(values.type) or normalize_name(name) == hints.id for name, values in lists.items())
    if columnar and len(lists) == whole.num_columns and len(set(map(len, lists.values()))) == 1:
        return pa.record_batch(lists)
    return None


def _with_absent(batches: Batches, keys: Batches) -> Batches:
    """DuckDB gives null for a key that is not there."""
    field = pa.field(ABSENT, pa.list_(pa.string()), metadata={ROLE: json.dumps({"role": "absent"})})
    for batch, held in zip(rebatched(batches, READ_ROWS), rebatched(keys, READ_ROWS), strict=True):
        names = batch.schema.names
        absent = [[name for name in names if name not in row] for row in map(set, held[0].fill_null([]).to_pylist())]
        yield batch.append_column(field, pa.array(absent, field.type))
