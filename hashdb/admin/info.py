"""The steps that look at a store as a whole: `info`, `rounds`, `verify`, and the user's own SQL."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import duckdb
import pyarrow as pa

from hashdb.errors import InputError, StoreError, summary
from hashdb.index.scan import kernel
from hashdb.storage import catalog, entries, migrate, verify
from hashdb.storage.handle import Handle
from hashdb.storage.sqltext import table

READING = (duckdb.StatementType.SELECT, duckdb.StatementType.EXPLAIN)


def info(handle: Handle) -> dict[str, Any]:
    with handle.reading() as connection:
        stored, live = catalog.load(connection), entries.count(connection)
        modalities = {
            name: {"width": width}
            | (dict(zip(("content", "encoder", "revision"), encoder, strict=True)) if encoder else {})
            for name, (width, encoder) in stored.modalities.items()
        }
        return {
            "store": handle.database.name,
            "format": migrate.stored_format(connection, handle.database.name),
            "items": live,
            "deleted": stored.last.end - live,
            "rounds": stored.last.round,
            "classes": len(catalog.classes(connection)),
            "id_type": stored.id_type,
            "modalities": modalities,
            "metadata": stored.metadata,
            **stored.settings.flat(),
            "kernel": kernel(),
        }


def rounds(handle: Handle) -> pa.Table:
    with handle.reading() as connection:
        return table(connection, "FROM hashdb_rounds ORDER BY round")


def check(handle: Handle) -> None:
    with handle.reading() as connection:
        problems = list(verify.problems(connection, catalog.load(connection)))
    if problems:
        more = f"; and {len(problems) - 10} more" if len(problems) > 10 else ""
        raise StoreError(
            f"{handle.database.name} is damaged: {'; '.join(problems[:10])}{more}. Restore a backup, or rebuild."
        )


def sql(handle: Handle, query: str, parameters: Sequence[Any] | Mapping[str, Any] | None) -> pa.Table:
    """Only a statement that may write takes the writer's turn, so queries share the file."""
    if not handle.database.exists():
        raise handle.missing()
    try:
        with duckdb.connect() as parser:
            kinds = [statement.type for statement in parser.extract_statements(query)]
    except duckdb.Error as error:
        raise _failed(error) from error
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
            raise _failed(error) from error


def _failed(error: Exception) -> InputError:
    return InputError(f"The query failed: {summary(error)}")
