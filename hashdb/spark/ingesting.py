"""`hashdb.spark.ingest`: the steps of a local round, with the rows left where they are."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pyspark.sql import DataFrame

from hashdb.checks import one_of
from hashdb.errors import InputError, StoreError
from hashdb.io.column_options import ColumnOptions
from hashdb.io.progress import progress
from hashdb.io.spool import Spool
from hashdb.report import Report
from hashdb.settings import OnConflict, Train
from hashdb.spark import clashes, frames, jobs
from hashdb.spark.frames import NAME
from hashdb.spark.passes import Passes
from hashdb.storage.handle import Handle
from hashdb.store import Store
from hashdb.write.append import Options, log_notes, review
from hashdb.write.pipeline import Round
from hashdb.write.state import load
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
    options = Options(train, on_conflict, ColumnOptions.of(id_column, label_column, multi_hot, modality, metadata))
    handle = store._handle
    with handle.write_lock() as folder, handle.limit_blas(), jobs.explained():
        return log_notes(_round(handle, dataframe, options, folder))


def _round(handle: Handle, frame: DataFrame, options: Options, folder: Path) -> Report:
    past = load(handle)
    if not len(first := frames.first_rows(frame)):
        return Report(NAME, notes=[f"The {NAME} has no rows, so no round was made."])
    checker = frames.checker(first, options.choices, past.context)
    layout, first = checker.layout, checker(first, 0)
    if layout.id is None:
        raise InputError(
            f"{NAME}: there is no column 'id', and a DataFrame has no order to number its rows by. "
            "Name the ids with id_column, or add them and save the result."
        )
    notes = review(NAME, layout, past, options.on_conflict)

    passes = Passes(frame, checker)
    stats = passes.stats()
    read = stats.rows
    skipped, replaced = clashes.resolve(handle, past, frame, layout.id, first["id"], read, options.on_conflict, folder)
    if len(skipped) == read:
        notes.append(f"All {read:,} rows of the {NAME} were skipped, so no round was made.")
        return Report(NAME, skipped=read, roles=layout.roles(), notes=notes)
    if len(skipped):
        passes.skipped = skipped
        stats = passes.stats()
    if past.settings.keep_features:
        _check_room(stats, folder)

    this = Round(past, NAME, stats)
    coder = this.learn(passes.reduce(this.rows), options.train)
    batches = passes.coded(coder, first, stats.rows, past.settings.keep_features)
    coded = Spool(folder / "coded", progress(batches, "Collecting", stats.rows))
    with handle.database.write() as connection:
        this.write(connection, coded, coded, replaced, layout.choices, {})
    report = this.report()
    return replace(
        report, skipped=len(skipped), replaced=len(replaced), roles=layout.roles(), notes=notes + report.notes
    )


def _check_room(stats: ChunkStats, folder: Path) -> None:
    """Before the training, not after it. Kept features lie on disk twice until the commit."""
    needed = 2 * 4 * sum(rows * stats.widths[name] for name, rows in stats.vectors.items())
    if needed > (free := shutil.disk_usage(folder).free):
        raise StoreError(
            f"This store keeps features, and these need {needed / 1e9:,.1f} GB on the driver's disk, which has "
            f"{free / 1e9:,.1f} GB free. Use a new store, made by connect(..., keep_features=False)."
        )
