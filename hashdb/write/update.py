"""Preparing an `update`."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from hashdb.errors import InputError, Message, Option
from hashdb.io import frames
from hashdb.io.batches import metadata_names
from hashdb.io.hints import Hints
from hashdb.report import Report
from hashdb.settings import Missing
from hashdb.storage import entries
from hashdb.write import conflicts, sources
from hashdb.write.append import IngestOptions, no_rows
from hashdb.write.assignments import Assignments
from hashdb.write.change import Change
from hashdb.write.item_changes import Changes
from hashdb.write.state import StoreState

_TO_SKIP = Message("Use ingest to add items, or pass over it with ", Option("missing", "skip"), ".")


class Clash(InputError):
    """The labels are not those that the caller saw, since another write has come between."""


@dataclass(frozen=True)
class Expecting:
    """Changes that are made only if the items have just these labels, by id."""

    changes: Any
    labels: Mapping[int | str, Set[str | None]]

    def checked(self, state: StoreState) -> Any:
        with state.reading() as db:
            arrivals = entries.arrivals_of(db, state.require_store().id_type, [*self.labels])
            found = entries.columns_at(db, ["labels"], arrivals[arrivals != entries.ABSENT])[0].to_pylist()
        ids = [own for own, arrival in zip(self.labels, arrivals, strict=True) if arrival != entries.ABSENT]
        for own, labels in zip(ids, found, strict=True):
            if {*(labels or ())} != self.labels[own] - {None}:
                now = f"is now labelled {', '.join(map(repr, labels))}" if labels else "now has no label"
                raise Clash(f"Nothing was changed, since the item {own!r} {now}.")
        return self.changes


def prepare(given: Any, options: IngestOptions, missing: Missing, state: StoreState, folder: Path) -> Change:
    state.require_store()
    given = given.checked(state) if isinstance(given, Expecting) else given
    assigns, hints = isinstance(given, Assignments), Hints(options.columns, state.context, options.format, changes=True)
    with given.opened(state) if assigns else sources.opened(frames.from_records(given, changes=True), hints) as source:
        if not (rows := Changes.read(source, options, state, folder, is_whole=False)):
            return Change(Report(source.name)) if assigns else no_rows(source.name)
    if not (metadata_names(rows.spool.schema) or rows.schema.labels or rows.modalities):
        raise InputError(f"{source.name} has nothing to set: no labels, no metadata and no modality.")
    if missing == "error":
        conflicts.refuse_any(
            rows.spool, source.name, rows.schema.id, np.flatnonzero(rows.new), "is not in the store. ", _TO_SKIP
        )
    change = rows.change(given, rows.changed & ~rows.new, ~rows.new)
    skipped = int(rows.new.sum())
    report = replace(change.report, skipped=skipped, updated=rows.spool.rows - skipped, replaced=len(change.replaced))
    return replace(change, report=report)
