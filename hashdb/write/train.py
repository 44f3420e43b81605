"""Preparing to learn from the added rows that wait. They are already stored, and keep their codes."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from hashdb.io.batches import BATCH_ROWS
from hashdb.io.spool import Spool
from hashdb.report import Report
from hashdb.storage import entries
from hashdb.write import items
from hashdb.write.change import Change, LocalExecutor
from hashdb.write.state import StoreState
from hashdb.write.stats import ChunkStats

SOURCE = "added rows"


def prepare(state: StoreState, folder: Path) -> Change:
    stats, modalities = ChunkStats(), state.require_store().modalities

    def batches() -> Iterator[pa.RecordBatch]:
        with state.reading() as db:
            arrivals = entries.waiting(db) if state.require_store().waiting else np.empty(0, np.int64)
            for start in range(0, len(arrivals), BATCH_ROWS):
                yield stats.count(items.to_learn_from(db, modalities, arrivals[start : start + BATCH_ROWS]), modalities)

    spool = Spool(folder / "waiting", batches())
    executor = LocalExecutor(spool, folder) if spool.rows else None
    return Change(Report(SOURCE), state.context.remembered, executor, stats, already_stored=True)
