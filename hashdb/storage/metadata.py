"""The user's own columns in `hashdb_entries`: adding them, widening their types, and updating them."""

import re
from collections.abc import Callable

import pyarrow as pa

from hashdb.errors import InputError
from hashdb.storage import catalog, interface
from hashdb.storage.sqltext import Connection, incoming, one, quoted

#: Gives a fresh reader over the named columns of the rows that are about to be written.
Columns = Callable[[list[str]], pa.RecordBatchReader]

_NUMBER = re.compile(r"\b(U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|FLOAT|DOUBLE)\b|\bDECIMAL\(\d+, ?\d+\)")
_MOMENT = re.compile(r"\b(DATE|TIMESTAMP(_S|_MS|_NS)?)\b(?! WITH)")


def evolve_schema(connection: Connection, bits: int, columns: Columns, names: list[str], source: str) -> None:
    """Adds or widens the table's columns to hold these without loss. DuckDB needs this before any row is written."""
    id_type, stored = catalog.entry_types(connection)
    by_folded = {name.lower(): name for name in stored}
    for name in names:
        rows = columns([name])
        is_null = pa.types.is_null(rows.schema[0].type)
        with incoming(connection, rows):
            given = "VARCHAR" if is_null else str(connection.sql("FROM hashdb_incoming").types[0])
        held = stored.get(by_folded.get(name.lower(), name))
        if held is None:
            connection.execute(f"ALTER TABLE hashdb_entries ADD COLUMN {quoted(name)} {given}")
        elif held != given and (change := _widening(connection, columns, name, held, given, source)):
            connection.execute(f"ALTER TABLE hashdb_entries ALTER {quoted(name)} TYPE {change}")
    now = catalog.entry_types(connection)[1]
    if now != stored or not one(connection, "SELECT count(*) FROM hashdb_round_log"):
        interface.install(connection, bits, id_type, list(now))


def _widening(connection: Connection, columns: Columns, name: str, held: str, given: str, source: str) -> str | None:
    """The type the stored column must take, or None if the new values fit it as it is."""
    column = quoted(name)

    def new_values(aggregate: str) -> int:
        with incoming(connection, columns([name])):
            return int(one(connection, f"SELECT {aggregate} FROM hashdb_incoming"))

    def changed_by(own: str, other: str) -> str:
        return f"count(*) FILTER (TRY_CAST(TRY_CAST({column} AS {other}) AS {own}) IS DISTINCT FROM {column})"

    # Nulls, and empty lists, say nothing about a column's type.
    lists = held.endswith("[]") and given.endswith("[]")
    telling = f"count(*) FILTER (len({column}) > 0)" if lists else f"count({column})"
    if not new_values(telling):
        return None
    if not one(connection, f"SELECT {telling} FROM hashdb_entries"):
        return given
    if _family(held) == _family(given):
        candidates = [held, given, _NUMBER.sub("BIGINT", held), _NUMBER.sub("DOUBLE", held)]
        for wider in dict.fromkeys(candidates):
            if new_values(changed_by(given, wider)):
                continue
            if wider == held:
                return None
            if not one(connection, f"SELECT {changed_by(held, wider)} FROM hashdb_entries"):
                return wider
    raise InputError(
        f"{source}, column {name!r}: it holds {given} and the store holds {held}, and no type fits both without loss. "
        "Convert the column, or rename it."
    )


def _family(kind: str) -> str:
    return _MOMENT.sub("moment", _NUMBER.sub("number", kind))


def update(connection: Connection, columns: Columns, names: list[str]) -> None:
    """Sets these columns for the items whose ids the rows hold."""
    if not names:
        return
    changes = ", ".join(f"{quoted(name)} = new.{quoted(name)}" for name in names)
    with incoming(connection, columns(["id", *names])):
        connection.execute(f"UPDATE hashdb_entries e SET {changes} FROM hashdb_incoming new WHERE e.id = new.id")
