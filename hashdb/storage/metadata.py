"""The user's own columns in `hashdb_entries`: adding them, widening their types, and updating them."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import duckdb
import pyarrow as pa

from hashdb.errors import InputError
from hashdb.schema import ABSENT
from hashdb.storage.entries import Arrivals
from hashdb.storage.transaction import Transaction, literal, quoted

#: Gives a fresh reader over the named columns, or all, of the rows that are about to be written.
Columns = Callable[[list[str] | None], pa.RecordBatchReader]

_NUMBER = re.compile(r"\b(U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|FLOAT|DOUBLE)\b|\bDECIMAL\(\d+, ?\d+\)")
_INTEGER = re.compile(r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|DECIMAL\(\d+, ?0\)")
_DECIMAL = re.compile(r"\bDECIMAL\(\d+, ?(\d+)\)")
_MOMENT = re.compile(r"\b(DATE|TIMESTAMP(_S|_MS|_NS)?)\b(?! WITH)")
#: SQL: the text `v` is a code such as 02134, +4930123 or SW1A 1AA, rather than a number with a flaw or a unit.
_IS_CODE = r"""regexp_full_match(v, '\+?[0-9A-Z]+([- ][0-9A-Z]+)*') AND regexp_matches(v, '\d')
    AND NOT regexp_full_match(v, '\d{1,3}( \d{3})+|\d+ [A-Z]+')"""
#: The SQL type that DuckDB gives each Arrow type that has been seen.
_SQL_TYPES: dict[pa.DataType, str] = {pa.null(): "VARCHAR"}


def sql_type(kind: pa.DataType, db: Transaction | None = None) -> str:
    if kind not in _SQL_TYPES:
        db = db or Transaction(duckdb.connect(), "memory", "main")
        with db.incoming(pa.table({"v": pa.nulls(0, kind)})):
            _SQL_TYPES[kind] = db.types("hashdb_incoming")["v"]
    return _SQL_TYPES[kind]


def evolve_schema(db: Transaction, stored: Mapping[str, str], columns: Columns, names: list[str], source: str) -> bool:
    """Adds or widens the table's columns to hold these without loss, and says whether it did.

    DuckDB needs this before any row is written.
    """
    wider = wider_types(db, stored, columns, names, source)
    for name, kind in wider.items():
        change = f"ALTER {quoted(name)} TYPE" if name in stored else f"ADD COLUMN {quoted(name)}"
        db.run(f"ALTER TABLE {db}.hashdb_entries {change} {kind}")
    return bool(wider)


def wider_types(
    db: Transaction, stored: Mapping[str, str], columns: Columns, names: list[str], source: str, lenient: bool = True
) -> dict[str, str]:
    """Of the columns that are new, or must change. If `lenient`, text and integers may be taken for each other."""
    wider = {}
    for name in names:
        kind, held = columns([name]).schema[0].type, stored.get(name)
        given = sql_type(kind, db)
        if held is None:
            wider[name] = given
        elif held != given and kind != pa.null():
            values, parse = _Values(db, columns, name, source, lenient), db.connection.sqltype
            if (both := str(parse(values.fitting(parse(held), parse(given))))) != held:
                wider[name] = both
    return wider


@dataclass(frozen=True)
class _Values:
    """A column's stored and new values, or those at one place inside its structs and lists."""

    db: Transaction
    columns: Columns
    name: str
    source: str
    lenient: bool
    #: Expressions that each lead one level down from `v`.
    path: tuple[str, ...] = ()

    def fitting(self, held: Any, given: Any) -> str:
        """A type that holds both without loss."""
        # Nulls, and empty lists, say nothing about a type.
        if held == given or not self._new("count(v)"):
            return str(held)
        if not self._stored("count(v)"):
            return str(given)
        if held.id == given.id == "list":
            return f"{self._inside('unnest(v)').fitting(held.child, given.child)}[]"
        if held.id == given.id == "struct":
            return self._struct(held, given)
        return self._leaf(str(held), str(given))

    def _struct(self, held: Any, given: Any) -> str:
        """The keys of both, matched by name."""
        new, fields = {name.lower(): (name, kind) for name, kind in given.children}, {}
        for name, kind in held.children:
            _, other = new.pop(name.lower(), (name, kind))
            fields[name] = self._inside(f"v.{quoted(name)}").fitting(kind, other)
        return f"STRUCT({', '.join(f'{quoted(name)} {kind}' for name, kind in (*fields.items(), *new.values()))})"

    def _leaf(self, held: str, given: str) -> str:
        def changed_by(own: str, other: str) -> str:
            return f"count(*) FILTER (TRY_CAST(TRY_CAST(v AS {other}) AS {own}) IS DISTINCT FROM v)"

        if _family(held) == _family(given):
            # That today's values fit the given type is not enough: a column must not lose its room for later ones.
            plain = [_NUMBER.sub("BIGINT", held)] * bool(_INTEGER.search(held)) + [_NUMBER.sub("DOUBLE", held)]
            exact = [_DECIMAL.sub(rf"DECIMAL(38,{scale[1]})", held)] if (scale := _DECIMAL.search(given)) else []
            for wider in dict.fromkeys([held, *exact, *plain, given]):
                if not self._new(changed_by(given, wider)) and (
                    wider == held or not self._stored(changed_by(held, wider))
                ):
                    return wider
        if given == "VARCHAR" and not self.path:
            return self._with_text(held)
        raise self._clash(held, given)

    def _with_text(self, held: str) -> str:
        fits = f"TRY_CAST(v AS {held})::VARCHAR IS NOT DISTINCT FROM v"
        fits += r" OR regexp_full_match(v, '-?(0|[1-9]\d{0,14})(\.\d+)?')" * (held == "DOUBLE")
        is_plain = _family(held) in ("number", "moment", "BOOLEAN")
        if self.lenient and is_plain and not self._new(f"count(*) FILTER (NOT ({fits}))"):
            return held
        fits += f" OR ({_IS_CODE})" * bool(self.lenient and _INTEGER.fullmatch(held))
        with self.db.incoming(self.columns(["id", self.name])):
            cells = f"SELECT row_number() OVER () - 1 AS place, id, {quoted(self.name)} AS v FROM hashdb_incoming"
            odd = self.db.run(f"FROM ({cells}) WHERE v IS NOT NULL AND NOT ({fits}) ORDER BY place LIMIT 1")
        if self.lenient and not odd and _INTEGER.fullmatch(held):
            return "VARCHAR"
        for row, own, value in odd:
            cure = "Correct it, with numbers written like 1234.5 and dates like 2024-03-01, or rename the column."
            raise self._clash(
                held, "VARCHAR", f"See row {row} (id {own!r}; rows count from 0), which has {value!r:.80}. {cure}"
            )
        raise self._clash(held, "VARCHAR")

    def _clash(self, held: str, given: str, cure: str = "Convert the column, or rename it.") -> InputError:
        inner = "".join(step.removeprefix("v") for step in self.path if step.startswith("v."))
        return InputError(
            f"{self.source}, column {self.name!r}{inner}: it holds {given} and the store holds {held}, and no type "
            f"fits both without loss. {cure}"
        )

    def _inside(self, step: str) -> "_Values":
        return replace(self, path=(*self.path, step))

    def _of(self, table: str, aggregate: str) -> int:
        for step in (quoted(self.name), *self.path):
            table = f"(SELECT {step} AS v FROM {table})"
        return int(self.db.one(f"SELECT {aggregate} FROM {table}"))

    def _stored(self, aggregate: str) -> int:
        return self._of(f"{self.db}.hashdb_entries", aggregate)

    def _new(self, aggregate: str) -> int:
        with self.db.incoming(self.columns([self.name])):
            return self._of("hashdb_incoming", aggregate)


