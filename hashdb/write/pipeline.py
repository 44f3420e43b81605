"""The one way that rows get into a store: prepare -> fit -> encode -> commit. Only the commit holds the file."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from hashdb.landing import landing
from hashdb.report import Report, log_notes
from hashdb.settings import Train
from hashdb.storage.handle import Handle
from hashdb.write.change import Change
from hashdb.write.commit import commit
from hashdb.write.fit import fit
from hashdb.write.state import StoreState, load

#: Reads a source against the store as it is, with a folder for work in progress.
Prepare = Callable[[StoreState, Path], Change]


def write(handle: Handle, prepare: Prepare, train: Train) -> Report:
    with landing() as landed, handle.write_lock() as folder, handle.limit_blas():
        state = load(handle)
        change = prepare(state, folder)
        state = state.inheriting(change.inherited)
        report = replace(change.report, replaced=len(change.replaced))
        if change.executor:
            fitted = fit(state, report.source, change.stats, change.executor.reduce, train)
            report = fitted.described(report)
            commit(state, change, (fitted, change.executor.encode(fitted.coder)))
        elif change.updates:
            commit(state, change, None)
    log_notes(report.notes)
    return replace(report, notes=[*report.notes, *landed.notes])
