"""Preparing an `update`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from hashdb.errors import InputError, Message, Option
from hashdb.io import frames
from hashdb.io.batches import metadata_names
from hashdb.io.hints import Hints
from hashdb.report import Report
from hashdb.settings import Missing
from hashdb.write import conflicts, sources
from hashdb.write.append import IngestOptions, no_rows
from hashdb.write.assignments import Assignments
from hashdb.write.change import Change
from hashdb.write.item_changes import Changes
from hashdb.write.state import StoreState

_TO_SKIP = Message("Use ingest to add items, or pass over it with ", Option("missing", "skip"), ".")


def prepare(given: Any, options: IngestOptions, missing: Missing, state: StoreState, folder: Path) -> Change:
    state.require_store()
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
