"""From a user's chunks to rounds: checked as `ingest` checks them, embedded once, and split into items and queries."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hashdb.errors import InputError
from hashdb.hashing.rows import Chunk, Labels, Rows
from hashdb.io.batches import BATCH_ROWS, VECTOR, prefixed
from hashdb.io.hints import ColumnOptions, Context, Hints
from hashdb.io.roles import Schema
from hashdb.io.source import Source, rebatched
from hashdb.io.spool import Spool
from hashdb.report import log_notes
from hashdb.schema import Modality
from hashdb.write import conflicts, sources
from hashdb.write.append import IngestOptions, prepare_source
from hashdb.write.change import Change
from hashdb.write.encoders import EncoderOptions
from hashdb.write.stats import ChunkStats, RowMaker

T = TypeVar("T")
#: Reads some rows from the start, in the same order every time.
Batches = Callable[[], Iterable[Rows]]
Review = Callable[[Source, Schema, Spool], conflicts.Resolution]
#: No row is dropped for its id.
EVERY_ROW = conflicts.Resolution(conflicts.NONE, conflicts.NONE)
#: A round asks at most this many. The standard error of a mean over them is about 0.01.
MAX_QUERIES = 1000


@dataclass(frozen=True)
class ReplayRound:
    """Classes are numbered in order of arrival, so a label matrix is widened or cut to fit another round's."""

    chunk: Chunk
    batches: Batches
    labels: list[Labels]  # of each batch
    queries: Batches

    @classmethod
    def of(cls, number: int, known: int, batches: Batches, queries: Batches) -> "ReplayRound":
        """`known` is the number of classes in earlier rounds."""

        def over(summarise: Callable[[Rows], T], combine: Callable[[T, T], T]) -> T:
            return reduce(combine, map(summarise, batches()))

        labels: list[Labels] = []
        widths: dict[str, int] = {}
        for rows in batches():
            labels.append(rows.labels)
            widths |= {name: vectors.shape[1] for name, vectors in rows.vectors.items()}
        class_rows = np.sum([part.sum(axis=0) for part in labels], axis=0).astype(np.int64)
        size = sum(part.shape[0] for part in labels)
        return cls(Chunk(number, size, widths, class_rows, known, over), batches, labels, queries)


def stored_batches(rounds: Sequence[ReplayRound]) -> Iterator[Rows]:
    return (rows for this in rounds for rows in this.batches())


def held_out(spool: Spool, share: float, random: np.random.Generator) -> NDArray[np.bool_]:
    """A mask of this share of the labelled rows: at least one, but never the only one."""
    labelled = np.flatnonzero(np.concatenate([batch[0].value_lengths() for batch in spool.batches(["labels"])]))
    wanted = min(max(1, round(share * len(labelled))), max(0, len(labelled) - 1))
    held = np.zeros(spool.rows, np.bool_)
    held[random.choice(labelled, wanted, replace=False)] = True
    return held


class QueryPool:
    """A fair sample of the labelled rows added so far. Each draws a lot once, so the sample changes slowly."""

    def __init__(self, random: np.random.Generator) -> None:
        self._random, self._lots, self.rows = random, np.zeros(0), pa.table({})

    def add(self, batches: Iterable[pa.RecordBatch]) -> None:
        for batch in batches:
            rows = pa.table(batch.filter(batch["labels"].value_lengths().cast(pa.bool_())))
            lots = np.concatenate([self._lots, self._random.random(len(rows))])
            kept = np.argsort(lots)[:MAX_QUERIES]
            self._lots = lots[kept]
            # A modality that only some chunks have is null in the others' rows.
            self.rows = pa.concat_tables([self.rows, rows], promote_options="default").take(kept)


