"""The user's own columns in `hashdb_entries`: adding them, widening their types, and updating them."""

import re
from collections.abc import Callable, Mapping

import pyarrow as pa

from hashdb.errors import InputError
from hashdb.storage.session import Session, quoted

#: Gives a fresh reader over the named columns of the rows that are about to be written.
Columns = Callable[[list[str]], pa.RecordBatchReader]

_NUMBER = re.compile(r"\b(U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|FLOAT|DOUBLE)\b|\bDECIMAL\(\d+, ?\d+\)")
_MOMENT = re.compile(r"\b(DATE|TIMESTAMP(_S|_MS|_NS)?)\b(?! WITH)")
#: The SQL type that DuckDB gives each Arrow type that has been seen.
_SQL_TYPES: dict[pa.DataType, str] = {pa.null(): "VARCHAR"}


def evolve_schema(db: Session, stored: Mapping[str, str], columns: Columns, names: list[str], source: str) -> bool:
    """Adds or widens the table's columns to hold these without loss, and says whether it did.

    DuckDB needs this before any row is written.
    """
    changed = False
    for name in names:
        if (kind := (rows := columns([name])).schema[0].type) not in _SQL_TYPES:
            with db.incoming(rows):
                _SQL_TYPES[kind] = db.types("hashdb_incoming")[name]
        given, held = _SQL_TYPES[kind], stored.get(name)
        if held is None:
            db.run(f"ALTER TABLE {db}.hashdb_entries ADD COLUMN {quoted(name)} {given}")
        elif held != given and kind != pa.null() and (wider := _widening(db, columns, name, held, given, source)):
            db.run(f"ALTER TABLE {db}.hashdb_entries ALTER {quoted(name)} TYPE {wider}")
        else:
            continue
        changed = True
    return changed


def _widening(db: Session, columns: Columns, name: str, held: str, given: str, source: str) -> str | None:
    """The type the stored column must take, or None if the new values fit it as it is."""
    column = quoted(name)

    def new_values(aggregate: str) -> int:
        with db.incoming(columns([name])):
            return int(db.one(f"SELECT {aggregate} FROM hashdb_incoming"))

    def changed_by(own: str, other: str) -> str:
        return f"count(*) FILTER (TRY_CAST(TRY_CAST({column} AS {other}) AS {own}) IS DISTINCT FROM {column})"

    # Nulls, and empty lists, say nothing about a column's type.
    lists = held.endswith("[]") and given.endswith("[]")
    telling = f"count(*) FILTER (len({column}) > 0)" if lists else f"count({column})"
    if not new_values(telling):
        return None
    if not db.one(f"SELECT {telling} FROM {db}.hashdb_entries"):
        return given
    if _family(held) == _family(given):
        candidates = [held, given, _NUMBER.sub("BIGINT", held), _NUMBER.sub("DOUBLE", held)]
        for wider in dict.fromkeys(candidates):
            if new_values(changed_by(given, wider)):
                continue
            if wider == held:
                return None
            if not db.one(f"SELECT {changed_by(held, wider)} FROM {db}.hashdb_entries"):
                return wider
    raise InputError(
        f"{source}, column {name!r}: it holds {given} and the store holds {held}, and no type fits both without loss. "
        "Convert the column, or rename it."
    )


def _family(kind: str) -> str:
    return _MOMENT.sub("moment", _NUMBER.sub("number", kind))


def update(db: Session, columns: Columns, names: list[str], change: int) -> None:
    """Sets these columns for the items whose ids the rows hold."""
    if not names:
        return
    changes = f"hashdb_change = {change}, " + ", ".join(f"{quoted(name)} = new.{quoted(name)}" for name in names)
    with db.incoming(columns(["id", *names])):
        db.run(f"UPDATE {db}.hashdb_entries e SET {changes} FROM hashdb_incoming new WHERE e.id = new.id")