def _family(kind: str) -> str:
    return _MOMENT.sub("moment", _NUMBER.sub("number", kind))


def update(db: Transaction, columns: Columns, names: list[str], change: int) -> None:
    """Sets these columns for the items whose ids the rows hold, but not those that a row lists as absent."""
    if not names:
        return
    rows = columns(None)

    def value(name: str) -> str:
        new, old = f"new.{quoted(name)}", f"e.{quoted(name)}"
        kept = f"CASE WHEN list_contains(new.{ABSENT}, {literal(name)}) THEN {old} ELSE cast_to_type({new}, {old}) END"
        return kept if ABSENT in rows.schema.names else new

    changes = f"hashdb_change = {change}, " + ", ".join(f"{quoted(name)} = {value(name)}" for name in names)
    with db.incoming(rows):
        db.run(f"UPDATE {db}.hashdb_entries e SET {changes} FROM hashdb_incoming new WHERE e.id = new.id")


def differences(
    db: Transaction, stored: Mapping[str, str], rows: pa.RecordBatchReader, groups: list[list[str]], arrivals: Arrivals
) -> pa.Table:
    """`hashdb_row`, and for each group of columns whether any differs from its item's, for the rows where one does.

    The rows name their items by `arrival`, which is one of `arrivals`. Labels are compared as sets.
    """

    def differs(name: str) -> str:
        new, old = f"new.{quoted(name)}", f"e.{quoted(name)}"
        if name == "labels":
            test = f"{new} <> {old} AND list_sort({new}) <> list_sort({old})"
        elif name not in rows.schema.names or name not in stored:
            test = f"{old if name in stored else new} IS NOT NULL"
        elif (given := sql_type(rows.schema.field(name).type, db)) == stored[name]:
            test = f"{new} IS DISTINCT FROM {old}"
        else:  # the cast must lose nothing, though text may spell a fraction in several ways
            cast = f"TRY_CAST({new} AS {stored[name]})"
            back = "DOUBLE" if given == "VARCHAR" and stored[name].startswith(("DOUBLE", "DECIMAL")) else given
            lost = f"TRY_CAST({cast} AS {back}) IS DISTINCT FROM TRY_CAST({new} AS {back})"
            test = f"{cast} IS DISTINCT FROM {old} OR {lost} OR ({cast} IS NULL) <> ({new} IS NULL)"
            try:
                if "STRUCT" in given:  # apart from the transaction, which an error would end
                    duckdb.connect().execute(f"SELECT TRY_CAST(NULL::{given} AS {stored[name]})")
            except duckdb.BinderException:  # they have no key in common
                test = f"{new} IS NOT NULL OR {old} IS NOT NULL"
        return (
            f"(({test})"
            + f" AND NOT list_contains(new.{ABSENT}, {literal(name)})" * (ABSENT in rows.schema.names)
            + ")"
        )

    tests = [" OR ".join(map(differs, group)) or "false" for group in groups]
    items = f"(FROM {db}.hashdb_entries WHERE arrival BETWEEN {arrivals.min()} AND {arrivals.max()})"
    with db.incoming(rows):
        return db.table(
            f"SELECT new.hashdb_row, {', '.join(tests)} FROM hashdb_incoming new "
            f"JOIN {items} e ON e.arrival = new.arrival WHERE {' OR '.join(tests)}"
        )
