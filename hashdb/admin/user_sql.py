"""The user's own SQL."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import duckdb
import pyarrow as pa

from hashdb.errors import InputError, failed_query
from hashdb.storage.handle import Handle

READING = (duckdb.StatementType.SELECT, duckdb.StatementType.EXPLAIN)


def run(handle: Handle, query: str, parameters: Sequence[Any] | Mapping[str, Any] | None) -> pa.Table:
    """Only a statement that may write takes the write lock, so queries share the file."""
    if handle.database.collection or not handle.database.exists():
        with handle.reading():  # or the names of a missing collection would be found in `main`
            pass
    try:
        with duckdb.connect() as parser:
            kinds = [statement.type for statement in parser.extract_statements(query)]
    except duckdb.Error as error:
        raise failed_query(error) from error
    if not isinstance(parameters, list | tuple | Mapping | None):
        raise InputError(f"parameters must be a list or a dict, not {parameters!r}.")
    if not kinds:
        raise InputError("The query is empty.")
    writes = any(kind not in READING for kind in kinds)
    if writes and handle.read_only and not set(kinds) <= {*READING, duckdb.StatementType.COPY}:
        handle.refuse_if_read_only()
    write = writes and not handle.read_only
    with handle.write_lock() if write else nullcontext(), handle.database.for_user(write) as connection:
        try:
            relation = connection.sql(query, params=parameters)
            return pa.table({}) if relation is None else relation.to_arrow_table()
        except (duckdb.Error, OSError) as error:
            raise failed_query(error) from error
