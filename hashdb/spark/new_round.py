"""`hashdb.spark.ingest`: the one write pipeline, with the rows left where they are."""

import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyspark.sql import DataFrame
from pyspark.sql.functions import monotonically_increasing_id, xxhash64
from pyspark.sql.pandas.types import from_arrow_schema

from hashdb.checks import one_of
from hashdb.errors import InputError, StoreError
from hashdb.hashing.rows import Reduce, Rows
from hashdb.io.batches import BATCH_ROWS, VECTOR, prefixed
from hashdb.io.hints import ColumnOptions
from hashdb.io.source import Source, progress, rebatched
from hashdb.io.spool import Spool
from hashdb.report import Report
from hashdb.settings import OnConflict, Train
from hashdb.spark import dataframes
from hashdb.spark.dataframes import NAME, Batches
from hashdb.storage import entries
from hashdb.store import Store
from hashdb.write.append import all_skipped, no_rows, review
from hashdb.write.change import Change
from hashdb.write.conflicts import CURE, NONE
from hashdb.write.fit import Coder
from hashdb.write.state import StoreState
from hashdb.write.stats import ChunkStats, RowMaker

T = TypeVar("T")
#: What a pass found in some batches, the digest of every row, and that of the rows that are not skipped.
Part = tuple[T | None, int, int]

#: A hash of a row's id, labels and vectors. Summed, they make a digest that does not depend on the rows' order.
HASH = "hashdb_hash"
CHANGED = (
    f"The {NAME} gave different rows on two passes, so nothing was written. "
    "Save it as Parquet or checkpoint it, and ingest that."
)


def ingest(
    store: Store,
    dataframe: DataFrame,
    *,
    train: Train = "always",
    on_conflict: OnConflict = "error",
    id_column: str | None = None,
    label_column: str | None = None,
    multi_hot: bool = False,
    modality: Mapping[str, str] | None = None,
    metadata: str | Sequence[str] = (),
) -> Report:
    """Adds one round, whole or not at all, as `Store.ingest` would add the same rows sorted by id.

    The DataFrame is read several times, and must give the same rows each time. Its vectors come to the driver only
    if the store keeps features.
    """
    one_of("train", train, Train)
    one_of("on_conflict", on_conflict, OnConflict)
    columns = ColumnOptions.of(id_column, label_column, multi_hot, modality, metadata)
    with dataframes.explained():
        return store.writer.write(partial(_prepare, dataframe, columns, on_conflict), train)


def _prepare(frame: DataFrame, columns: ColumnOptions, rule: OnConflict, state: StoreState, folder: Path) -> Change:
    if not len(first := dataframes.first_rows(frame)):
        return no_rows(NAME)
    checker = dataframes.checker(first, columns, state.context)
    schema, first = checker.schema, checker(first, 0)
    if schema.id is None:
        raise InputError(
            f"{NAME}: there is no column 'id', and a DataFrame has no order to number its rows by. "
            "Name the ids with id_column, or add them and save the result."
        )
    executor = ClusterExecutor(frame, checker, first, state.settings.keep_features, folder)
    stats = executor.count()
    skipped, replaced = _clashes(state, frame, schema.id, first["id"], stats.rows, rule, folder)
    report = replace(review(Source(NAME, ()), schema, state.context, rule), skipped=len(skipped))
    if len(skipped) == stats.rows:
        return all_skipped(report)
    if len(skipped):
        executor.skipped = skipped
        stats = executor.count()
    if state.settings.keep_features:
        _check_room(stats, folder)
    return Change(replace(report, replaced=len(replaced)), schema.remembered, executor, stats, replaced=replaced)


def _check_room(stats: ChunkStats, folder: Path) -> None:
    """Before the training, not after it. Kept features lie on disk twice until the commit."""
    needed = 2 * 4 * sum(rows * stats.widths[name] for name, rows in stats.vectors.items())
    if needed > (free := shutil.disk_usage(folder).free):
        raise StoreError(
            f"This store keeps features, and these need {needed / 1e9:,.1f} GB on the driver's disk, which has "
            f"{free / 1e9:,.1f} GB free. Use a new store, made by connect(..., keep_features=False)."
        )


