"""Ids that are repeated in a DataFrame, or already stored."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyspark.sql import DataFrame
from pyspark.sql.functions import monotonically_increasing_id

from hashdb.errors import InputError
from hashdb.io.spool import Spool
from hashdb.settings import OnConflict
from hashdb.spark import frames, jobs
from hashdb.storage import entries
from hashdb.write.conflicts import CURE, NONE
from hashdb.write.state import StoreState


class Resolution(NamedTuple):
    skipped: NDArray[Any] = NONE  # ids, sorted
    replaced: entries.Arrivals = NONE  # stored items to delete


def resolve(
    state: StoreState, frame: DataFrame, column: str, first: pa.Array, rows: int, rule: OnConflict, folder: Path
) -> Resolution:
    """`first` is some of the checked ids. A repeat is refused under every rule: no row is the first or the last."""
    where = f"{frames.NAME}, column {column!r}"
    ids = frame.select(frames.column(frame, column).cast("string" if first.type == pa.string() else "long").alias("id"))
    if repeated := ids.groupBy("id").count().where("count > 1").first():
        raise InputError(
            f"{where}: the id {repeated.id!r} is repeated, and a DataFrame has no order to say which row wins. "
            "Keep one row an id, as dropDuplicates does."
        )
    if state.stored is None:
        return Resolution()

    numbered = ids.withColumn("row", monotonically_increasing_id())
    spool = Spool(folder / "ids", jobs.in_id_order(numbered, rows * (first.nbytes / len(first) + 8)))
    if not spool.rows:  # the DataFrame has changed, which the next pass reports
        return Resolution()
    with state.database.read() as db:
        _, arrivals = entries.matching(db, spool.reader(["id", "row"]))
        if rule == "replace" or not len(arrivals):
            return Resolution(replaced=np.unique(arrivals))
        stored = entries.columns_at(db, ["id"], arrivals if rule == "skip" else arrivals[:1])["id"]
    if rule == "skip":
        return Resolution(skipped=np.sort(stored.to_numpy()))
    others = f", and so are {len(arrivals) - 1:,} more" if len(arrivals) > 1 else ""
    raise InputError(f"{where}: the id {stored[0].as_py()!r} is already stored{others}. ", CURE)
