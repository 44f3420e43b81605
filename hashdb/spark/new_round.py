"""`hashdb.spark.ingest`: the one write pipeline, with the rows left where they are."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyspark.sql import DataFrame
from pyspark.sql.functions import monotonically_increasing_id

from hashdb.checks import one_of
from hashdb.errors import InputError, StoreError
from hashdb.io.hints import ColumnOptions
from hashdb.io.source import Source
from hashdb.io.spool import Spool
from hashdb.report import Report
from hashdb.settings import OnConflict, Train
from hashdb.spark import dataframes, jobs
from hashdb.spark.dataframes import NAME
from hashdb.spark.passes import ClusterExecutor
from hashdb.storage import entries
from hashdb.store import Store
from hashdb.write.append import all_skipped, no_rows, review
from hashdb.write.change import Change
from hashdb.write.conflicts import CURE, NONE
from hashdb.write.state import StoreState
from hashdb.write.stats import ChunkStats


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
    with jobs.explained():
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
    spool = Spool(folder / "ids", jobs.in_id_order(numbered, rows * (first.nbytes / len(first) + 8)))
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
