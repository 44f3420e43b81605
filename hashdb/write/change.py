"""What preparing a source gives: all that a write will do, checked, with nothing yet learned or written."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from typing import Protocol, TypeVar

import numpy as np

from hashdb.hashing.rows import Reduce, Rows
from hashdb.io.hints import ColumnOptions
from hashdb.io.source import progress
from hashdb.io.spool import Spool
from hashdb.report import Report
from hashdb.schema import Encoder
from hashdb.settings import Settings
from hashdb.storage.entries import Arrivals
from hashdb.write.fit import Coder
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
            batches = progress(self.spool.batches(rows.columns), "Training", self.spool.rows)
            return reduce(combine, (summarise(rows(batch)) for batch in batches))

        return over

    def encode(self, coder: Coder) -> Spool:
        return Spool(self.folder / "coded", map(coder, progress(self.spool.batches(), "Encoding", self.spool.rows)))


@dataclass(frozen=True)
class Change:
    #: As far as it is known before any learning.
    report: Report
    #: What the store is to remember for later chunks.
    column_options: ColumnOptions = field(default_factory=ColumnOptions)
    #: The rows that make a round, if there are any.
    executor: Executor | None = None
    stats: ChunkStats = field(default_factory=ChunkStats)
    #: Their vectors, in the same order, unless the coded rows carry those.
    features: Spool | None = None
    encoders: Mapping[str, Encoder] = field(default_factory=dict)
    #: Stored items to delete.
    replaced: Arrivals = field(default_factory=lambda: np.empty(0, np.int64))
    #: They are the round's rows, in order, as they were before their labels changed.
    relabelled: bool = False
    #: The rows are the added ones that wait, and the round only learns from them.
    already_stored: bool = False
    #: Metadata to set, by id.
    updates: Spool | None = None
    #: For a new store: the settings of the one that these rows come from.
    inherited: Settings | None = None
