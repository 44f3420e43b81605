"""Which items pass a search's `where` and `label`."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import duckdb
import numpy as np
from numpy.typing import NDArray

from hashdb.arrays import to_numpy
from hashdb.errors import InputError, summary
from hashdb.storage.entries import LOAD_ROWS
from hashdb.storage.session import Session, literal, quoted

#: Words that let an expression's answer change while the store does not: clocks, dice, and other tables or files.
_UNSTEADY = re.compile(
    r"\b(select|from|now|today|ag[eo]|random|\w*uuid\w*|\w*current_\w+|localtime\w*|transaction_timestamp|getvariable)\b",
    re.I,
)


class Condition(NamedTuple):
    """A filter from a caller who may not write SQL. Its text is only ever a known column or a literal."""

    column: str
    operator: str
    value: Any

    def sql(self, columns: Sequence[str]) -> str:
        if self.column not in columns:
            raise InputError(f"There is no column {self.column!r}. Filters take {', '.join(columns)}.")
        column = quoted(self.column)
        if self.value is None:
            return f"{column} IS NULL" if self.operator == "=" else f"{column} IS NOT NULL"
        # DuckDB casts a quoted literal to the column's type, so a string also serves for a date or a large id.
        values = self.value if self.operator == "in" else [self.value]
        value = ", ".join(literal(value) if isinstance(value, str) else repr(value) for value in values) or "NULL"
        if self.operator == "contains":
            return f"contains({column}, {value})"
        return f"{column} IN ({value})" if self.operator == "in" else f"{column} {self.operator} {value}"


def is_steady(where: str | None) -> bool:
    """Whether the items that pass can be remembered until the store changes."""
    return not _UNSTEADY.search(where or "")


def passing(
    db: Session, end: int, where: str | None, labels: Sequence[str] | None, as_of: int | None
) -> NDArray[np.bool_]:
    """By arrival: whether the item meets `where`, has any of `labels`, and had arrived by round `as_of`."""
    keep = np.zeros(end, np.bool_)
    items = db.connection.sql(f"FROM {db}.hashdb_entries AS hashdb_items")
    if as_of is not None:
        items = items.filter(f"round <= {as_of}")
    if labels is not None:
        wanted = duckdb.FunctionExpression("list_value", *map(duckdb.ConstantExpression, labels))
        items = items.filter(duckdb.FunctionExpression("list_has_any", duckdb.ColumnExpression("labels"), wanted))
    try:
        with db.in_use():
            if where is not None:
                items = items.filter(_condition(items, where))
            for rows in items.select("arrival").arrow(LOAD_ROWS):
                keep[to_numpy(rows[0], np.int64)] = True
    except (duckdb.Error, OSError) as error:
        raise InputError(f"Cannot filter by {where!r}: {summary(error)}") from error
    return keep


def _condition(items: duckdb.DuckDBPyRelation, where: str) -> duckdb.Expression:
    # Alone, the text could carry a clause or a last semicolon; in brackets, it could close them. It must parse
    # both ways.
    try:
        condition = duckdb.SQLExpression(where)
        duckdb.SQLExpression(f"({where}\n)")
    except duckdb.Error as error:
        raise InputError(f"where must be one boolean expression, not {where!r}: {summary(error)}") from error
    if (kind := [str(kind) for kind in items.select(condition).types]) != ["BOOLEAN"]:
        raise InputError(f"where must be one boolean expression, but {where!r} gives {', '.join(kind)}.")
    return condition
