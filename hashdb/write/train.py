"""Preparing to learn from the added rows that wait, which keep their codes, and to forget the items that have left."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from hashdb.io.batches import BATCH_ROWS
from hashdb.io.spool import Spool
from hashdb.report import Report
from hashdb.storage import entries
from hashdb.write import items, live_rows
from hashdb.write.change import Change, LocalExecutor
from hashdb.write.fit import Lesson
from hashdb.write.state import StoreState
from hashdb.write.stats import ChunkStats

SOURCE = "added rows"


def prepare(state: StoreState, folder: Path) -> Change:
    stats, stored = ChunkStats(), state.require_store()

    def batches() -> Iterator[pa.RecordBatch]:
        with state.reading() as db:
            arrivals = entries.waiting(db) if stored.waiting else np.empty(0, np.int64)
            for start in range(0, len(arrivals) or 1, BATCH_ROWS):
                rows = items.to_learn_from(db, stored.modalities, arrivals[start : start + BATCH_ROWS])
                yield stats.count(rows, stored.modalities)

    spool = Spool(folder / "waiting", batches())
    executor = LocalExecutor(spool, folder) if spool.rows or live_rows.has_to_forget(state) else None
    lesson = Lesson(stored=True, relabelled=stored.relabelled_in == stored.last.round)
    return Change(Report(SOURCE if spool.rows else "forgetting"), None, executor, stats, lesson=lesson)
