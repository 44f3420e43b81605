"""JSON and JSON Lines. DuckDB reads them, but a guess that would change a value is not taken: "1-2-3" is no date."""

import glob
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from hashdb.io.formats import header
from hashdb.io.formats.cells import KINDS
from hashdb.io.formats.unpacking import Unreadable, scratch
from hashdb.io.hints import Hints
from hashdb.io.relations import quoted, replaced, type_id
from hashdb.io.source import READ_ROWS, Batches, normalize_name, rebatched, with_absent
from hashdb.io.vector_text import VECTOR_WIDTH
from hashdb.limits import MAX_LINE_BYTES
from hashdb.schema import as_integer

Rows = Callable[..., duckdb.DuckDBPyRelation]
Object = dict[str, Any]

#: Keys that name a column rather than an item, though they give it no role.
_COLUMNS = {"emb", "embedding", "embeddings", "vec", "vector", "vectors", "features", "values", "payload", "metadata"}
#: DuckDB guesses these from strings.
_GUESSED = dict.fromkeys(("date", "time", "timestamp", "timestamp with time zone", "timestamp_ns", "uuid"), "VARCHAR")
#: A column of strings takes one of these types by the same rule as a CSV column.
_MOMENTS = {"date": "DATE", "moment": "TIMESTAMP", "zoned moment": "TIMESTAMPTZ"}
_INTEGERS = ("bigint", "ubigint", "hugeint")
_EXACT = "DECIMAL(38, 0)"
#: A line that starts as no JSON does, or ends in a comment.
_NOT_JSON = re.compile(r"""^\s*(?!true|false|null|NaN|Infinity)[^-\s\d\[\]{}",:]|[\]},]\s*(#|/[/*])[^"]*$""")
#: What may be wrong with DuckDB's type for a value, by that type, as SQL about the value `{}`.
_DOUBTS = {
    "rounded": (("double",), f"abs({{}}) >= {2**53}"),
    "past 64 bits": (_INTEGERS, f"abs({{}}) >= {2**63}"),
    # JSON is its type for values of several types, but also for those of none.
    "mixed": (("json",), "{}::VARCHAR NOT IN ('null', '{{}}')"),
}


def read(path: Path, hints: Hints, notes: list[str]) -> Batches:
    # Each further thread would hold its own buffers, and the rows come in order from one anyway.
    with duckdb.connect(config={"threads": 1}) as connection, scratch("rows.jsonl") as copy:
        try:
            if (inside := _inside(connection, path, hints)) is not None:
                path = _saved(inside, copy)
            yield from _records(connection, path, hints, notes)
        except (duckdb.InvalidInputException, json.JSONDecodeError) as error:
            if "maximum_object_size" in str(error):
                raise Unreadable(f"one row has more than {MAX_LINE_BYTES:,} bytes, which is the limit.") from error
            with path.open(encoding="utf-8-sig") as file:
                for number, line in enumerate(file, 1):
                    if stray := _NOT_JSON.search(line):
                        problem = f"line {number:,} has {line[stray.start() :].strip()[:40]!r}, which is not JSON"
                        raise Unreadable(f"{problem}. Take out any comment, code fence or title.") from None
            raise


def _inside(connection: duckdb.DuckDBPyConnection, path: Path, hints: Hints) -> Iterable[Object] | None:
    """None where each of the file's values is a row. DuckDB would make a column of every key of one object."""
    try:
        top = list(_parsed(_objects(connection, path).limit(2)))
    except json.JSONDecodeError:  # DuckDB takes more spellings of NaN
        return None
    except duckdb.InvalidInputException as error:
        if "maximum_object_size" not in str(error) or path.suffix.lower() != ".json":
            raise
        top = [_loads(path.read_text("utf-8-sig"))]
    if not top or not all(isinstance(value, dict) for value in top):
        return None
    if len(top) == 1:
        return _rows_in(top[0], hints)
    if top[0].keys() & top[1].keys() or _rows_in(top[0] | top[1], hints) is None:
        return None
    # Each value has keys of its own, so together they are one object.
    pairs = [pair for value in _parsed(_objects(connection, path)) for pair in _items(value)]
    return _rows_in(_distinct(pairs), hints)


