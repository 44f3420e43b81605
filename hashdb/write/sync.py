"""Preparing a `sync`, after which the store has exactly a source's rows, and the memory of that source."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hashdb.errors import InputError, Message, Option
from hashdb.io.hints import ColumnOptions, Hints, TextFormat
from hashdb.io.source import Source
from hashdb.limits import MAX_NAME_BYTES
from hashdb.report import Report
from hashdb.storage import catalog, entries, filters
from hashdb.storage.entries import Arrivals
from hashdb.storage.filters import Filter, Parameters
from hashdb.write import append, conflicts, live_rows, sources
from hashdb.write.append import IngestOptions
from hashdb.write.change import Change
from hashdb.write.differences import Flags
from hashdb.write.item_changes import Changes
from hashdb.write.state import StoreState

EXAMPLES = 5
#: A sync trains once this share of the items are new or changed, or so many; but not for fewer than the last.
TRAINED_SHARE, MANY_ROWS, FEWEST_ROWS = 0.05, 1000, 32
_FORGOTTEN = "The source is not remembered, since {}. To sync again, give it again."
_MEANT = ("If that is meant, pass ", Option("force", True), ".")


@dataclass(frozen=True)
class Sync:
    chunk: Any
    sql: str | None
    others: Sequence[Any]
    options: IngestOptions
    #: Only these items may be deleted.
    scope: Filter | None
    force: bool = False

    def doubts(self, problem: str) -> list[str]:
        """Refuses it unless it is meant. A dry run only says so, since it is how to see what would be lost."""
        if not (self.force or self.options.dry_run):
            raise InputError(problem, *_MEANT)
        return [] if self.force else [Message("This sync would be refused: ", problem, *_MEANT)]

    def remembered(self) -> dict[str, Any] | None:
        """None for rows in memory."""
        files = [self.chunk] * (self.sql is None) + [*self.others]
        if not all(isinstance(file, str | os.PathLike) for file in files):
            return None
        scope, options = self.scope or Filter(None), self.options
        return {
            "files": [str(Path(file).expanduser().absolute()) for file in files],
            "sql": self.sql,
            "where": scope.where,
            "parameters": scope.parameters and scope.parameters.values,
            "columns": asdict(options.columns),
            "format": asdict(options.format),
            "skip_unreadable": options.skip_unreadable,
        }

    def recalled(self, state: StoreState) -> "Sync":
        if (record := (stored := state.require_store()).source) is None:
            raise InputError("This store has not been synced with a file or a query yet. Name one.")
        own = self.options
        if self.others or own.columns != ColumnOptions(metadata=[]) or own.format != TextFormat():
            raise InputError("The last source is read as it was before. To read it with other options, name it.")
        files, where = record["files"], record["where"]
        columns, text = ColumnOptions(**record["columns"]), TextFormat(**record["format"])
        # Metadata and words may have been renamed or dropped since, which the store's own memory of them follows.
        vectors = {name for name, modality in stored.modalities.items() if not modality.column}
        chosen = {name: column for name, column in columns.modalities.items() if name in vectors}
        columns = replace(columns, modalities=chosen, metadata=())
        skips = own.skip_unreadable or record["skip_unreadable"]
        options = replace(own, columns=columns, format=text, skip_unreadable=skips)
        scope = self.scope or (None if where is None else Filter(where, parameters=Parameters.of(record["parameters"])))
        chunk, others = (None, files) if record["sql"] else (files[0], files[1:])
        return replace(self, chunk=chunk, sql=record["sql"], others=others, options=options, scope=scope)


def prepare(sync: Sync, state: StoreState, folder: Path) -> Change:
    if sync.chunk is None and sync.sql is None:
        sync, record = sync.recalled(state), None
    else:
        record = sync.remembered()
    given = sources.of(sync.chunk, sync.sql, sync.others)
    change = _changes(sync, given, state, folder) if state.stored else _first(sync, given, state, folder)
    if record is None:
        return change
    secret = sources.CREDENTIALS.search(sync.sql or "")
    if secret or json.loads(json.dumps(record, default=repr)) != record:
        record = None  # and the one before is forgotten, or it would be taken for this one
        why = "it may hold a password" if secret else "a parameter is not a number or a string"
        change.report.notes.append(_FORGOTTEN.format(why))
    if record == (state.stored and state.stored.source):
        return change
    return replace(change, edit=lambda this: catalog.set_store(this.db, source=record))


def has_enough(state: StoreState, arriving: int) -> bool:
    """Whether it is time to train, counting the rows that wait and the labelled items that have left."""
    stored = state.require_store()
    left = (stored.counts.departed - stored.counts.forgotten) * live_rows.is_due(stored)
    return max(arriving + stored.waiting, left) >= min(max(TRAINED_SHARE * stored.last.end, FEWEST_ROWS), MANY_ROWS)


def _first(sync: Sync, given: Any, state: StoreState, folder: Path) -> Change:
    if not state.settings.keep_features:
        raise InputError(
            "sync needs kept features, to tell what has changed, and so not ", Option("keep_features", False), "."
        )
    change = append.prepare(given, sync.options, state, folder)
    if not change.report.roles:
        raise InputError(f"{change.report.source} has no rows, so there is nothing to make a store of.")
    if "id" not in change.report.roles.values():
        raise InputError(
            f"{change.report.source} has no ids, by which sync matches its rows. Name them with ",
            Option("id_column"),
            ".",
        )
    return change


def _changes(sync: Sync, given: Any, state: StoreState, folder: Path) -> Change:
    stored, options = state.require_store(), sync.options
    stored.require_features("sync")
    with sources.opened(given, Hints(options.columns, state.context, options.format), state.database) as source:
        rows = Changes.read(source, options, state, folder, is_whole=True)
    if (
        rows
        and rows.modalities
        and rows.modalities.keys().isdisjoint({*stored.modalities, *options.columns.modalities})
    ):
        raise append.unknown_modality(source.name, next(iter(rows.modalities)), next(iter(stored.modalities)))
    notes = [*_old_vectors(sync, rows, state)] if rows else []
    gone, examples = _missing(sync, state, source, rows.compared.arrivals if rows else conflicts.NONE, notes)
    change = Change(Report(source.name, deleted=len(gone), examples={"added": [], "updated": [], "deleted": examples}))
    if rows:
        new, edited = rows.new, rows.changed | rows.compared.metadata
        ids = pa.chunked_array([batch[0] for batch in rows.spool.batches(["id"])])
        if ids.type == pa.string() and (pc.max(pc.binary_length(ids.filter(new))).as_py() or 0) > MAX_NAME_BYTES:
            raise InputError(f"{source.name}: an id has more than {MAX_NAME_BYTES:,} bytes, which is the limit.")
        shown = change.report.examples | {"added": _some(ids, new), "updated": _some(ids, edited & ~new)}
        change = rows.change(given, rows.changed | new, rows.compared.metadata | new)
        added, written = change.stats.rows - len(change.replaced), int((edited | new).sum())
        report = replace(
            change.report,
            rows=added,
            updated=written - added - change.report.skipped,
            deleted=len(gone),
            unchanged=len(new) - written,
            examples=shown,
        )
        change = replace(change, report=report, column_options=rows.schema.remembered)
    change.report.notes.extend(notes)
    # Rows that wait can only be trained on in a round of their own, which then takes these too.
    trains = not stored.waiting and has_enough(state, change.stats.rows)
    return replace(change, replaced=np.union1d(change.replaced, gone), train="always" if trains else "later")


def _old_vectors(sync: Sync, rows: Changes, state: StoreState) -> Iterator[str]:
    """A source that has not followed a `reembed` would undo it."""
    for name, modality in state.require_store().modalities.items():
        if modality.model_round and name in rows.schema.vectors:
            with state.reading() as db:
                if 2 * (rows.modalities[name] & ~rows.new).sum() > entries.count(db):
                    problem = f"{rows.source.name} would replace most vectors of {name!r}, which reembed has moved to "
                    yield from sync.doubts(f"{problem}another model. Give it that model's vectors, or none. ")


def _missing(
    sync: Sync, state: StoreState, source: Source, matched: Arrivals, notes: list[str]
) -> tuple[Arrivals, list[Any]]:
    """The items in scope that the source lacks, and the first few ids of them."""
    if not (len(matched) or sync.force):
        raise InputError(f"{source.name} has no rows, so a sync would delete every item in scope. ", *_MEANT)
    with state.reading(users_sql=True) as db:
        missing = filters.passing(db, state.require_store(), sync.scope or Filter(None))
        in_scope = int(missing.sum())
        missing[matched[matched != entries.ABSENT]] = False
        gone = np.flatnonzero(missing)
        if 2 * len(gone) > in_scope:
            lacks = f"{source.name} lacks {len(gone):,} of the {in_scope:,} items in scope"
            notes += sync.doubts(f"{lacks}, which a sync would delete. ")
        return gone, entries.columns_at(db, ["id"], gone[:EXAMPLES])[0].to_pylist()


def _some(ids: pa.ChunkedArray, flags: Flags) -> list[Any]:
    return list(ids.take(np.flatnonzero(flags)[:EXAMPLES]).to_pylist())
