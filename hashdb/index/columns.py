"""The columns that searches return and filter by, as an Arrow stream whose batches are read when first needed."""

import zlib
from collections.abc import Iterable
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from hashdb.index.array_file import ArrayFile, Arrays, Damaged
from hashdb.index.parts import Bytes, Parts

#: A batch is checked whole on its first use. More rows would slow that search, and fewer every filter.
BATCH_ROWS = 16_384


def write(parts: Parts, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> tuple[Bytes, Arrays]:
    """The stream, and the arrays by which `Columns` finds its way in it."""
    head = schema.serialize()
    offsets, first_rows, checksums = [head.size], [0], []

    def stream(file: BinaryIO) -> None:
        file.write(head)
        for batch in batches:
            file.write(message := batch.serialize())
            offsets.append(offsets[-1] + message.size)
            first_rows.append(first_rows[-1] + len(batch))
            checksums.append(zlib.crc32(message))

    saved = parts.save_bytes("columns", stream)
    table = {"batch_offsets": offsets, "batch_rows": first_rows, "batch_checksums": checksums}
    return saved, {"schema": np.frombuffer(head, "u1")} | {name: np.array(row, np.int64) for name, row in table.items()}


class Columns:
    def __init__(self, stream: Bytes, contents: ArrayFile) -> None:
        contents.verified("schema", "batch_offsets", "batch_rows", "batch_checksums")
        self.name, self._buffer = stream.name, pa.py_buffer(stream.buffer)
        self._offsets, self._checksums = contents["batch_offsets"], contents["batch_checksums"]
        if self._buffer.size != self._offsets[-1]:
            raise Damaged("its columns have been cut short")
        self._schema = pa.ipc.read_schema(pa.py_buffer(contents["schema"]))
        #: Each batch's first row.
        self.first_rows: list[int] = contents["batch_rows"][:-1].tolist()
        self._batches: dict[int, dict[str, pa.Array]] = {}

    def column(self, batch: int, field: pa.Field) -> pa.Array:
        """A column that the store gained after this segment was made is null."""
        if (columns := self._batches.get(batch)) is None:
            rows = pa.ipc.read_record_batch(self._message(batch), self._schema)
            columns = self._batches[batch] = dict(zip(self._schema.names, rows.columns, strict=True))
        if (column := columns.get(field.name)) is None:
            return pa.nulls(len(columns["id"]), field.type)
        # A zoned timestamp is in the zone of the process that wrote it.
        return column if column.type == field.type else column.cast(field.type)

    def verify(self) -> None:
        for batch in range(len(self.first_rows)):
            self._message(batch)

    def _message(self, batch: int) -> pa.Buffer:
        message = self._buffer[self._offsets[batch] : self._offsets[batch + 1]]
        if zlib.crc32(message) != self._checksums[batch]:
            raise Damaged("its columns do not match their checksum")
        return message
