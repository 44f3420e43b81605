"""A segment from the store's rows: its ids, codes and columns, and where features are kept its labels and sketches."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from hashdb.arrays import to_numpy
from hashdb.index import columns, segment
from hashdb.index.columns import Columns
from hashdb.index.cosine.row_labels import Labels, LabelSets, build_label_sets
from hashdb.index.cosine.sketch_builder import Batch, build_sketches
from hashdb.index.cosine.sketches import Sketches
from hashdb.index.folder import Parts
from hashdb.index.segment import Items, Segment
from hashdb.schema import Catalog
from hashdb.storage import changes, entries, features
from hashdb.storage.entries import Arrivals
from hashdb.storage.transaction import Transaction
from hashdb.write.tail import TailRows

_LABELS = pa.field("labels", pa.list_(pa.string()))


@dataclass
class SegmentMaker:
    stored: Catalog
    schema: pa.Schema
    #: The labels, by class number.
    classes: list[str]
    parts: Parts

    def of_source(self, db: Transaction, source: str, since: int, arrivals: Arrivals, tail: TailRows) -> Segment | None:
        """Of any size. `arrivals` are those of its rows, in the order in which it gives them."""
        if not len(arrivals):
            return None
        # An earlier round's rows come from a join, whose order may differ from one query to the next.
        if unsorted := bool(db.as_of or (np.diff(arrivals) < 0).any()):
            arrivals = np.sort(arrivals)
        made = self._of(changes.rows(db, self.stored, source, columns.BATCH_ROWS, unsorted), since, len(arrivals))
        sketches = {}
        for name, modality in self.stored.modalities.items() if self.stored.settings.keep_features else ():
            if len(having := features.having(db, name, arrivals)):
                centre = features.rerank_center(db, name)
                batches = _Stored(db, name, modality.width, having, tail.known(name, having))
                sketches[name] = self.parts.save(Sketches, build_sketches(having.astype(np.uint32), centre, batches))
        return self._with_sketches(made, sketches)

    def of_tail(self, tail: TailRows, since: int) -> Segment | None:
        if tail.segment is None and tail.table:
            made = self._of(tail.table.to_batches(), since, len(tail.table))
            arrays = {name: build_sketches(batch[0], tail.centres[name], [batch]) for name, batch in tail.batches()}
            tail.segment = self._with_sketches(made, {name: Sketches.in_memory(own) for name, own in arrays.items()})
        return tail.segment

    def _of(self, batches: Iterable[pa.RecordBatch], since: int, count: int) -> Segment:
        settings, class_bits = self.stored.settings, None
        if count >= segment.SORTED_ROWS:  # which otherwise spares importing the learners
            from hashdb.hashing.methods import learner_for

            class_bits = learner_for(settings.method).class_bits(settings)
        items = (
            Items(
                to_numpy(rows["arrival"], np.int64),
                entries.codes_of(rows, settings.bits),
                rows.select(self.schema.names),
            )
            for rows in batches
        )
        return segment.of_items(self.parts, since, count, self.schema, items, settings.bits, class_bits)

    def with_new_columns(self, db: Transaction, old: Segment) -> Segment:
        """For a change of the columns that leaves the codes and the sketches as they are. Removed rows get nulls."""

        def batches() -> Iterator[pa.RecordBatch]:
            live, arrivals = old.is_allowed(), old.keys["arrivals"].astype(np.int64)
            for start in range(0, len(old), columns.BATCH_ROWS):
                wanted = live[start : start + columns.BATCH_ROWS]
                rows = entries.columns_at(db, self.schema.names, arrivals[start : start + len(wanted)][wanted])
                yield from rows.take(pa.array(np.cumsum(wanted) - 1, mask=~wanted)).combine_chunks().to_batches()

        return replace(old, columns=self.parts.save(Columns, columns.laid_out(self.schema, batches())), terms=None)

    def _with_sketches(self, made: Segment, sketches: dict[str, Sketches]) -> Segment:
        if not sketches:
            return made
        labels, sets = self._labels(made), {}
        for name, own in sketches.items():
            rows = made.keys["arrivals"].searchsorted(own["row_arrivals"])
            sets[name] = self.parts.save(LabelSets, build_label_sets(own, labels.take(rows)))
        return replace(made, sketches=sketches, sets=sets)

    def _labels(self, made: Segment) -> Labels:
        """A label that is not among the classes, as only an edit of the tables can make one, is left out."""
        numbers = dict(zip(self.classes, range(len(self.classes)), strict=True))
        rows, found = [], []
        for first, lists in zip(made.columns.first_rows, made.columns.batches(_LABELS), strict=True):
            starts = to_numpy(lists.offsets, np.int32)
            names = lists.values[starts[0] : starts[-1]].to_pylist()
            found.append(np.array([numbers.get(name, -1) for name in names], np.intp))
            rows.append(first + np.repeat(np.arange(len(lists)), np.diff(starts)))
        known = (every := np.concatenate(found)) >= 0
        return Labels(np.concatenate(rows)[known].searchsorted(np.arange(made.rows + 1)), every[known])


@dataclass
class _Stored(Iterable[Batch]):
    """Read anew on each pass, so that the floats are never all in memory."""

    db: Transaction
    modality: str
    width: int
    arrivals: Arrivals
    known: list[Batch]

    def __iter__(self) -> Iterator[Batch]:
        yield from self.known
        rest = np.setdiff1d(self.arrivals, self.known[0][0], assume_unique=True) if self.known else self.arrivals
        for arrivals, vectors in features.batches(self.db, self.modality, self.width, rest) if len(rest) else ():
            yield arrivals.astype(np.uint32), vectors
