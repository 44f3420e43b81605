"""From whatever a caller passes as a chunk to a `Source`."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import duckdb

from hashdb.errors import InputError, Option, failed_query
from hashdb.io import frames, relations
from hashdb.io.hints import Hints
from hashdb.io.source import READ_ROWS, Source
from hashdb.storage.database import Database
from hashdb.storage.transaction import quoted

#: A query that may hold a password is not recorded, since `info` and every copy of the store would show it.
CREDENTIALS = re.compile(r"(password|passwd|pwd|token|secret|_key)\s*[=']|://[^/\s']*:[^/\s']*@", re.IGNORECASE)


@dataclass(frozen=True)
class Query:
    """A SELECT over the store's own database."""

    sql: str


@dataclass(frozen=True)
class Joined:
    """A chunk, and others that each add columns to it, row by row."""

    main: Any
    others: Sequence[Any]


def of(chunk: Any, sql: str | None, others: Any) -> Any:
    main = chunk if sql is None else Query(sql)
    others = others if isinstance(others, list | tuple) else [] if others is None else [others]
    return Joined(main, others) if others else main


def is_file(given: Any) -> bool:
    """Or a folder. Such a chunk can be read twice."""
    if isinstance(given, Joined):
        return all(map(is_file, (given.main, *given.others)))
    return isinstance(given, str | os.PathLike)


@contextmanager
def opened(given: Any, hints: Hints, database: Database | None = None) -> Iterator[Source]:
    if isinstance(given, Source):
        yield given
    elif isinstance(given, str | os.PathLike):
        from hashdb.io import files

        yield files.open_file(Path(given).expanduser(), hints)
    elif isinstance(given, Joined):
        from hashdb.io.source import side_by_side

        with ExitStack() as stack:
            parts = [(given.main, hints), *((other, replace(hints, beside=True)) for other in given.others)]
            yield side_by_side([stack.enter_context(opened(part, own, database)) for part, own in parts])
    elif isinstance(given, Query):
        with (
            database.for_user() if database and database.exists() else duckdb.connect() as db,
            _selected(db, given.sql) as source,
        ):
            yield source
    else:
        yield frames.open_frame(given, keep_numbers=lambda: hints.stored_integers)


@contextmanager
def _selected(db: duckdb.DuckDBPyConnection, sql: str) -> Iterator[Source]:
    """Databases that the query attaches first are detached afterwards."""

    def attached() -> set[str]:
        return {name for (name,) in db.execute("SELECT database_name FROM duckdb_databases()").fetchall()}

    with ExitStack() as stack:
        try:
            kinds = [statement.type for statement in db.extract_statements(sql)]
            if kinds != [duckdb.StatementType.ATTACH] * (len(kinds) - 1) + [duckdb.StatementType.SELECT]:
                raise InputError(Option("sql"), " takes one SELECT statement, after any ATTACH.")
            *first, last = db.extract_statements(sql)
            for statement in first:
                before = attached()
                db.execute(statement)
                for new in attached() - before:
                    stack.callback(db.execute, f"DETACH {quoted(new)}")
            name = "<query>" if CREDENTIALS.search(last.query) else " ".join(last.query.split())
            reader = relations.for_arrow(name, db.sql(last.query)).arrow(READ_ROWS)
        except duckdb.Error as error:
            raise failed_query(error) from error
        yield frames.open_frame(reader, name)
