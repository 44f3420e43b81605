"""What an export states about its columns, and the way back for those that it wrote in another type."""

import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import duckdb
import pyarrow as pa

from hashdb.arrays import whole
from hashdb.errors import InputError, summary
from hashdb.io.source import ROLE


def stated(field: pa.Field) -> dict[str, Any]:
    """Empty, unless the column comes from an export."""
    return dict(json.loads((field.metadata or {}).get(ROLE, "{}")))


def cast(connection: duckdb.DuckDBPyConnection, values: pa.Array, sql_type: str) -> pa.Array:
    as_type = duckdb.ColumnExpression("v").cast(connection.sqltype(sql_type))
    return whole(connection.from_arrow(pa.table({"v": values})).select(as_type).to_arrow_table()[0])


def restored(source: str, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    with ExitStack() as stack:
        connection = None
        for batch in batches:
            for place, field in enumerate(batch.schema):
                if field.metadata and (sql_type := stated(field).get("type")):
                    connection = connection or stack.enter_context(duckdb.connect())
                    try:
                        values = cast(connection, batch.column(place), sql_type)
                    except duckdb.Error as error:
                        raise InputError(f"{source}, column {field.name!r}: {summary(error)}") from error
                    batch = batch.set_column(place, field.with_type(values.type), values)
            yield batch
