"""The user's own SQL."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import duckdb
import pyarrow as pa

from hashdb.errors import InputError, StoreError, failed_query
from hashdb.search import in_sql
from hashdb.storage.backends import Borrowed
from hashdb.storage.database import Database
from hashdb.storage.transaction import Connection

READING = (duckdb.StatementType.SELECT, duckdb.StatementType.EXPLAIN)
#: The words by which a SELECT can write.
_WRITING = re.compile(rb'"?(insert|update|delete|merge|truncate|nextval|setval)\b', re.I)


def run(
    database: Database, query: str, parameters: Sequence[Any] | Mapping[str, Any] | None, encoders: dict[str, Any]
) -> tuple[pa.Table, bool]:
    """The rows, and whether it altered a table. Only what may write takes the write lock, so queries share the file."""
    if database.collection or not database.exists():
        with database.reading():  # or the names of a missing collection would be found in `main`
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
    if writes and database.read_only and not set(kinds) <= {*READING, duckdb.StatementType.COPY}:
        database.refuse_if_read_only()
    write = writes and not database.read_only
    opened = database.for_user(write)
    if database.read_only and isinstance(database, Borrowed):
        opened = _unable_to_write(database, set(kinds) == {duckdb.StatementType.SELECT} and _only_reads(query))
    with (
        database.write_lock() if write else nullcontext(),
        opened as connection,
        in_sql.registered(connection, encoders, for_good=isinstance(database, Borrowed)),
    ):
        try:
            relation = connection.sql(query, params=parameters)
            return pa.table({}) if relation is None else relation.to_arrow_table(), duckdb.StatementType.ALTER in kinds
        except (duckdb.Error, OSError) as error:
            raise failed_query(error) from error


def broke_views(database: Database) -> bool:
    with suppress(StoreError), database.reading() as (_, stored):
        return not stored.views_fit
    return False


@contextmanager
def _unable_to_write(database: Borrowed, only_reads: bool) -> Iterator[Connection]:
    """A statement's kind does not say whether it writes, so DuckDB is left to refuse it, in a read-only transaction.

    The application's own transaction cannot be made read-only. During one, a statement that may write runs beside it.
    """
    with database.for_user() as connection:
        first, second = (connection.execute("SELECT txid_current()").fetchall() for _ in range(2))
        if first != second:
            connection.execute("BEGIN TRANSACTION READ ONLY")
            try:
                yield connection
            finally:
                with suppress(duckdb.Error):
                    connection.rollback()
        elif only_reads:
            yield connection
        else:
            with database.read() as db, db.in_use() as cursor:
                yield cursor


def _only_reads(select: str) -> bool:
    text = select.encode()  # DuckDB counts places in bytes
    return not any(_WRITING.match(text, place) for place, _ in duckdb.tokenize(select))