def _clashes(
    state: StoreState, frame: DataFrame, column: str, first: pa.Array, rows: int, rule: OnConflict, folder: Path
) -> tuple[NDArray[Any], entries.Arrivals]:
    """The ids to skip, sorted, and the stored items to delete. `first` is some of the checked ids."""
    where = f"{NAME}, column {column!r}"
    ids = frame.select(
        dataframes.column(frame, column).cast("string" if first.type == pa.string() else "long").alias("id")
    )
    if repeated := ids.groupBy("id").count().where("count > 1").first():
        raise InputError(
            f"{where}: the id {repeated.id!r} is repeated, and a DataFrame has no order to say which row wins. "
            "Keep one row an id, as dropDuplicates does."
        )
    if state.stored is None:
        return NONE, NONE

    numbered = ids.withColumn("row", monotonically_increasing_id())
    spool = Spool(folder / "ids", dataframes.in_id_order(numbered, rows * (first.nbytes / len(first) + 8)))
    if not spool.rows:  # the DataFrame has changed, which the next pass reports
        return NONE, NONE
    with state.database.read() as db:
        _, arrivals = entries.matching(db, spool.reader(["id", "row"]))
        if rule == "replace" or not len(arrivals):
            return NONE, np.unique(arrivals)
        stored = entries.columns_at(db, ["id"], arrivals if rule == "skip" else arrivals[:1])["id"]
    if rule == "skip":
        return np.sort(stored.to_numpy()), NONE
    others = f", and so are {len(arrivals) - 1:,} more" if len(arrivals) > 1 else ""
    raise InputError(f"{where}: the id {stored[0].as_py()!r} is already stored{others}. ", CURE)


@dataclass
class ClusterExecutor:
    """A round's passes. Spark computes the DataFrame afresh for each, so each proves that it saw the same rows."""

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

        read = partial(_checked, self.checker, self.skipped)
        model = finished(first.append_column(HASH, pa.repeat(0, len(first))))
        names = ["id", *(f"_{place}" for place in range(1, model.num_columns))]

        def task(batches: Batches) -> Batches:
            try:
                yield from (finished(batch).rename_columns(names) for _, batch in read(batches) if len(batch))
            except InputError:
                return  # `count` passed every row, so they have changed. The driver finds the digest short.

        frame = self._selected(self.checker).mapInArrow(task, from_arrow_schema(model.rename_columns(names).schema))
        digest = 0
        for batch in rebatched(dataframes.in_id_order(frame, rows * model.nbytes / len(model)), BATCH_ROWS):
            batch = batch.rename_columns(model.schema.names).cast(model.schema)
            digest += _digest(batch)
            yield batch
        if digest != self._kept:
            raise InputError(CHANGED)

    def _selected(self, checker: dataframes.ClusterChecker) -> DataFrame:
        hashed = xxhash64(*(f"_{place}" for place in range(len(checker.without_metadata().columns))))
        return self.frame.select(dataframes.inputs(self.frame, checker.columns)).withColumn(HASH, hashed)

    def _fold(self, summarise: Callable[[pa.RecordBatch], T], combine: Callable[[T, T], T]) -> T:
        """A batch whose rows are all skipped counts only in the digest: a learner never sees an empty one."""
        checker, skipped = self.checker.without_metadata(), self.skipped

        def parts(batches: Batches) -> Iterator[Part[T]]:
            for given, batch in _checked(checker, skipped, batches):
                yield summarise(batch) if len(batch) else None, _digest(given), _digest(batch)

        def merged(a: Part[T], b: Part[T]) -> Part[T]:
            value = b[0] if a[0] is None else a[0] if b[0] is None else combine(a[0], b[0])
            return value, a[1] + b[1], a[2] + b[2]

        value, read, kept = dataframes.folded(self._selected(checker), parts, merged) or (None, 0, 0)
        if value is None or self._read not in (None, read):
            raise InputError(CHANGED)
        self._read, self._kept = read, kept
        return value


def _checked(
    checker: dataframes.ClusterChecker, skipped: NDArray[Any], batches: Batches
) -> Iterator[tuple[pa.RecordBatch, pa.RecordBatch]]:
    """Runs in a task: each batch as it was given, and then checked and without the skipped rows."""
    for given in rebatched(batches, BATCH_ROWS):
        batch = checker.check(given).append_column(HASH, given[HASH])
        if len(skipped):
            ids = batch["id"].to_numpy(zero_copy_only=False)
            batch = batch.filter(skipped.take(np.searchsorted(skipped, ids), mode="clip") != ids)
        yield given, batch


def _digest(batch: pa.RecordBatch) -> int:
    """The sum is exact, so those of batches add up however the rows are split."""
    return int(pc.sum(batch[HASH].cast(pa.decimal128(38)), min_count=0).as_py())
