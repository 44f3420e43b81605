"""The one way that rows get into a store: prepare -> fit -> encode -> commit. Only the commit needs the file."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from hashdb.errors import Message, Option
from hashdb.interrupts import landing
from hashdb.report import Report, log_notes
from hashdb.schema import Catalog
from hashdb.settings import PAPERS_CLASSES, TrainOrWait
from hashdb.storage.database import Database
from hashdb.write import label_weight, preview
from hashdb.write.change import Change
from hashdb.write.commit import commit
from hashdb.write.fit import AddedRows, fit
from hashdb.write.indexer import Indexer
from hashdb.write.state import StoreState, load

#: Reads a source against the store as it is, with a folder for work in progress.
Prepare = Callable[[StoreState, Path], Change]


class Writer:
    def __init__(self, database: Database, indexer: Indexer, asked: Mapping[str, object]) -> None:
        """`asked` has the settings given to `connect`."""
        self.database, self._indexer, self.asked, self.added = database, indexer, asked, AddedRows()

    def state(self) -> StoreState:
        return load(self.database, self.asked)

    def dry_run(self, prepare: Prepare) -> Report:
        """It takes no lock."""
        with self.database.scratch() as folder:
            state = self.state()
            report = preview.foreseen(prepare(state, folder), state)
        log_notes(report.notes)
        return report

    def write(self, prepare: Prepare, train: TrainOrWait, small: bool = False) -> Report:
        """A `small` write is likely one of many, and goes through the held file if there is one."""
        with (
            landing() as landed,
            self._indexer.write_lock(small, train == "later") as folder,
            self.database.limit_blas(),
        ):
            state = self.state()
            change = prepare(state, folder)
            state = state.inheriting(change.inherited)
            report, fitted, coded, train = change.report, None, None, change.train or train
            if change.executor:
                given = state, report.source, change.stats
                fitted = self.added.fit(*given, change.lesson) if train == "later" else None
                # Rows of a new modality, as in a new store, have no function to be coded by until one is trained.
                now = "always" if train == "later" else train
                fitted = fitted or fit(*given, change.executor.reduce, now, change.lesson, change.replaced)
                report = fitted.described(report)
                coded = None if change.lesson.stored else change.executor.encode(fitted.coder)
            if fitted or change.updates or change.modalities or change.edit or len(change.replaced) or state.is_pinning:
                report = _with_rank(report, state.stored, commit(self._indexer, state, change, fitted, coded))
                label_weight.follow(self._indexer, state.stored)
        log_notes(report.notes)
        return replace(report, notes=[*report.notes, *landed.notes])


def _with_rank(report: Report, before: Catalog | None, now: Catalog) -> Report:
    if not before or before.rank == now.rank or now.settings.rank:
        return replace(report, rank=now.rank)
    note = Message(
        f"Searches now rank by {now.rank}, since the codes suit only a store in which at least half the items have a "
        f"label, of at most {PAPERS_CLASSES} classes. To keep the codes, alter it with ",
        Option("rank", before.rank),
        ".",
    )
    return replace(report, rank=now.rank, notes=[*report.notes, note])
