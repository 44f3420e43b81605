"""DuckDB's types on their way through Arrow, which has no match for some and changes their values without a word."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import duckdb
import pyarrow as pa

from hashdb.arrays import whole
from hashdb.errors import InputError, summary
from hashdb.io.source import ROLE

#: By DuckDB's id for each type. Any other is refused, so a type of a later release is too.
_CARRIED = {
    *("null", "boolean", "float", "double", "decimal", "varchar", "json", "blob", "enum", "uuid"),
    *(sign + size for sign in ("", "u") for size in ("tinyint", "smallint", "integer", "bigint", "hugeint")),
    *("date", "time", "time_ns", "interval", "timestamp with time zone", "timestamptz_ns"),
    *("timestamp", "timestamp_s", "timestamp_ms", "timestamp_ns"),
}
#: What DuckDB itself sends for these depends on its release and its settings.
_SENT_AS = {"hugeint": "DECIMAL(38, 0)", "uhugeint": "DECIMAL(38, 0)", "uuid": "VARCHAR"}
_NESTED = ("list", "array", "map", "struct", "tuple", "union")
#: Arrow counts the time in an interval as 64-bit nanoseconds.
_MOST_HOURS = 2**63 // (3600 * 10**9)


def for_arrow(source: str, relation: duckdb.DuckDBPyRelation) -> duckdb.DuckDBPyRelation:
    """Refuses a type that Arrow lacks at once, and a value that it cannot hold when the row is read."""
    changes = []
    for name, kind in zip(relation.columns, relation.types, strict=True):
        column, inside, unfit = quoted(name), leaves(kind), []
        cure = f"Cast the column, as in {column}::VARCHAR."
        if not inside <= _CARRIED:
            raise InputError(f"{source}, column {name!r}: the type {kind} cannot be stored unchanged. {cure}")
        sent = f"TRY_CAST({column} AS {replaced(kind, _SENT_AS)})" if inside & _SENT_AS.keys() else column
        if inside & {"hugeint", "uhugeint"}:
            unfit.append(f"{sent}::VARCHAR <> {column}::VARCHAR OR ({sent} IS NULL AND {column} IS NOT NULL)")
        if "interval" in inside:
            hours = rf"regexp_extract_all({column}::VARCHAR, '(\d+):\d\d:\d\d', 1)::DOUBLE[]"
            unfit.append(f"list_max({hours}) >= {_MOST_HOURS}")
        if unfit:
            problem = f"column {name!r} has a value too large to be stored unchanged. {cure}".replace("'", "''")
            sent = f"CASE WHEN {' OR '.join(unfit)} THEN error('{problem}') ELSE {sent} END"
        if sent != column:
            changes.append(f"{sent} AS {column}")
    return relation.project(f"* REPLACE ({', '.join(changes)})") if changes else relation


def type_id(kind: Any) -> str:
    return "json" if str(kind) == "JSON" else str(kind.id)


def leaves(kind: Any) -> set[str]:
    """The ids of the plain types that a DuckDB type is made of."""
    return {leaf for _, inner in _parts(kind) for leaf in leaves(inner)} if kind.id in _NESTED else {type_id(kind)}


def replaced(kind: Any, new: Mapping[str, str]) -> str:
    """A DuckDB type as SQL, with each plain type whose id is in `new` replaced, at any depth."""
    if not leaves(kind) & new.keys() or kind.id not in _NESTED:
        return new.get(type_id(kind), str(kind))
    names, inner = zip(*((name, replaced(part, new)) for name, part in _parts(kind)), strict=True)
    if kind.id in ("list", "array"):
        return f"{inner[0]}[]"
    if kind.id in ("map", "tuple"):
        return f"{kind.id}({', '.join(inner)})"
    return f"{kind.id}({', '.join(f'{quoted(name)} {part}' for name, part in zip(names, inner, strict=True))})"


def _parts(kind: Any) -> list[tuple[str, Any]]:
    """Without an array's size, or a union's tag."""
    return list(kind.children[:1] if kind.id == "array" else kind.children[kind.id == "union" :])


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def stated(field: pa.Field) -> dict[str, Any]:
    """Empty, unless the column comes from an export."""
    return dict(json.loads((field.metadata or {}).get(ROLE, "{}")))


def cast(connection: duckdb.DuckDBPyConnection, values: pa.Array, sql_type: str) -> pa.Array:
    as_type = duckdb.ColumnExpression("v").cast(connection.sqltype(sql_type))
    return whole(connection.from_arrow(pa.table({"v": values})).select(as_type).to_arrow_table()[0])


def restored(source: str, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """The way back for the columns that an export wrote in another type."""
    with ExitStack() as stack:
        connection = None
        for batch in batches:
            for place, field in enumerate(batch.schema):
                if field.metadata and (sql_type := stated(field).get("type")):
                    connection = connection or stack.enter_context(duckdb.connect())
                    try:
                        values = cast(connection, batch.column(place), sql_type)
                    except duckdb.Error as error:
                        raise InputError(f"{source}, column {field.name!r}: {summary(error)}") from error
                    batch = batch.set_column(place, field.with_type(values.type), values)
            yield batch
