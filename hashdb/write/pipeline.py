"""The one way that rows get into a store: prepare -> fit -> encode -> commit. Only the commit needs the file."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from hashdb.interrupts import landing
from hashdb.report import Report, log_notes
from hashdb.settings import TrainOrWait
from hashdb.storage.database import Database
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
        self.database, self._indexer, self._asked, self.added = database, indexer, asked, AddedRows()

    def state(self) -> StoreState:
        return load(self.database, self._asked)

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
            report = replace(change.report, replaced=len(change.replaced))
            if change.executor:
                fitted = self.added.fit(state, report.source, change.stats) if train == "later" else None
                # Rows of a new modality, as in a new store, have no function to be coded by until one is trained.
                now = "always" if train == "later" else train
                fitted = fitted or fit(state, report.source, change.stats, change.executor.reduce, now)
                report = fitted.described(report)
                commit(
                    self._indexer,
                    state,
                    change,
                    fitted,
                    None if change.already_stored else change.executor.encode(fitted.coder),
                )
            elif change.updates or change.encoders:
                commit(self._indexer, state, change, None, None)
        log_notes(report.notes)
        return replace(report, notes=[*report.notes, *landed.notes])
