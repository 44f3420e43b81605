"""Checked batches on disk. A round reads its chunk several times, and the chunk may not fit in memory."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

import pyarrow as pa


class Spool:
    def __init__(self, path: Path, batches: Iterable[pa.RecordBatch]) -> None:
        self._path = path
        self.rows = 0
        self.schema = pa.schema([])
        rest = iter(batches)
        if (first := next(rest, None)) is None:
            return
        self.schema = first.schema
        with pa.OSFile(str(path), "w") as file, pa.ipc.new_file(file, self.schema) as writer:
            for batch in chain([first], rest):
                writer.write_batch(batch)
                self.rows += len(batch)

    def batches(self, columns: Sequence[str] | None = None) -> Iterator[pa.RecordBatch]:
        """Only the columns asked for are read from disk."""
        if not self.rows:
            return
        names = list(columns or self.schema.names)
        options = pa.ipc.IpcReadOptions(
            included_fields=[self.schema.get_field_index(name) for name in names], use_threads=False
        )
        with pa.OSFile(str(self._path)) as file:
            reader = pa.ipc.open_file(file, options=options)
            for number in range(reader.num_record_batches):
                yield reader.get_batch(number).select(names)

    def reader(self, columns: Sequence[str]) -> pa.RecordBatchReader:
        return pa.RecordBatchReader.from_batches(pa.schema(map(self.schema.field, columns)), self.batches(columns))
