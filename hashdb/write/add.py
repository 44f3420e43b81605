"""`Store.add`. Calls that arrive while a commit is under way share the next one, and its wait for the disk."""

import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from hashdb.errors import InputError
from hashdb.forks import reset_in_child
from hashdb.io import frames
from hashdb.report import Report
from hashdb.write import append
from hashdb.write.append import IngestOptions
from hashdb.write.change import Change
from hashdb.write.pipeline import Writer
from hashdb.write.state import StoreState

#: A call with more rows gains nothing by sharing a commit.
SHARED_ROWS = 100


@dataclass(eq=False)
class Call:
    rows: pa.Table
    options: IngestOptions
    taken: bool = False
    #: Once it is `done`, None means that its caller must add the rows alone.
    report: Report | None = None
    done: bool = False


class Adder:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self.reset()
        reset_in_child(self)

    def reset(self) -> None:
        self._changed, self._committing = threading.Condition(), False
        self._waiting: list[Call] = []

    def add(self, given: Any, options: IngestOptions) -> Report:
        if isinstance(rows := frames.from_records(given), Mapping):
            rows = frames.from_columns("<dict>", rows)
        # Under the other options, rows may be left out, and then the calls' reports could not be told apart.
        plain = options.on_conflict == "error" and not options.skip_unreadable
        if not (plain and isinstance(rows, pa.Table) and 0 < len(rows) <= SHARED_ROWS):
            return self._write(rows, options)
        own = Call(rows, options)
        with self._changed:
            self._waiting.append(own)
            try:
                self._changed.wait_for(lambda: own.done or not (self._committing or own.taken))
            finally:
                if not own.taken:
                    self._waiting.remove(own)
            calls = [] if own.done else self._take_with(own)
        try:
            if len(calls) == 1:
                return self._write(rows, options)
            with suppress(InputError, _NewClasses):  # one call's mistake must not fail the others
                self._write_together(calls)
        finally:
            with self._changed:
                for call in calls:
                    call.done, self._committing = True, False
                self._changed.notify_all()
        return own.report or self._write(rows, options)

    def _take_with(self, own: Call) -> list[Call]:
        alike = [call for call in self._waiting if call.options == own.options and _same_columns(call.rows, own.rows)]
        for call in alike:
            call.taken = True
        self._waiting, self._committing = [call for call in self._waiting if not call.taken], True
        return [own, *alike]

    def _write_together(self, calls: list[Call]) -> None:
        if calls:
            whole, done = self._write(pa.concat_tables(call.rows for call in calls), calls[0].options, shared=True), 0
            for call in calls:
                ids = whole.ids[done : (done := done + len(call.rows))]
                call.report = replace(whole, rows=len(ids), ids=ids)

    def _write(self, rows: Any, options: IngestOptions, shared: bool = False) -> Report:
        def prepare(state: StoreState, folder: Path) -> Change:
            change = append.prepare(rows, options, state, folder)
            if shared and not (
                state.stored and change.stats.labels.keys() <= {*self._writer.added.learned(state).classes}
            ):
                raise _NewClasses
            ids = change.features.values("id") if change.features else []
            return replace(change, report=replace(change.report, ids=ids))

        return self._writer.write(prepare, "later", small=True)


class _NewClasses(Exception):
    """Only the call that brings a class may report it as new."""


def _same_columns(a: pa.Table, b: pa.Table) -> bool:
    return bool(a.schema.equals(b.schema, check_metadata=True))