def _distinct(pairs: list[tuple[str, Any]]) -> Object:
    if len(found := dict(pairs)) < len(pairs):
        raise Unreadable(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is repeated.")
    return found


_loads = json.JSONDecoder(object_pairs_hook=_distinct).decode


def _rows_in(whole: Object, hints: Hints) -> Iterable[Object] | None:
    """Under its keys, as a list or an object for each column, or wrapped. None if the object is itself one row."""
    lists = {key: value for key, value in whole.items() if isinstance(value, list)}
    objects = {key: value for key, value in whole.items() if isinstance(value, dict)}
    known = {normalize_name(key): value for key, value in whole.items() if normalize_name(key) in hints.known}
    if "embedding_dict" in objects:
        return _identified(_llama_index(objects, hints), hints)
    if lists.keys() >= {"columns", "data"} and all(isinstance(row, list) for row in whole["data"]):  # pandas' "split"
        names, index = ["", *map(str, whole["columns"])], lists.get("index") or [None] * len(whole["data"])
        return (dict(zip(names, [at, *row], strict=True)) for at, row in zip(index, whole["data"], strict=True))
    if not all(isinstance(value, list | dict) for value in known.values()):
        return None
    names_items = _share_of_columns(whole, hints) < 0.5
    if lists:
        has_ids = hints.id in known and not any(isinstance(value, float | list) for value in known[hints.id])
        if names_items and not has_ids and 3 * len(lists) > 2 * len(whole) and all(map(_is_vector, lists.values())):
            return _identified(whole, hints)
        first, *others = lists.values()
        if first and not (others or known) and all(isinstance(row, dict) for row in first):
            return first
        is_table = hints.id in known or any(isinstance(cell, list) for column in lists.values() for cell in column)
        if is_table and len(lists) == len(whole) and all(len(column) == len(first) for column in others):
            return (dict(zip(lists, cells, strict=True)) for cells in zip(*lists.values(), strict=True))
        return None
    turned = _turned(objects)
    if len(turned) < sum(map(len, objects.values())):  # the objects have keys in common
        return _identified(turned if _holds_columns(objects, turned, hints) else whole, hints)
    if len(inside := [found for value in objects.values() if (found := _rows_in(value, hints))]) == 1:
        return inside[0]
    return _identified(whole, hints) if names_items and objects and len(objects) == len(whole) else None


def _is_vector(values: list[Any]) -> bool:
    if len(values) == 1 and isinstance(values[0], list):
        values = values[0]
    return not values or (len(values) > 1 and isinstance(values[0], int | float | None))


def _share_of_columns(keys: Object, hints: Hints) -> float:
    names = hints.known | _COLUMNS | set(map(normalize_name, hints.context.metadata))
    return sum(normalize_name(key) in names for key in keys) / max(len(keys), 1)


def _turned(objects: dict[str, Object]) -> dict[str, Object]:
    turned: dict[str, Object] = {}
    for outer, cells in objects.items():
        for inner, cell in cells.items():
            turned.setdefault(inner, {})[outer] = cell
    return turned


def _holds_columns(objects: dict[str, Object], turned: dict[str, Object], hints: Hints) -> bool:
    """As pandas writes a frame. A row has cells of several kinds, its keys are known names, and they are the fewer."""

    def as_rows(these: dict[str, Object], names: Object) -> tuple[bool, float]:
        kinds = [{float if type(cell) is int else type(cell) for cell in row.values()} for row in these.values()]
        share = _share_of_columns(names, hints)  # among words with their vectors, a few such as "text" say nothing
        return any(len(own - {type(None)}) > 1 for own in kinds), round(share) if kinds[0] == {list} else share

    outer, inner = as_rows(objects, turned), as_rows(turned, objects)
    if outer == inner and min(len(objects), len(turned)) >= VECTOR_WIDTH:
        raise Unreadable("either its outer keys or its inner ones could name the items. Save an array of objects.")
    return (inner, len(turned)) > (outer, len(objects))


def _llama_index(store: Object, hints: Hints) -> dict[str, Object]:
    """Its SimpleVectorStore. A node's id is its key, whatever its metadata holds."""
    documents, metadata = store.get("text_id_to_ref_doc_id", {}), store.get("metadata_dict", {})
    return {
        node: {"ref_doc_id": documents.get(node)}
        | {key + "_" * (normalize_name(key) == "id"): value for key, value in (metadata.get(node) or {}).items()}
        | {hints.unnamed: vector}
        for node, vector in store["embedding_dict"].items()
    }


def _identified(keyed: Object, hints: Hints) -> list[Object]:
    """The keys are the ids. Beside the rows' own, they are a column, unless they only repeat those or count rows."""
    found = [value if isinstance(value, dict) else {hints.unnamed: value} for value in keyed.values()]
    own = next((name for row in found for name in row if normalize_name(name) == hints.id), None)
    if own and all(key in (str(place), str(found[place].get(own))) for place, key in enumerate(keyed)):
        return found
    keys = list(keyed) if None in (numbers := list(map(as_integer, keyed))) else numbers
    return [{"key" if own else hints.id: key} | row for key, row in zip(keys, found, strict=True)]


def _objects(connection: duckdb.DuckDBPyConnection, path: Path) -> duckdb.DuckDBPyRelation:
    name = glob.escape(str(path.resolve())).replace("'", "''")
    return connection.sql(f"FROM read_json_objects('{name}', format = 'auto', hive_partitioning = false)")


def _parsed(values: duckdb.DuckDBPyRelation) -> Iterator[Any]:
    for batch in values.select("coalesce(json(json), 'null')").arrow(READ_ROWS):
        yield from map(_loads, batch[0].to_pylist())


def _items(row: Any) -> Iterable[tuple[str, Any]]:
    if not isinstance(row, dict):
        raise Unreadable("its rows are of several kinds. Each must be an object, or each a list of numbers.")
    return row.items()


def _saved(rows: Iterable[Any], path: Path) -> Path:
    """As JSON Lines. DuckDB has no column for an empty key, so that gets the name that pandas would give it."""
    with path.open("w") as file:
        for row in rows:
            named = {key or ("unnamed" if at else "Unnamed: 0"): value for at, (key, value) in enumerate(_items(row))}
            print(json.dumps(named), file=file)
    return path


def _records(connection: duckdb.DuckDBPyConnection, path: Path, hints: Hints, notes: list[str]) -> Batches:
    name = glob.escape(str(path.resolve()))
    rows = partial(connection.read_json, name, hive_partitioning=False, maximum_object_size=MAX_LINE_BYTES)
    guess = rows(sample_size=-1, map_inference_threshold=-1)
    if any(name == f"C{at}" for at, name in enumerate(guess.columns)):  # as DuckDB 1.4 calls an empty key
        objects = _objects(connection, path)
        guess = objects if any("" in dict(_items(row)) for row in _parsed(objects)) else guess
    if guess.columns != ["json"]:
        with connection.cursor() as second:
            rows, keys = partial(rows, records="true"), _objects(second, path).select("json_keys(json) AS keys")
            _refuse_twins(guess.columns, keys)
            types, blank = _types(rows, dict(zip(guess.columns, guess.types, strict=True)), hints)
            batches = (_blanked(batch, blank) for batch in rows(columns=types).arrow(READ_ROWS))
            yield from _with_absent(batches, keys.arrow(READ_ROWS)) if hints.changes else batches
    elif type_id(guess.types[0]) != "json":  # the vectors of a matrix, or one column
        name = header.lone_column(path, hints, notes) if hints.beside else hints.unnamed
        yield from (batch.rename_columns([name]) for batch in guess.arrow(READ_ROWS))
    elif guess.filter("json::VARCHAR <> '{}'").limit(1).to_arrow_table().num_rows:
        if not any("" in dict(_items(row)) for row in _parsed(guess)):
            raise Unreadable("its keys cannot be the names of columns.")
        with scratch("rows.jsonl") as copy:
            yield from _records(connection, _saved(_parsed(guess), copy), hints, notes)


def _refuse_twins(columns: list[str], keys: duckdb.DuckDBPyRelation) -> None:
    """DuckDB calls the second of `note` and `Note` `Note_1`, and then finds no values for it."""
    names = {name.lower() for name in columns}
    if any(name.removesuffix("_1") in names for name in names if name.endswith("_1")):
        spellings: dict[str, str] = {}
        for key in keys.select("unnest(keys)").distinct().to_arrow_table()[0].to_pylist():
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


def _with_absent(batches: Batches, keys: Batches) -> Batches:
    """DuckDB gives null for a key that is not there."""
    for batch, held in zip(rebatched(batches, READ_ROWS), rebatched(keys, READ_ROWS), strict=True):
        names = batch.schema.names
        absent = [[name for name in names if name not in row] for row in map(set, held[0].fill_null([]).to_pylist())]
        yield with_absent(batch, absent)
