"""Which items pass a search's `where` and `label`."""

import re
from collections.abc import Sequence

import duckdb
import numpy as np
from numpy.typing import NDArray

from hashdb.arrays import to_numpy
from hashdb.errors import InputError, summary
from hashdb.storage.entries import LOAD_ROWS
from hashdb.storage.sqltext import Connection

#: Words that let an expression's answer change while the store does not: clocks, dice, and other tables or files.
_UNSTEADY = re.compile(
    r"\b(select|from|now|today|ag[eo]|random|\w*uuid\w*|\w*current_\w+|localtime\w*|transaction_timestamp|getvariable)\b",
    re.I,
)


def is_steady(where: str | None) -> bool:
    """Whether the items that pass can be remembered until the store changes."""
    return not _UNSTEADY.search(where or "")


def passing(
    connection: Connection, end: int, where: str | None, labels: Sequence[str] | None, as_of: int | None
) -> NDArray[np.bool_]:
    """By arrival: whether the item meets `where`, has any of `labels`, and had arrived by round `as_of`."""
    keep = np.zeros(end, np.bool_)
    items = connection.sql("FROM hashdb_entries AS hashdb_items")
    if as_of is not None:
        items = items.filter(f"round <= {as_of}")
    if labels is not None:
        wanted = duckdb.FunctionExpression("list_value", *map(duckdb.ConstantExpression, labels))
        items = items.filter(duckdb.FunctionExpression("list_has_any", duckdb.ColumnExpression("labels"), wanted))
    try:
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
