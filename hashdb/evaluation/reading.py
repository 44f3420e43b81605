"""From a user's chunks to rounds: checked as `ingest` checks them, embedded once, and kept in a scratch folder."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hashdb.errors import InputError
from hashdb.evaluation.holdout import QueryPool, held_out
from hashdb.evaluation.stream import Batches, Round
from hashdb.io import files, frames
from hashdb.io.batches import BATCH_ROWS, VECTOR, checked, prefixed, text_columns
from hashdb.io.column_options import ColumnOptions
from hashdb.io.progress import progress
from hashdb.io.roles import Context, Schema
from hashdb.io.source import Source, rebatched
from hashdb.io.spool import Spool
from hashdb.schema import Modality
from hashdb.write import conflicts
from hashdb.write.embed import Encoding
from hashdb.write.stats import ChunkStats, RowMaker, check_classes

log = logging.getLogger("hashdb")


@dataclass
class Reader:
    folder: Path
    choices: ColumnOptions
    encoders: Mapping[str, str]
    skip_unreadable: bool
    #: What a store would know by now.
    context: Context
    classes: list[str] = field(default_factory=list)
    #: The width of each modality that a stored row has.
    _stored: dict[str, int] = field(default_factory=dict)
    _spools: Iterator[int] = field(default_factory=count)

    def rounds(self, chunks: Sequence[Any], queries: Sequence[Any], holdout: float, seed: int) -> Iterator[Round]:
        """`queries` is empty, or has one chunk for every round, or one for each."""
        random = np.random.default_rng(seed)
        pool, number = QueryPool(random), 0
        for place, given in enumerate(chunks):
            if (spool := self._items(given)) is None:
                continue
            items = spool.batches()
            if not queries:
                held = held_out(spool, holdout, random)
                pool.add(conflicts.without(spool.batches(), np.flatnonzero(~held)))
                items = conflicts.without(items, np.flatnonzero(held))
            elif len(queries) > 1 or not number:
                pool = QueryPool(random)
                pool.add(self._queries(queries[place % len(queries)]))
            number += 1
            yield self._round(number, self._kept(items), self._kept(pool.batches()))

    def _items(self, given: Any) -> Spool | None:
        context, stats = self.context, ChunkStats()
        source = self._open(given)
        if not (reading := checked(source, self.choices, context)):
            log.warning("%s has no rows, so no round was made.", source.name)
            return None
        layout = reading[0].layout
        _review(source, layout, context)
        encoding = Encoding(source, layout, context.modalities, self.encoders, self.skip_unreadable)
        batches = self._embedded(source, reading[1], encoding)
        spool = Spool(self.folder / "embedded", (stats.count(batch, context.modalities) for batch in batches))
        if not spool.rows:
            log.warning("All rows of %s were skipped, so no round was made.", source.name)
            return None
        added = {name: Modality(width, encoding.encoders.get(name)) for name, width in stats.widths.items()}
        self.context = replace(
            context,
            remembered=layout.choices,
            modalities={**added, **context.modalities},
            id_type=spool.schema.field("id").type,
            next_id=max(context.next_id, stats.largest_id + 1),
        )
        return spool

    def _queries(self, given: Any) -> Iterable[pa.RecordBatch]:
        """They have the items' columns, but need no ids."""
        source, old = self._open(given), self.context
        metadata = [*old.remembered.metadata, *filter(None, [old.remembered.id_column])]
        context = replace(old, remembered=replace(old.remembered, id_column=None, metadata=metadata), id_type=None)
        if not (reading := checked(source, ColumnOptions(), context)):
            raise InputError(f"{source.name} has no rows, so it gives no queries.")
        layout = reading[0].layout
        if not layout.labels:
            raise InputError(f"{source.name} has no label column. A query needs labels to judge its results by.")
        if not old.modalities.keys() & {*layout.vectors, *layout.contents}:
            raise InputError(f"{source.name} has none of the items' modalities ({', '.join(old.modalities)}).")
        return self._embedded(source, reading[1], Encoding(source, layout, old.modalities, {}, self.skip_unreadable))

    def _open(self, given: Any) -> Source:
        if isinstance(given, str | os.PathLike):
            return files.open_file(Path(given).expanduser(), text_columns(self.choices, self.context, ()))
        return frames.open_frame(given)

    def _embedded(
        self, source: Source, batches: Iterable[pa.RecordBatch], encoding: Encoding
    ) -> Iterator[pa.RecordBatch]:
        """The whole chunk is checked before the first row is embedded."""
        spool = Spool(self.folder / "checked", progress(batches, "Reading", source.rows))
        for batch in encoding.apply(spool.batches(), spool.rows):
            yield batch.select(["id", "labels", *prefixed(batch.schema, VECTOR).values()])
        for note in encoding.notes():
            log.warning("%s", note)

    def _kept(self, batches: Iterable[pa.RecordBatch]) -> Spool:
        """Unlike the other spools, it outlives the reading of the next chunk."""
        return Spool(self.folder / str(next(self._spools)), rebatched(batches, BATCH_ROWS))

    def _round(self, number: int, items: Spool, queries: Spool) -> Round:
        stats, known = ChunkStats(), len(self.classes)
        for batch in items.batches():
            stats.count(batch, self.context.modalities)
        self.classes = self.classes + sorted(stats.labels.keys() - set(self.classes))
        check_classes(len(self.classes))
        asked = {label for batch in queries.batches(["labels"]) for label in pc.unique(batch[0].flatten()).to_pylist()}
        self._stored |= stats.widths
        widths = {name: width for name, width in self._stored.items() if VECTOR + name in queries.schema.names}
        return Round.of(
            number,
            known,
            _as_rows(items, self.classes, stats.widths),
            _as_rows(queries, self.classes + sorted(asked - set(self.classes)), widths),
        )


def _as_rows(spool: Spool, classes: list[str], widths: dict[str, int]) -> Batches:
    rows = RowMaker(pa.array(classes, pa.string()), dict(sorted(widths.items())))
    return lambda: map(rows, spool.batches(rows.columns))


def _review(source: Source, layout: Schema, context: Context) -> None:
    """What the user should hear before any time goes into embedding."""
    names = list(dict.fromkeys([*context.modalities, *layout.vectors, *layout.contents]))
    if context.one_modality and len(names) > 1:
        raise InputError(
            f"{source.name} brings the modalities to {len(names)} ({', '.join(names)}), but a chosen method takes one. "
            f"Pick it with --modality {names[0]}=COLUMN."
        )
    for note in (*source.notes, *layout.notes):
        log.warning("%s", note)
    if not layout.labels:
        log.warning("%s has no label column, so its rows are unlabelled. Name one with --label-column.", source.name)
