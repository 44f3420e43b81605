"""From whatever a caller passes as a chunk to a `Source`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb

from hashdb.errors import InputError, Option, failed_query
from hashdb.io import files, frames, relations
from hashdb.io.source import READ_ROWS, Source, Verbatim
from hashdb.storage.handle import Handle


@dataclass(frozen=True)
class Query:
    """A SELECT over the store's own database."""

    sql: str


@contextmanager
def opened(given: Any, verbatim: Verbatim, handle: Handle | None = None) -> Iterator[Source]:
    if isinstance(given, Source):
        yield given
    elif isinstance(given, str | os.PathLike):
        yield files.open_file(Path(given).expanduser(), verbatim)
    elif isinstance(given, Query):
        name = " ".join(given.sql.split())
        with handle.database.for_user() if handle and handle.database.exists() else duckdb.connect() as db:
            try:
                kinds = [statement.type for statement in db.extract_statements(given.sql)]
                if kinds != [duckdb.StatementType.SELECT]:
                    raise InputError(Option("sql"), " takes one SELECT statement.")
                reader = relations.for_arrow(name, db.sql(given.sql)).arrow(READ_ROWS)
            except duckdb.Error as error:
                raise failed_query(error) from error
            yield frames.open_frame(reader, name)
    else:
        yield frames.open_frame(given)
