"""A connection to one collection, and the small pieces of SQL that the other storage modules share."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import duckdb
import pyarrow as pa

from hashdb.bits import words_for
from hashdb.errors import StoreError

Connection = duckdb.DuckDBPyConnection

#: The Arrow types whose values reach DuckDB unchanged by way of Python, and come back from it unchanged.
EXACT_TYPES = {
    *(pa.null(), pa.bool_(), pa.int32(), pa.uint32(), pa.int64(), pa.float32(), pa.float64(), pa.string(), pa.binary()),
    *(pa.list_(pa.string()), pa.list_(pa.float32())),
}

#: The settings that hashdb's SQL expects, which an application may have changed, and how DuckDB spells their values.
NEEDED = {
    "default_order": ("ASC", "ASCENDING"),
    "default_null_order": ("NULLS_LAST",),
    "default_collation": ("",),
    "integer_division": ("false",),
    "preserve_identifier_case": ("true", "preserve_case"),
    "arrow_output_version": ("1.0",),  # which has no list views, string views or short decimals
    "arrow_large_buffer_size": ("false",),
    "arrow_lossless_conversion": ("false",),
}
#: These change no answer. Rows that are stored in their order of arrival are found faster.
PREFERRED = {"preserve_insertion_order": ("true",), "enable_progress_bar": ("false",)}

_ALL = NEEDED | PREFERRED
#: These decide what a time without a zone means. They are kept at this process's own, whatever an application sets.
_LOCAL = ("TimeZone", "Calendar")


@dataclass(frozen=True)
class Transaction:
    """Write every name as f"{db}.hashdb_name". DuckDB would look for a bare one in `main` too.

    The connection has DuckDB's default order, collation and Arrow types: see `with_defaults`.
    """

    connection: Connection
    catalog: str
    schema: str
    #: The schema of this catalog that the connection is known to be in.
    starts_in: str | None = None
    #: A round whose relabelled items' vectors are also to be found under the arrivals that they had then.
    as_of: int | None = None
    #: That of the store in its file, if it has been read. The tables here are always in the current one.
    format: int | None = None

    def __str__(self) -> str:
        return f"{quoted(self.catalog)}.{quoted(self.schema)}"

    def is_schema(self, name: str) -> bool:
        """DuckDB ignores the case of ASCII letters alone."""
        return name.encode().lower() == self.schema.encode().lower()

    def run(self, query: str, *parameters: object) -> list[tuple[Any, ...]]:
        """Never by `fetchone`, after which DuckDB counts the connection as busy."""
        return self.connection.execute(query, parameters).fetchall()

    def one(self, query: str, *parameters: object) -> Any:
        """The value of a query that gives one."""
        [(value,)] = self.run(query, *parameters)
        return value

    def table(self, query: str) -> pa.Table:
        return self.connection.sql(query).to_arrow_table()

    def stream(self, query: str, rows: int) -> pa.RecordBatchReader:
        return self.connection.sql(query).arrow(rows)

    def types(self, source: str) -> dict[str, str]:
        """Column -> its SQL type."""
        relation = self.connection.sql(f"FROM {source}")
        return dict(zip(relation.columns, map(str, relation.types), strict=True))

    @contextmanager
    def incoming(self, rows: pa.Table | pa.RecordBatchReader) -> Iterator[None]:
        """Makes Arrow data readable as `hashdb_incoming`. A reader can be read only once."""
        self.connection.register("hashdb_incoming", rows)
        yield
        self.connection.unregister("hashdb_incoming")

    def append(self, name: str, rows: pa.Table | pa.RecordBatchReader) -> None:
        if isinstance(rows, pa.Table) and len(rows) == 1 and EXACT_TYPES.issuperset(rows.schema.types):
            self.insert(name, **rows.to_pylist()[0])  # in half the time that DuckDB takes to set up a scan of Arrow
            return
        with self.incoming(rows):
            self.run(f"INSERT INTO {self}.{name} BY NAME SELECT * FROM hashdb_incoming")

    def insert(self, table: str, /, **values: object) -> None:
        names, places = ", ".join(map(quoted, values)), ", ".join("?" * len(values))
        self.run(f"INSERT INTO {self}.{table} ({names}) VALUES ({places})", *values.values())

    @contextmanager
    def in_use(self) -> Iterator[Connection]:
        """For a user's SQL, whose bare names then mean this collection's, if it exists yet, or else those of `main`."""
        if self.starts_in == self.schema:
            yield self.connection
            return
        before = self.one("SELECT current_setting('search_path')")
        schemas = self.run("SELECT database_name, schema_name FROM duckdb_schemas()")
        if any(database == self.catalog and self.is_schema(name) for database, name in schemas):
            self.run(f"USE {self}")
        try:
            yield self.connection
        finally:
            with suppress(duckdb.Error):  # nothing can be run once the user's transaction has failed
                self.run(f"SET search_path = {literal(before)}")


def _current(connection: Connection, names: Iterable[str]) -> tuple[Any, ...]:
    [values] = connection.execute("SELECT " + ", ".join(f"current_setting('{name}')" for name in names)).fetchall()
    return values


@cache
def _local() -> dict[str, tuple[str, ...]]:
    with duckdb.connect() as scratch:
        return {name: (value,) for name, value in zip(_LOCAL, _current(scratch, _LOCAL), strict=True)}


def with_defaults(connection: Connection, shared: bool = False) -> Connection:
    """For this connection alone, which must be hashdb's own. Its instance may be `shared` with an application."""
    every = _ALL | _local() if shared else _ALL
    for (name, wanted), value in zip(every.items(), _current(connection, every), strict=True):
        if str(value).lower() not in map(str.lower, wanted):
            try:
                connection.execute(f"SET SESSION {name} = '{wanted[0]}'")
            except duckdb.InvalidInputException as error:
                if name not in PREFERRED:
                    raise StoreError(
                        f"hashdb cannot work under DuckDB's setting {name} = {value}, and the configuration is locked. "
                        "Set it with SET SESSION instead, or leave it unlocked."
                    ) from error
    return connection


def catalog_of(connection: Connection) -> str:
    [(name,)] = connection.execute("SELECT current_database()").fetchall()
    return str(name)


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def literal(text: str) -> str:
    """DuckDB's parser would take a NUL for the end of the statement."""
    return "'" + text.replace("'", "''").replace("\0", "' || chr(0) || '") + "'"


def listed(values: Iterable[int | str]) -> str:
    """Written into an IN list rather than bound, because only then does DuckDB skip the rows between them."""
    return ", ".join(literal(value) if isinstance(value, str) else str(int(value)) for value in values) or "NULL"


def word_columns(bits: int) -> list[str]:
    return [f"hashdb_word{word}" for word in range(words_for(bits))]


def code_list(bits: int) -> str:
    return f"[{', '.join(word_columns(bits))}]"
