"""Small pieces of SQL that the other storage modules share."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import duckdb
import pyarrow as pa

from hashdb.bits import words_for

Connection = duckdb.DuckDBPyConnection


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def listed(numbers: Iterable[int]) -> str:
    """Written into an IN list rather than bound, because only then does DuckDB skip the rows between them."""
    return ", ".join(str(int(number)) for number in numbers) or "NULL"


def word_columns(bits: int) -> list[str]:
    return [f"hashdb_word{word}" for word in range(words_for(bits))]


def code_list(bits: int) -> str:
    return f"[{', '.join(word_columns(bits))}]"


def row(connection: Connection, query: str, *parameters: object) -> tuple[Any, ...] | None:
    """The only row, if there is one. Not by `fetchone`, after which DuckDB counts the connection as busy."""
    return next(iter(connection.execute(query, parameters).fetchall()), None)


def one(connection: Connection, query: str, *parameters: object) -> Any:
    """The value of a query that gives one."""
    [(value,)] = connection.execute(query, parameters).fetchall()
    return value


def table(connection: Connection, query: str) -> pa.Table:
    return connection.sql(query).to_arrow_table()


def stream(connection: Connection, query: str, rows: int) -> pa.RecordBatchReader:
    return connection.sql(query).arrow(rows)


@contextmanager
def incoming(connection: Connection, rows: pa.Table | pa.RecordBatchReader) -> Iterator[None]:
    """Makes Arrow data readable as `hashdb_incoming`. A reader can be read only once."""
    connection.register("hashdb_incoming", rows)
    yield
    connection.unregister("hashdb_incoming")


def append(connection: Connection, name: str, rows: pa.Table | pa.RecordBatchReader) -> None:
    with incoming(connection, rows):
        connection.execute(f"INSERT INTO {name} BY NAME SELECT * FROM hashdb_incoming")
