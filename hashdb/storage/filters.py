"""Which items pass a search's `where`, `label` and `as_of`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import duckdb
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hashdb.arrays import to_flags, to_numpy
from hashdb.checks import as_python
from hashdb.errors import InputError, Option, summary
from hashdb.schema import Catalog
from hashdb.storage.entries import LOAD_ROWS
from hashdb.storage.transaction import Connection, Transaction, listed, quoted


@dataclass(frozen=True)
class Parameters:
    """The values of the `?` or `$name` in a user's SQL. Two are equal if they would be bound alike."""

    values: list[Any] | dict[str, Any] = field(compare=False)
    key: str

    @classmethod
    def of(cls, given: Any) -> "Parameters | None":
        if given is None:
            return None
        if not isinstance(given, list | tuple | Mapping):
            raise InputError(Option("parameters"), f" must be a list or a dict, not {given!r}.")
        values = (
            {name: as_python(value) for name, value in given.items()}
            if isinstance(given, Mapping)
            else list(map(as_python, given))
        )
        return cls(values, repr(values))


class Filter(NamedTuple):
    where: str | None
    #: Any of these.
    labels: tuple[str, ...] | None = None
    as_of: int | None = None
    parameters: Parameters | None = None

    def sql(self) -> str:
        parts = [] if self.as_of is None else [f"round <= {self.as_of}"]
        parts += [] if self.labels is None else [f"list_has_any(labels, [{listed(self.labels)}])"]
        return " AND ".join(parts + ([] if self.where is None else [_one_expression("where", self.where)]))


@contextmanager
def selected(
    db: Transaction, stored: Catalog, wanted: Filter, columns: Mapping[str, str], source: str | None = None
) -> Iterator[duckdb.DuckDBPyRelation]:
    """Each of `columns`, by its name and its expression, for the items that pass. Parameters go to `where` first."""
    visible = ", ".join(map(quoted, ["id", "round", "labels", *stored.metadata, "arrival"]))
    items = f"(SELECT {visible} FROM {source or f'{db}.hashdb_entries'}) hashdb_items"
    values = ", ".join(f"{_one_expression('set', text)} AS {quoted(name)}" for name, text in columns.items())
    where = "true" if wanted.where is None else _one_expression("where", wanted.where)
    judged = f"(SELECT *, {where} AS hashdb_where FROM {items}) hashdb_items"
    query = f"FROM {judged} SELECT {values}, hashdb_where WHERE {wanted._replace(where='hashdb_where').sql()}"
    try:
        with db.in_use() as connection:
            rows = connection.sql(query, params=wanted.parameters and wanted.parameters.values)
            if (kind := str(rows.types[-1])) != "BOOLEAN":  # DuckDB would take a number for a truth value
                raise InputError(f"where must be one boolean expression, but {wanted.where!r} gives {kind}.")
            yield rows.select(*map(quoted, columns))
    except (duckdb.Error, OSError) as error:
        computes = any(text not in (name, quoted(name)) for name, text in columns.items())
        setting = ", or set those values" if computes else ""
        raise InputError(f"Cannot filter by {wanted.where!r}{setting}: {summary(error)}") from error


def passing(db: Transaction, stored: Catalog, wanted: Filter, source: str | None = None) -> NDArray[np.bool_]:
    """By arrival, from the store's own table or from `source`."""
    keep = np.zeros(stored.last.end, np.bool_)
    with selected(db, stored, wanted, {"arrival": "arrival"}, source) as rows:
        for batch in rows.arrow(LOAD_ROWS):
            keep[to_numpy(batch[0], np.int64)] = True
    return keep


def passing_rows(scratch: Connection, columns: pa.Table, wanted: Filter) -> NDArray[np.bool_] | None:
    """By row, for a filter that reads only these columns. None if it fails, as it may on a deleted item's values."""
    try:
        scratch.register("hashdb_items", columns.__arrow_c_stream__())
        tests = [wanted._replace(where=None).sql(), Filter(wanted.where).sql()]
        query = f"SELECT {', '.join(filter(None, tests))} FROM hashdb_items"
        passes = scratch.sql(query, params=wanted.parameters and wanted.parameters.values).to_arrow_table()
    except duckdb.Error:
        return None
    is_boolean = set(passes.schema.types) == {pa.bool_()}
    return reduce(np.logical_and, map(to_flags, passes.columns)) if is_boolean else None


@lru_cache(64)
def _one_expression(option: str, text: str) -> str:
    """Alone, the text could carry a clause; in brackets, it could close them. So it must parse both ways."""
    try:
        duckdb.SQLExpression(text)
        duckdb.SQLExpression(bracketed := f"({text}\n)")
    except duckdb.Error as error:
        kind = "boolean expression" if option == "where" else "expression for each column"
        raise InputError(f"{option} must be one {kind}, not {text!r}: {summary(error)}") from error
    return bracketed
