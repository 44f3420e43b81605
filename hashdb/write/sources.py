"""From whatever a caller passes as a chunk to a `Source`."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb

from hashdb.errors import InputError, summary
from hashdb.io import files, frames
from hashdb.io.source import READ_ROWS, Source, Verbatim
from hashdb.storage.handle import Handle


@dataclass(frozen=True)
class Query:
    """A SELECT over the store's own database."""

    sql: str


@contextmanager
def opened(handle: Handle, given: Any, verbatim: Verbatim) -> Iterator[Source]:
    if isinstance(given, Source):
        yield given
    elif isinstance(given, str | os.PathLike):
        yield files.open_file(Path(given).expanduser(), verbatim)
    elif isinstance(given, Query):
        with ExitStack() as stack:
            connection = stack.enter_context(
                handle.database.for_user() if handle.database.exists() else duckdb.connect()
            )
            try:
                if [statement.type for statement in connection.extract_statements(given.sql)] != [
                    duckdb.StatementType.SELECT
                ]:
                    raise InputError("--sql takes one SELECT statement.")
                reader = connection.sql(given.sql).arrow(READ_ROWS)
            except duckdb.Error as error:
                raise InputError(f"The query failed: {summary(error)}") from error
            yield frames.open_frame(reader, " ".join(given.sql.split()))
    else:
        yield frames.open_frame(given)
