"""`Store.ingest`: check, settle conflicts, encode pictures and words, learn, commit."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hashdb.chunks.batches import BATCH_ROWS, checked
from hashdb.chunks.choices import Choices
from hashdb.chunks.layout import Layout
from hashdb.chunks.source import rebatched
from hashdb.chunks.spool import Spool
from hashdb.errors import InputError
from hashdb.report import Report
from hashdb.settings import OnConflict, Train
from hashdb.steps import conflicts, sources
from hashdb.steps.census import Census
from hashdb.steps.encoding import Encoding
from hashdb.steps.handle import Handle
from hashdb.steps.one_pass import OnePass, Unforeseen, worth_trying
from hashdb.steps.past import Past, load
from hashdb.steps.progress import shown
from hashdb.steps.rounds import Round

log = logging.getLogger("hashdb")


@dataclass(frozen=True)
class Options:
    train: Train = "always"
    on_conflict: OnConflict = "error"
    choices: Choices = field(default_factory=Choices)
    encoders: Mapping[str, str] = field(default_factory=dict)  # modality -> model
    skip_unreadable: bool = False


def ingest(handle: Handle, given: Any, options: Options) -> Report:
    with handle.turn() as folder, handle.limit_blas():
        past = load(handle)
        if worth_trying(past, given, options.train, options.on_conflict):
            with suppress(Unforeseen):
                return told(ingest_after(handle, past, given, options, folder, in_one_pass=True))
        return told(ingest_after(handle, past, given, options, folder))


def ingest_after(
    handle: Handle, past: Past, given: Any, options: Options, folder: Path, in_one_pass: bool = False
) -> Report:
    census, stored = Census(), past.context.modalities
    with sources.opened(handle, given, past.text_columns(options.choices)) as source:
        if not (reading := checked(source, options.choices, past.context)):
            return Report(source.name, notes=[f"{source.name} has no rows, so no round was made."])
        checker, batches = reading
        layout = checker.layout
        notes = [*source.notes, *review(source.name, layout, past, options.on_conflict)]
        encoding = Encoding(source, layout, stored, options.encoders, options.skip_unreadable)
        batches = (census.count(batch, stored) for batch in shown(batches, "Reading", source.rows))
        batches = batches if layout.contents else rebatched(batches, BATCH_ROWS)
        one_pass = OnePass(past, source.name, census) if in_one_pass and not layout.contents else None
        spool = Spool(folder / "checked", map(one_pass, batches) if one_pass else batches)

    dropped, replaced = conflicts.resolve(handle, past, spool, source.name, layout.id, options.on_conflict)
    read = spool.rows
    if len(dropped) or layout.contents:
        census = Census()
        kept = encoding.apply(conflicts.without(spool.batches(), dropped), read - len(dropped))
        spool = Spool(folder / "kept", (census.count(batch, stored) for batch in rebatched(kept, BATCH_ROWS)))
        notes += encoding.notes()
        if encoding.skipped:  # an item must not be deleted in favour of a picture that was then left out
            replaced = conflicts.resolve(handle, past, spool, source.name, layout.id, options.on_conflict).replaced
    if not spool.rows:
        notes.append(f"All {read:,} rows of {source.name} were skipped, so no round was made.")
        return Report(source.name, skipped=read, roles=layout.roles(), notes=notes)

    this = Round(past, source.name, census)
    if one_pass:
        one_pass.finish(this)
    coded = spool if one_pass else this.learn_here(spool, options.train, folder)
    with handle.database.write() as connection:
        this.write(connection, coded, spool, replaced, layout.choices, encoding.encoders)
    report = this.report()
    return replace(
        report, skipped=read - spool.rows, replaced=len(replaced), roles=layout.roles(), notes=notes + report.notes
    )


def review(name: str, layout: Layout, past: Past, on_conflict: OnConflict) -> list[str]:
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


def told(report: Report) -> Report:
    for note in report.notes:
        log.warning("%s", note)
    return report
