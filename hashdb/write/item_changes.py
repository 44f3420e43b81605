"""Preparing changes to stored items, for `update` and `sync`.

Metadata changes in place. An item whose labels or content change arrives again, with all else as it was.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hashdb.arrays import to_flags, to_numpy
from hashdb.errors import InputError, Option
from hashdb.io.batches import BATCH_ROWS, CONTENT, ORIGINAL, THUMBNAIL, VECTOR, checked, metadata_names, prefixed
from hashdb.io.roles import Schema
from hashdb.io.source import Source, progress, rebatched
from hashdb.io.spool import Spool
from hashdb.report import Report
from hashdb.schema import ABSENT
from hashdb.storage import catalog, entries
from hashdb.storage.transaction import Transaction
from hashdb.write import conflicts, differences, items
from hashdb.write.append import IngestOptions
from hashdb.write.change import Change, LocalExecutor
from hashdb.write.differences import HAD, SAME, Compared, Flags
from hashdb.write.embed import Embedder
from hashdb.write.fit import Lesson
from hashdb.write.state import StoreState
from hashdb.write.stats import ChunkStats

#: Begins the name of a column that says whether a row sets this part of its item: its labels, or a modality.
_SETS = "hashdb_sets:"


@dataclass
class Changes:
    """Rows beside the items of their ids. A vector or a picture that its item has already is left out."""

    source: Source
    schema: Schema
    spool: Spool
    options: IngestOptions
    state: StoreState
    folder: Path
    compared: Compared
    #: By modality, whether each row gives its item another vector, or takes it away.
    modalities: dict[str, Flags]

    @classmethod
    def read(
        cls, source: Source, options: IngestOptions, state: StoreState, folder: Path, is_whole: bool
    ) -> "Changes | None":
        """In a row that `is_whole`, a null vector takes the item's away. Null words always do."""
        if not (reading := checked(source, options.columns, state.context, whole_items=False)):
            return None
        (schema, batches), stored = reading, state.require_store()
        # Whatever role a column of words or paths has been given, the vectors must follow it. No batch is checked yet.
        for name, own in stored.modalities.items():
            column = schema.metadata.get(own.column or "")
            if own.encoder and column and name not in {*schema.vectors, *schema.contents}:
                schema.contents[name] = column, own.encoder.content
        if names := [*schema.vectors, *schema.contents]:
            stored.require_features(
                "Changing an item's vectors", " Ingest it with ", Option("on_conflict", "replace"), "."
            )
        contents = differences.Contents(state, source.folder)

        def lightened(batch: pa.RecordBatch) -> pa.RecordBatch:
            batch = contents.marked(batch, names)
            for name, column in (prefixed(batch.schema, VECTOR) | prefixed(batch.schema, CONTENT)).items():
                if (same := to_flags(batch[SAME + name])).any():
                    others = batch[column].take(pa.array(np.arange(len(batch)), mask=same))
                    batch = batch.set_column(batch.schema.get_field_index(column), column, others)
            return batch

        spool = Spool(
            folder / "given", map(lightened, progress(rebatched(batches, BATCH_ROWS), "Reading", source.rows))
        )
        clash = conflicts.find(state, spool)
        conflicts.refuse_any(spool, source.name, schema.id, clash.repeats, "is repeated. Give each item one row.")
        origins = {own.column for own in stored.modalities.values()}
        columns = [name for name in metadata_names(spool.schema) if is_whole or name in origins]
        compared = differences.compare(state, spool, clash, bool(schema.labels), columns)
        modalities = {name: _changes(spool, schema, compared, name, is_whole) for name in names}
        return cls(source, schema, spool, options, state, folder, compared, modalities)

    @property
    def new(self) -> Flags:
        return np.asarray(self.compared.arrivals == entries.ABSENT)

    @property
    def changed(self) -> Flags:
        """In their labels or their content."""
        return np.asarray(np.any([self.compared.labels, *self.modalities.values()], axis=0))

    def change(self, given: Any, arriving: Flags, updated: Flags) -> Change:
        """The `arriving` rows make a round, and the `updated` ones set their metadata."""
        state, name, stored = self.state, self.source.name, self.state.require_store()
        updates, notes = self._updates("updates", updated), [*self.source.notes, *self.schema.notes]
        notes += conflicts.check_types(state, given, name, updates) if updates else []
        # A file of changes may name its ids and labels in a way of its own.
        old, chosen = state.context.remembered, self.schema.remembered
        remembered = replace(old, metadata=chosen.metadata, modalities={**chosen.modalities, **old.modalities})
        report, options = Report(name, roles=self.schema.roles(), notes=notes), self.options
        asked = options.encoders
        embedder = Embedder(
            self.source, self.schema, stored.modalities, asked, options.skip_unreadable, options.dry_run
        )
        samples = partial(items.samples, state, self.spool)
        if asked.models:
            embedder.attach({}, samples)
        change = Change(report, remembered if updates else None, modalities=embedder.modalities(), updates=updates)
        if not arriving.any():
            return change

        stored.require_features("Changing labels", " Ingest the item with ", Option("on_conflict", "replace"), ".")
        batches = embedder.apply(self._arriving(arriving), int(arriving.sum()))
        embedded = Spool(self.folder / "embedded", rebatched(batches, BATCH_ROWS))
        stats, moves = ChunkStats(), Counter[tuple[str, str]]()
        with state.reading() as db:
            whole = (self._completed(db, batch, moves) for batch in embedded.batches())
            spool = Spool(self.folder / "arriving", (stats.count(batch, stored.modalities) for batch in whole))
            heirs = _heirs(db, moves)
        returning = np.concatenate(
            [conflicts.NONE, *(to_numpy(batch[0], np.int64) for batch in embedded.batches(["hashdb_arrival"]))]
        )
        if asked.models:  # for a modality that is new
            embedder.attach(stats.widths, samples)
        notes += embedder.notes()
        # A skipped row sets nothing, or its item would have the path of one picture and the vector of another.
        if embedder.skipped:
            kept = np.isin(np.arange(len(arriving)), embedded.values("hashdb_row"))
            updates = self._updates("kept", updated & (kept | ~arriving))
        return replace(
            change,
            report=replace(report, skipped=int(arriving.sum()) - spool.rows),
            column_options=remembered,
            updates=updates,
            executor=LocalExecutor(spool, self.folder) if spool.rows else None,
            stats=stats,
            features=spool,
            modalities=embedder.modalities(),
            replaced=np.sort(returning[returning != entries.ABSENT]),
            returning=returning,
            lesson=Lesson(relabelled=bool(self.compared.labels.any()), heirs=heirs),
        )

    def _updates(self, title: str, wanted: Flags) -> Spool | None:
        if not ((columns := metadata_names(self.spool.schema)) and wanted.any()):
            return None
        rows = self.spool.batches(["id", *columns, *[ABSENT] * (ABSENT in self.spool.schema.names)])
        return Spool(self.folder / title, conflicts.without(rows, np.flatnonzero(~wanted)))

    def _arriving(self, wanted: Flags) -> Iterator[pa.RecordBatch]:
        """Their ids, labels and content, with the parts that each sets. Words that stay as they are are left out."""
        content = prefixed(self.spool.schema, VECTOR) | prefixed(self.spool.schema, CONTENT)
        sets = {"": self.compared.labels, **self.modalities}
        for rows, batch in self.spool.numbered(["id", "labels", *content.values()]):
            picked = np.flatnonzero(wanted[rows])
            columns = {"id": batch["id"].take(picked), "labels": batch["labels"].take(picked)}
            for name, column in content.items():
                columns[column] = batch[column].take(pa.array(picked, mask=~sets[name][rows[picked]]))
            columns |= {_SETS + name: (flags | self.new)[rows[picked]] for name, flags in sets.items()}
            columns |= {"hashdb_row": rows[picked], "hashdb_arrival": self.compared.arrivals[rows[picked]]}
            yield pa.record_batch(columns)

    def _completed(self, db: Transaction, batch: pa.RecordBatch, moves: Counter[tuple[str, str]]) -> pa.RecordBatch:
        """With all else that their items have. `moves` counts the items that swap one label for another."""
        stored, arrivals = self.state.require_store(), to_numpy(batch["hashdb_arrival"], np.int64)
        known = np.unique(arrivals[arrivals != entries.ABSENT])
        replaced = {name: arrivals[to_flags(batch[_SETS + name])] for name in self.modalities}
        old = items.read(db, stored, known, [], replaced).take(
            pa.array(known.searchsorted(arrivals), mask=arrivals == entries.ABSENT)
        )
        columns = dict(zip(old.schema.names, old.columns, strict=True)) | {"id": batch["id"]}
        parts = {"labels": ""} | {
            prefix + name: name for name in self.modalities for prefix in (VECTOR, THUMBNAIL, ORIGINAL)
        }
        for column, part in parts.items():
            if column in batch.schema.names or column in columns:
                kind = (batch[column] if column in batch.schema.names else columns[column]).type
                new = batch[column] if column in batch.schema.names else pa.nulls(len(batch), kind)
                columns[column] = (
                    pc.if_else(batch[_SETS + part], new, columns[column].cast(kind)) if column in columns else new
                )
        for before, after in zip(old["labels"].to_pylist(), columns["labels"].to_pylist(), strict=True):
            if len(lost := {*(before or ())} - {*after}) == len(gained := {*after} - {*(before or ())}) == 1:
                moves[lost.pop(), gained.pop()] += 1
        vectors = [to_flags(values.is_valid()) for column, values in columns.items() if column.startswith(VECTOR)]
        if len(bare := np.flatnonzero(~np.any(vectors, axis=0))):
            own = batch["id"][bare[0]].as_py()
            raise InputError(
                f"{self.source.name}: the item {own!r} would have no vector. It needs one, or words or a picture."
            )
        return pa.record_batch(columns)


def _changes(spool: Spool, schema: Schema, compared: Compared, name: str, is_whole: bool) -> Flags:
    """Whether each row gives its item another vector of this modality, or takes it away."""
    batches = spool.batches([(VECTOR if name in schema.vectors else CONTENT) + name, SAME + name, HAD + name])
    given, same, had = np.hstack([[*map(to_flags, (batch[0].is_valid(), batch[1], batch[2]))] for batch in batches])
    edited = compared.originals.get(name) if name in schema.contents else None
    if edited is not None and schema.contents[name][1] == "text":
        return np.asarray(np.where(had, edited, given))
    return np.asarray(given | (had & ~same & (is_whole if edited is None else edited)))


def _heirs(db: Transaction, moves: Counter[tuple[str, str]]) -> dict[str, str]:
    """The labels whose items all move to one new label. Of several that move to the same, the commonest."""
    known, heirs = set(catalog.classes(db) if moves else ()), dict[str, str]()
    if to_new := [(old, new, count) for (old, new), count in moves.most_common() if new not in known]:
        counts = catalog.label_counts(db)
        for old, new, count in to_new:
            if count == counts.get(old) and new not in heirs.values():
                heirs[old] = new
    return heirs
