"""A round's passes over a DataFrame. Spark computes it afresh for each, so each proves that it saw the same rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyspark.sql import DataFrame
from pyspark.sql.functions import xxhash64
from pyspark.sql.pandas.types import from_arrow_schema

from hashdb.arrays import to_numpy
from hashdb.errors import InputError
from hashdb.hashing.rows import Reduce, Rows
from hashdb.io.batches import BATCH_ROWS, VECTOR, prefixed
from hashdb.io.source import progress, rebatched
from hashdb.io.spool import Spool
from hashdb.spark import dataframes, jobs
from hashdb.spark.jobs import Batches
from hashdb.write.fit import Coder
from hashdb.write.stats import ChunkStats, RowMaker

T = TypeVar("T")

#: A hash of a row's id, labels and vectors. Summed, they make a digest that does not depend on the rows' order.
HASH = "hashdb_hash"
CHANGED = (
    f"The {dataframes.NAME} gave different rows on two passes, so nothing was written. "
    "Save it as Parquet or checkpoint it, and ingest that."
)


@dataclass(frozen=True)
class Part(Generic[T]):
    """What a pass found in some batches."""

    value: T
    #: The digests of every row, and of those that are not skipped.
    read: int
    kept: int


@dataclass(frozen=True)
class Reader:
    """Runs in a task: checks the rows, and leaves out the skipped ones."""

    checker: dataframes.ClusterChecker
    skipped: NDArray[Any]  # ids, sorted

    def __call__(self, batches: Batches) -> Iterator[Part[pa.RecordBatch]]:
        for given in rebatched(batches, BATCH_ROWS):
            batch = self.checker.check(given).append_column(HASH, given[HASH])
            if len(self.skipped):
                ids = batch["id"].to_numpy(zero_copy_only=False)
                batch = batch.filter(self.skipped.take(np.searchsorted(self.skipped, ids), mode="clip") != ids)
            yield Part(batch, _digest(given), _digest(batch))


@dataclass
class ClusterExecutor:
    frame: DataFrame
    checker: dataframes.ClusterChecker
    #: Some of the rows, checked. They give the types.
    first: pa.RecordBatch
    keep_features: bool
    folder: Path
    #: Sorted ids to leave out. Count again after setting them.
    skipped: NDArray[Any] = field(default_factory=lambda: np.empty(0))
    _read: int | None = None
    _kept: int | None = None
    _rows: int = 0

    def count(self) -> ChunkStats:
        """Checks every row."""
        stored = self.checker.context.modalities

        def counted(batch: pa.RecordBatch) -> ChunkStats:
            stats = ChunkStats()
            stats.count(batch, stored)
            return stats

        stats = self._fold(counted, ChunkStats.add)
        self.checker.widths |= stats.widths
        self._rows = stats.rows
        return stats

    def reduce(self, rows: RowMaker) -> Reduce:
        def over(summarise: Callable[[Rows], T], combine: Callable[[T, T], T]) -> T:
            # A label that `count` did not see means a changed row, which the digest reports after the pass.
            return self._fold(lambda batch: summarise(rows(dataframes.known_labels(batch, rows.classes))), combine)

        return over

    def encode(self, coder: Coder) -> Spool:
        return Spool(self.folder / "coded", progress(self._coded(coder), "Collecting", self._rows))

    def _coded(self, coder: Coder) -> Iterator[pa.RecordBatch]:
        """In order of id."""
        first, rows, keep_features = self.first, self._rows, self.keep_features  # a task must not close over `self`

        def finished(batch: pa.RecordBatch) -> pa.RecordBatch:
            coded = coder(dataframes.known_labels(batch, coder.rows.classes))
            for name in [*(prefixed(batch.schema, VECTOR).values() if keep_features else ()), HASH]:
                coded = coded.append_column(name, batch[name])
            return coded

        reader = Reader(self.checker, self.skipped)
        model = finished(first.append_column(HASH, pa.repeat(0, len(first))))
        names = ["id", *(f"_{place}" for place in range(1, model.num_columns))]

        def task(batches: Batches) -> Batches:
            try:
                yield from (finished(part.value).rename_columns(names) for part in reader(batches) if len(part.value))
            except InputError:
                return  # `count` passed every row, so they have changed. The driver finds the digest short.

        frame = self._selected(self.checker).mapInArrow(task, from_arrow_schema(model.rename_columns(names).schema))
        digest = 0
        for batch in rebatched(jobs.in_id_order(frame, rows * model.nbytes / len(model)), BATCH_ROWS):
            batch = batch.rename_columns(model.schema.names).cast(model.schema)
            digest = _added(digest, _digest(batch))
            yield batch
        if digest != self._kept:
            raise InputError(CHANGED)

    def _selected(self, checker: dataframes.ClusterChecker) -> DataFrame:
        hashed = xxhash64(*(f"_{place}" for place in range(len(checker.without_metadata().columns))))
        return self.frame.select(dataframes.inputs(self.frame, checker.columns)).withColumn(HASH, hashed)

    def _fold(self, summarise: Callable[[pa.RecordBatch], T], combine: Callable[[T, T], T]) -> T:
        """A batch whose rows are all skipped counts only in the digest: a learner never sees an empty one."""
        reader = Reader(self.checker.without_metadata(), self.skipped)

        def parts(batches: Batches) -> Iterator[Part[T | None]]:
            for part in reader(batches):
                yield Part(summarise(part.value) if len(part.value) else None, part.read, part.kept)

        def merged(a: Part[T | None], b: Part[T | None]) -> Part[T | None]:
            value = b.value if a.value is None else a.value if b.value is None else combine(a.value, b.value)
            return Part(value, _added(a.read, b.read), _added(a.kept, b.kept))

        total = jobs.folded(self._selected(reader.checker), parts, merged)
        if total is None or total.value is None or self._read not in (None, total.read):
            raise InputError(CHANGED)
        self._read, self._kept = total.read, total.kept
        return total.value


def _digest(batch: pa.RecordBatch) -> int:
    return int(to_numpy(batch[HASH], np.uint64).sum())


def _added(a: int, b: int) -> int:
    return (a + b) % 2**64
