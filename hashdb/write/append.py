"""Preparing a chunk of new items: check it, resolve taken ids, and embed pictures and words."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from hashdb.errors import InputError, Message, Option
from hashdb.io.batches import BATCH_ROWS, checked
from hashdb.io.hints import ColumnOptions, Context, Hints, TextFormat
from hashdb.io.roles import Schema
from hashdb.io.source import Source, progress, rebatched
from hashdb.io.spool import Spool
from hashdb.report import Report
from hashdb.settings import OnConflict, TrainOrWait
from hashdb.write import conflicts, differences, items, preview, sources
from hashdb.write.change import Change, LocalExecutor
from hashdb.write.embed import Embedder
from hashdb.write.encoders import EncoderOptions
from hashdb.write.one_pass import OnePass, Unforeseen, worth_trying
from hashdb.write.state import StoreState
from hashdb.write.stats import ChunkStats


@dataclass(frozen=True)
class IngestOptions:
    train: TrainOrWait = "always"
    on_conflict: OnConflict = "error"
    columns: ColumnOptions = field(default_factory=ColumnOptions)
    encoders: EncoderOptions = field(default_factory=EncoderOptions)
    #: None in a call that has no such option.
    skip_unreadable: bool | None = False
    format: TextFormat = field(default_factory=TextFormat)
    dry_run: bool = False


def prepare(given: Any, options: IngestOptions, state: StoreState, folder: Path) -> Change:
    notes: list[str] = []

    def resolve(source: Source, schema: Schema, spool: Spool) -> conflicts.Resolution:
        notes[:] = conflicts.check_types(state, given, source.name, spool)
        resolution = conflicts.resolve(state, options.on_conflict, source.name, schema, spool)
        if len(resolution.replaced) and options.train != "later" and state.settings.keep_features:
            return differences.without_identical(state, source, spool, resolution)
        return resolution

    def attempt(one_pass: OnePass | None) -> Change:
        opened = sources.opened(given, Hints(options.columns, state.context, options.format), state.database)
        change = prepare_source(opened, options, state.context, folder, resolve, one_pass, state)
        change.report.notes.extend(notes)
        return change

    if not options.dry_run and worth_trying(state, given, options.train, options.on_conflict):
        with suppress(Unforeseen):
            return attempt(OnePass(state))
    return attempt(None)


def prepare_source(
    opened: AbstractContextManager[Source],
    options: IngestOptions,
    context: Context,
    folder: Path,
    resolve: Callable[[Source, Schema, Spool], conflicts.Resolution],
    one_pass: OnePass | None = None,
    state: StoreState | None = None,
) -> Change:
    """The whole chunk is checked, and `resolve` has said which rows to drop, before any time goes into embedding."""
    stats, stored = ChunkStats(), context.modalities
    needed = preview.lightened if options.dry_run and options.on_conflict != "replace" else iter
    with opened as source:
        if not (reading := checked(source, options.columns, context)):
            return no_rows(source.name)
        schema, batches = reading
        report = review(source, schema, context, options.on_conflict, adding=options.train == "later")
        embedder = Embedder(source, schema, stored, options.encoders, options.skip_unreadable, options.dry_run)
        batches = needed(stats.count(batch, stored) for batch in progress(batches, "Reading", source.rows))
        if schema.contents:
            one_pass, spool = None, Spool(folder / "checked", batches)
        else:
            batches = rebatched(batches, BATCH_ROWS)
            spool = one_pass.run(folder, batches, stats) if one_pass else Spool(folder / "checked", batches)

    if options.dry_run:
        report = replace(report, preview=preview.columns(schema, next(spool.batches()), stats.widths))
    embedder.attach(stats.widths, partial(items.samples, state, spool))
    read, (dropped, replaced, unchanged) = spool.rows, resolve(source, schema, spool)
    if stats.widths.keys().isdisjoint({*stored, *options.columns.modalities, *schema.remembered.modalities}):
        for (new, width), old in product(stats.widths.items(), stored):
            if width == stored[old].width and {new, old} != {"image", "text"} and not schema.exported:
                raise unknown_modality(source.name, new, old)
    if len(dropped) or schema.contents:
        stats = ChunkStats()
        kept = embedder.apply(conflicts.without(spool.batches(), dropped), read - len(dropped))
        spool = Spool(folder / "kept", needed(stats.count(batch, stored) for batch in rebatched(kept, BATCH_ROWS)))
        if embedder.skipped:  # an item must not be deleted in favour of a picture that was then left out
            replaced = resolve(source, schema, spool).replaced
    notes = report.notes + embedder.notes()
    report = replace(
        report, skipped=read - spool.rows - unchanged, replaced=len(replaced), unchanged=unchanged, notes=notes
    )
    if not spool.rows:
        attached = {name: new for name, new in embedder.modalities().items() if name in stored}
        return replace(Change(report) if unchanged else all_skipped(report), modalities=attached)
    executor, modalities = one_pass or LocalExecutor(spool, folder), embedder.modalities()
    return Change(report, schema.remembered, executor, stats, spool, modalities, replaced, inherited=schema.settings)


def unknown_modality(source: str, new: str, old: str) -> InputError:
    problem = f"{source} has none of the store's modalities, but has {new!r}. If that is the store's {old!r}, pass "
    return InputError(
        problem, Option("modality", {old: new}), ", and if it is new, ", Option("modality", {new: new}), "."
    )


def no_rows(source: str) -> Change:
    return Change(Report(source, notes=[f"{source} has no rows, so nothing was changed."]))


def all_skipped(report: Report) -> Change:
    note = f"All {report.skipped:,} rows of {report.source} were skipped, so no round was made."
    return Change(replace(report, notes=[*report.notes, note]))


def review(source: Source, schema: Schema, context: Context, on_conflict: OnConflict, adding: bool = False) -> Report:
    """The columns' roles, with notes on the ways in which they may not be what the user meant.

    Rows that are added often have no label or id yet, and a note for each call would drown the rest.
    """
    name, notes, modalities = source.name, [*source.notes, *schema.notes], [*schema.vectors, *schema.contents]
    if schema.id is None and on_conflict != "error":
        cure = Message(" cannot match its rows. Name one with ", Option("id_column"), ".")
        raise InputError(f"{name} has no id column, so ", Option("on_conflict", on_conflict), cure)
    if not (schema.labels or adding):
        problem = f"{name} has no label column, so its rows are unlabelled."
        notes.append(Message(f"{problem} Name one with ", Option("label_column"), "."))
    if schema.id is None and context.id_type is not None and not adding:
        notes.append(f"{name} has no id column, so its rows are numbered from {context.next_id}.")
    if context.modalities and context.modalities.keys().isdisjoint(modalities):
        notes.append(f"{name} has none of the store's modalities, so {modalities[0]!r} is a new one.")
    return Report(name, roles=schema.roles(), notes=notes)
