"""`Store.ingest`: check, settle conflicts, encode pictures and words, learn, commit."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hashdb.errors import InputError
from hashdb.io.batches import BATCH_ROWS, checked
from hashdb.io.column_options import ColumnOptions
from hashdb.io.progress import progress
from hashdb.io.roles import Schema
from hashdb.io.source import rebatched
from hashdb.io.spool import Spool
from hashdb.report import Report
from hashdb.settings import OnConflict, Train
from hashdb.storage.handle import Handle
from hashdb.write import conflicts, sources
from hashdb.write.embed import Encoding
from hashdb.write.one_pass import OnePass, Unforeseen, worth_trying
from hashdb.write.pipeline import Round
from hashdb.write.state import StoreState, load
from hashdb.write.stats import ChunkStats

log = logging.getLogger("hashdb")


@dataclass(frozen=True)
class Options:
    train: Train = "always"
    on_conflict: OnConflict = "error"
    choices: ColumnOptions = field(default_factory=ColumnOptions)
    encoders: Mapping[str, str] = field(default_factory=dict)  # modality -> model
    skip_unreadable: bool = False


def ingest(handle: Handle, given: Any, options: Options) -> Report:
    with handle.write_lock() as folder, handle.limit_blas():
        past = load(handle)
        if worth_trying(past, given, options.train, options.on_conflict):
            with suppress(Unforeseen):
                return log_notes(ingest_after(handle, past, given, options, folder, in_one_pass=True))
        return log_notes(ingest_after(handle, past, given, options, folder))


def ingest_after(
    handle: Handle, past: StoreState, given: Any, options: Options, folder: Path, in_one_pass: bool = False
) -> Report:
    stats, stored = ChunkStats(), past.context.modalities
    with sources.opened(handle, given, past.text_columns(options.choices)) as source:
        if not (reading := checked(source, options.choices, past.context)):
            return Report(source.name, notes=[f"{source.name} has no rows, so no round was made."])
        checker, batches = reading
        layout = checker.layout
        notes = [*source.notes, *review(source.name, layout, past, options.on_conflict)]
        encoding = Encoding(source, layout, stored, options.encoders, options.skip_unreadable)
        batches = (stats.count(batch, stored) for batch in progress(batches, "Reading", source.rows))
        batches = batches if layout.contents else rebatched(batches, BATCH_ROWS)
        one_pass = OnePass(past, source.name, stats) if in_one_pass and not layout.contents else None
        spool = Spool(folder / "checked", map(one_pass, batches) if one_pass else batches)

    dropped, replaced = conflicts.resolve(handle, past, spool, source.name, layout.id, options.on_conflict)
    read = spool.rows
    if len(dropped) or layout.contents:
        stats = ChunkStats()
        kept = encoding.apply(conflicts.without(spool.batches(), dropped), read - len(dropped))
        spool = Spool(folder / "kept", (stats.count(batch, stored) for batch in rebatched(kept, BATCH_ROWS)))
        notes += encoding.notes()
        if encoding.skipped:  # an item must not be deleted in favour of a picture that was then left out
            replaced = conflicts.resolve(handle, past, spool, source.name, layout.id, options.on_conflict).replaced
    if not spool.rows:
        notes.append(f"All {read:,} rows of {source.name} were skipped, so no round was made.")
        return Report(source.name, skipped=read, roles=layout.roles(), notes=notes)

    this = Round(past, source.name, stats)
    if one_pass:
        one_pass.finish(this)
    coded = spool if one_pass else this.learn_here(spool, options.train, folder)
    with handle.database.write() as connection:
        this.write(connection, coded, spool, replaced, layout.choices, encoding.encoders)
    report = this.report()
    return replace(
        report, skipped=read - spool.rows, replaced=len(replaced), roles=layout.roles(), notes=notes + report.notes
    )


def review(name: str, layout: Schema, past: StoreState, on_conflict: OnConflict) -> list[str]:
    """Notes on the ways in which a chunk's columns may not be what the user meant."""
    if layout.id is None and on_conflict != "error":
        raise InputError(
            f"{name} has no id column, so --on-conflict {on_conflict} cannot match its rows. Name one with --id-column."
        )
    notes = list(layout.notes)
    if not layout.labels:
        notes.append(f"{name} has no label column, so its rows are unlabelled. Name one with --label-column.")
    if past.stored:
        if layout.id is None:
            notes.append(f"{name} has no id column, so its rows are numbered from {past.context.next_id}.")
        new = [modality for modality in (*layout.vectors, *layout.contents) if modality not in past.stored.modalities]
        if new and len(new) == len(layout.vectors) + len(layout.contents):
            notes.append(
                f"Warning: {name} has none of the store's modalities ({', '.join(past.stored.modalities)}), "
                f"so {new[0]!r} is a "
                "new one. If it is the same kind of vector, map it with --modality NAME=COLUMN."
            )
    return notes


def log_notes(report: Report) -> Report:
    for note in report.notes:
        log.warning("%s", note)
    return report