@dataclass
class Reader:
    folder: Path
    options: IngestOptions
    #: What a store would know by now.
    context: Context
    classes: list[str] = field(default_factory=list)
    #: The width of each modality that a stored row has.
    _stored: dict[str, int] = field(default_factory=dict)

    def rounds(self, chunks: Sequence[Any], queries: Sequence[Any], holdout: float, seed: int) -> Iterator[ReplayRound]:
        """`queries` is empty, or has one chunk for every round, or one for each."""
        random = np.random.default_rng(seed)
        pool, number = QueryPool(random), 0
        for place, given in enumerate(chunks):
            if (spool := self._items(given)) is None:
                continue
            items = _scored(spool)
            if not queries:
                held = held_out(spool, holdout, random)
                pool.add(conflicts.without(_scored(spool), np.flatnonzero(~held)))
                items = conflicts.without(items, np.flatnonzero(held))
            elif len(queries) > 1 or not number:
                pool = QueryPool(random)
                pool.add(_scored(self._queries(queries[place % len(queries)])))
            number += 1
            yield self._round(number, items, pool.rows)

    def _items(self, given: Any) -> Spool | None:
        context = self.context
        change = self._prepared("items", given, self.options, context, lambda *_: EVERY_ROW)
        if change.features:
            widths = change.stats.widths
            added = {name: change.modalities.get(name) or Modality(width) for name, width in widths.items()}
            self.context = replace(
                context,
                remembered=change.column_options or context.remembered,
                modalities={**added, **context.modalities},
                id_type=change.features.schema.field("id").type,
                next_id=max(context.next_id, change.stats.largest_id + 1),
            )
        return change.features

    def _queries(self, given: Any) -> Spool:
        """They have the items' columns, but need no ids."""
        old = self.context

        def review(source: Source, schema: Schema, spool: Spool) -> conflicts.Resolution:
            if not schema.labels:
                raise InputError(f"{source.name} has no label column. A query needs labels to judge its results by.")
            if not old.modalities.keys() & {*schema.vectors, *schema.contents}:
                raise InputError(f"{source.name} has none of the items' modalities ({', '.join(old.modalities)}).")
            return EVERY_ROW

        metadata = [*old.remembered.metadata, *filter(None, [old.remembered.id_column])]
        context = replace(old, remembered=replace(old.remembered, id_column=None, metadata=metadata), id_type=None)
        encoders = EncoderOptions(known=self.options.encoders.own)
        options = replace(self.options, columns=ColumnOptions(), encoders=encoders)
        change = self._prepared("queries", given, options, context, review)
        if change.features is None:
            raise InputError(f"{change.report.source} has no rows, so it gives no queries.")
        return change.features

    def _prepared(self, kind: str, given: Any, options: IngestOptions, context: Context, review: Review) -> Change:
        (self.folder / kind).mkdir(exist_ok=True)
        opened = sources.opened(given, Hints(options.columns, context, options.format))
        change = prepare_source(opened, options, context, self.folder / kind, review)
        log_notes(change.report.notes)
        return change

    def _round(self, number: int, batches: Iterable[pa.RecordBatch], queries: pa.Table) -> ReplayRound:
        stats, known = ChunkStats(), len(self.classes)
        items = self._kept(f"items-{number}", (stats.count(batch, self.context.modalities) for batch in batches))
        self.classes = stats.classes_after(self.classes)
        self._stored |= stats.widths
        asked = self._kept(f"queries-{number}", queries.to_batches())
        unseen = set(pc.list_flatten(queries["labels"]).to_pylist()) - set(self.classes)
        widths = {name: width for name, width in self._stored.items() if VECTOR + name in asked.schema.names}
        item_rows, query_rows = RowMaker.of(self.classes, stats.widths), RowMaker.of([*self.classes, *unseen], widths)
        return ReplayRound.of(number, known, _as_rows(items, item_rows), _as_rows(asked, query_rows))

    def _kept(self, name: str, batches: Iterable[pa.RecordBatch]) -> Spool:
        """Unlike the other spools, it outlives the reading of the next chunk."""
        return Spool(self.folder / name, rebatched(batches, BATCH_ROWS))


def _as_rows(spool: Spool, rows: RowMaker) -> Batches:
    return lambda: map(rows, spool.batches(rows.columns))


def _scored(spool: Spool) -> Iterator[pa.RecordBatch]:
    """Without the columns that no ranking reads."""
    return spool.batches(["id", "labels", *prefixed(spool.schema, VECTOR).values()])
