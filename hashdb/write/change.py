"""What preparing a source gives: all that a write will do, checked, with nothing yet learned or written."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from typing import Protocol, TypeVar

import numpy as np
import pyarrow as pa

from hashdb.hashing.rows import Reduce, Rows
from hashdb.io.hints import ColumnOptions
from hashdb.io.source import progress
from hashdb.io.spool import Spool
from hashdb.report import Report
from hashdb.schema import Modality
from hashdb.settings import Settings, TrainOrWait
from hashdb.storage.database import PendingCommit
from hashdb.storage.entries import Arrivals
from hashdb.write.fit import Coder, Lesson
from hashdb.write.stats import ChunkStats, RowMaker

T = TypeVar("T")


class Executor(Protocol):
    """Runs the passes over a round's rows, wherever those are."""

    def reduce(self, rows: RowMaker) -> Reduce: ...

    def encode(self, coder: Coder) -> Spool:
        """The coded rows, in their order of arrival."""


@dataclass(frozen=True)
class LocalExecutor:
    spool: Spool
    folder: Path

    def reduce(self, rows: RowMaker) -> Reduce:
        def over(summarise: Callable[[Rows], T], combine: Callable[[T, T], T]) -> T:
            if not self.spool.rows:  # a round may only forget
                return summarise(rows(pa.RecordBatch.from_pylist([], self.spool.schema)))
            batches = progress(self.spool.batches(rows.columns), "Training", self.spool.rows)
            return reduce(combine, (summarise(rows(batch)) for batch in batches))

        return over

    def encode(self, coder: Coder) -> Spool:
        return Spool(self.folder / "coded", map(coder, progress(self.spool.batches(), "Encoding", self.spool.rows)))


@dataclass(frozen=True)
class Change:
    #: As far as it is known before any learning.
    report: Report
    #: What the store is to remember for later chunks, if that may change.
    column_options: ColumnOptions | None = None
    #: The rows that make a round, if there are any.
    executor: Executor | None = None
    stats: ChunkStats = field(default_factory=ChunkStats)
    #: Their vectors, in the same order, unless the coded rows carry those.
    features: Spool | None = None
    #: Those that have an encoder, or a new model, as they are to be.
    modalities: Mapping[str, Modality] = field(default_factory=dict)
    #: Stored items to delete.
    replaced: Arrivals = field(default_factory=lambda: np.empty(0, np.int64))
    #: For each of the round's rows, the one of those that it is again, or `ABSENT`.
    returning: Arrivals | None = None
    lesson: Lesson = field(default_factory=Lesson)
    #: In place of the caller's.
    train: TrainOrWait | None = None
    #: Metadata to set, by id.
    updates: Spool | None = None
    #: Any other change to the tables, which is made first.
    edit: Callable[[PendingCommit], None] | None = None
    #: For a new store: the settings of the one that these rows come from.
    inherited: Settings | None = None
