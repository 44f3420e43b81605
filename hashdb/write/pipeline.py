"""The one way that rows get into a store: prepare -> fit -> encode -> commit. Only the commit needs the file."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from hashdb.interrupts import landing
from hashdb.report import Report, log_notes
from hashdb.settings import TrainOrWait
from hashdb.storage.database import Database
from hashdb.write.change import Change
from hashdb.write.commit import commit
from hashdb.write.fit import AddedRows, fit
from hashdb.write.state import StoreState, load

#: Reads a source against the store as it is, with a folder for work in progress.
Prepare = Callable[[StoreState, Path], Change]


class Writer:
    def __init__(self, database: Database) -> None:
        self._database, self.added = database, AddedRows()

    def write(self, prepare: Prepare, train: TrainOrWait, small: bool = False) -> Report:
        """A `small` write is likely one of many, and goes through the held file if there is one."""
        database = self._database
        with (
            landing() as landed,
            database.write_lock(small=small, open_once=train == "later") as folder,
            database.limit_blas(),
        ):
            state = load(database)
            change = prepare(state, folder)
            state = state.inheriting(change.inherited)
            report = replace(change.report, replaced=len(change.replaced))
            if change.executor:
                fitted = self.added.fit(state, report.source, change.stats) if train == "later" else None
                # Rows of a new modality, as in a new store, have no function to be coded by until one is trained.
                now = "always" if train == "later" else train
                fitted = fitted or fit(state, report.source, change.stats, change.executor.reduce, now)
                report = fitted.described(report)
                commit(state, change, fitted, None if change.already_stored else change.executor.encode(fitted.coder))
            elif change.updates or change.encoders:
                commit(state, change, None, None)
        log_notes(report.notes)
        return replace(report, notes=[*report.notes, *landed.notes])
