"""Checked batches, on disk unless they are few. A round reads its chunk several times, and it may not fit in memory."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hashdb.settings import NO_DISK

#: One batch of up to this many rows stays in memory, which spares a small write its files.
HELD_ROWS = 256


class Spool:
    def __init__(self, path: Path, batches: Iterable[pa.RecordBatch]) -> None:
        self._path, rest = path, iter(batches)
        first = list(islice(rest, 1))
        first += islice(rest, None if (held := path.parent == NO_DISK) else int(sum(map(len, first)) <= HELD_ROWS))
        self.rows, self.schema = sum(map(len, first)), first[0].schema if first else pa.schema([])
        self._held = first if held or (len(first) < 2 and self.rows <= HELD_ROWS) else None
        if self._held is None:
            self.rows = 0
            with pa.OSFile(str(path), "w") as file, pa.ipc.new_file(file, self.schema) as writer:
                for batch in chain(first, rest):
                    writer.write_batch(batch)
                    self.rows += len(batch)

    def batches(self, columns: Sequence[str] | None = None) -> Iterator[pa.RecordBatch]:
        """Only the columns asked for are read from disk."""
        if not self.rows:
            return
        names = list(columns or self.schema.names)
        if self._held:
            yield from (batch.select(names) for batch in self._held)
            return
        options = pa.ipc.IpcReadOptions(
            included_fields=[self.schema.get_field_index(name) for name in names], use_threads=False
        )
        with pa.OSFile(str(self._path)) as file:
            reader = pa.ipc.open_file(file, options=options)
            for number in range(reader.num_record_batches):
                yield reader.get_batch(number).select(names)

    def numbered(self, columns: Sequence[str] | None = None) -> Iterator[tuple[NDArray[np.int64], pa.RecordBatch]]:
        """Each batch after the numbers of its rows."""
        done = 0
        for batch in self.batches(columns):
            yield np.arange(done, done := done + len(batch)), batch

    def values(self, column: str) -> list[Any]:
        return [value for batch in self.batches([column]) for value in batch[0].to_pylist()]

    def reader(self, columns: Sequence[str] | None) -> pa.RecordBatchReader:
        schema = pa.schema(map(self.schema.field, columns)) if columns else self.schema
        return pa.RecordBatchReader.from_batches(schema, self.batches(columns))
