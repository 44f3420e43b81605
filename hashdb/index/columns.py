"""The columns that searches return and filter by, as Arrow batches that are read when first needed."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hashdb.index.array_file import ArrayFile, as_array

#: A batch is checked whole on its first use. More rows would slow that search, and fewer every filter.
BATCH_ROWS = 16_384


def laid_out(schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[str, NDArray[Any]]]:
    yield "schema", as_array(schema.serialize())
    first_rows = [0]
    for number, batch in enumerate(batches):
        first_rows.append(first_rows[-1] + len(batch))
        yield str(number), as_array(batch.serialize())
    yield "first_rows", np.array(first_rows[:-1])


class Columns(ArrayFile):
    KIND = "columns"

    def __init__(self, buffer: memoryview, name: str = "") -> None:
        super().__init__(buffer, name)
        self._first_rows: list[int] = []
        self._batches: dict[int, dict[str, pa.Array]] = {}

    @property
    def first_rows(self) -> list[int]:
        """Of each batch."""
        self._first_rows = self._first_rows or self["first_rows"].tolist()
        return self._first_rows

    def column(self, batch: int, field: pa.Field) -> pa.Array:
        """A column that the store gained after this segment was made is null."""
        if (columns := self._batches.get(batch)) is None:
            schema = pa.ipc.read_schema(pa.py_buffer(self["schema"]))
            rows = pa.ipc.read_record_batch(pa.py_buffer(self[str(batch)]), schema)
            columns = self._batches[batch] = dict(zip(schema.names, rows.columns, strict=True))
        if (column := columns.get(field.name)) is None:
            return pa.nulls(len(columns["id"]), field.type)
        # A zoned timestamp is in the zone of the process that wrote it.
        return column if column.type == field.type else column.cast(field.type)

    def batches(self, field: pa.Field) -> list[pa.Array]:
        return [self.column(batch, field) for batch in range(len(self.first_rows))]
