"""Which items pass a search's `where`, `label` and `as_of`."""

from collections.abc import Sequence
from functools import reduce
from operator import and_
from typing import Any, NamedTuple

import duckdb
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hashdb.arrays import to_flags, to_numpy
from hashdb.errors import InputError, summary
from hashdb.storage.catalog import Catalog
from hashdb.storage.entries import LOAD_ROWS
from hashdb.storage.session import Connection, Session, literal, quoted


class Filter(NamedTuple):
    where: str | None
    #: Any of these.
    labels: tuple[str, ...] | None
    as_of: int | None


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


def passing(db: Session, stored: Catalog, wanted: Filter) -> NDArray[np.bool_]:
    """By arrival, from the store's own table."""
    keep = np.zeros(stored.last.end, np.bool_)
    columns = ", ".join(map(quoted, ["id", "round", "labels", *stored.metadata, "arrival"]))
    try:
        with db.in_use() as connection:
            items = connection.sql(f"SELECT {columns} FROM {db}.hashdb_entries").set_alias("hashdb_items")
            for rows in items.filter(_condition(items, wanted)).select("arrival").arrow(LOAD_ROWS):
                keep[to_numpy(rows[0], np.int64)] = True
    except (duckdb.Error, OSError) as error:
        raise InputError(f"Cannot filter by {wanted.where!r}: {summary(error)}") from error
    return keep


def passing_rows(scratch: Connection, columns: pa.Table, wanted: Filter) -> NDArray[np.bool_] | None:
    """By row, for a filter that reads only these columns. None if it fails, as it may on a deleted item's values."""
    try:
        items = scratch.from_arrow(columns.__arrow_c_stream__())
        return to_flags(items.select(_condition(items, wanted)).to_arrow_table()[0])
    except duckdb.Error:
        return None


def _condition(items: duckdb.DuckDBPyRelation, wanted: Filter) -> duckdb.Expression:
    parts = []
    if wanted.as_of is not None:
        parts.append(duckdb.SQLExpression(f"round <= {wanted.as_of}"))
    if wanted.labels is not None:
        labels = duckdb.FunctionExpression("list_value", *map(duckdb.ConstantExpression, wanted.labels))
        parts.append(duckdb.FunctionExpression("list_has_any", duckdb.ColumnExpression("labels"), labels))
    if (where := wanted.where) is not None:
        # Alone, the text could carry a clause or a last semicolon; in brackets, it could close them. It must parse
        # both ways.
        try:
            parts.append(duckdb.SQLExpression(where))
            duckdb.SQLExpression(f"({where}\n)")
        except duckdb.Error as error:
            raise InputError(f"where must be one boolean expression, not {where!r}: {summary(error)}") from error
        if (kind := [str(kind) for kind in items.select(parts[-1]).types]) != ["BOOLEAN"]:
            raise InputError(f"where must be one boolean expression, but {where!r} gives {', '.join(kind)}.")
    return reduce(and_, parts)
