"""Structured filters as one SQL condition, in which a request's text is only ever a known column or a literal."""

from collections.abc import Sequence

from hashdb.errors import InputError
from hashdb.server.bodies import Filter, Scalar
from hashdb.storage.sqltext import literal, quoted
from hashdb.store import Store


class Conditions:
    def __init__(self, store: Store) -> None:
        self._store = store
        #: A store never loses a column, so only a name that is not here needs the file.
        self._columns: list[str] = []

    def where(self, filters: Sequence[Filter]) -> str | None:
        return " AND ".join(_condition(self._column(given.column), given) for given in filters) or None

    def _column(self, name: str) -> str:
        if name not in self._columns:
            self._columns = ["id", "round", *self._store.info()["metadata"]]
            if name not in self._columns:
                raise InputError(f"There is no column {name!r}. Filters take {', '.join(self._columns)}.")
        return quoted(name)


def _condition(column: str, given: Filter) -> str:
    if given.value is None:
        return f"{column} IS NULL" if given.operator == "=" else f"{column} IS NOT NULL"
    if isinstance(given.value, list):
        return f"{column} IN ({', '.join(map(_literal, given.value)) or 'NULL'})"
    if given.operator == "contains":
        return f"contains({column}, {_literal(given.value)})"
    return f"{column} {given.operator} {_literal(given.value)}"


def _literal(value: Scalar) -> str:
    """DuckDB casts a quoted literal to the column's type, so a string also serves for a date or a large id."""
    return literal(value) if isinstance(value, str) else repr(value)
