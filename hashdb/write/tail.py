"""What the tail is made of. A writer keeps it between its writes, since reading it back takes as long as a commit."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hashdb.arrays import to_arrow, to_numpy
from hashdb.index.cosine.sketch_builder import Batch
from hashdb.index.segment import Segment
from hashdb.schema import Catalog
from hashdb.storage import changes, features
from hashdb.storage.entries import Arrivals
from hashdb.storage.transaction import EXACT_TYPES, Transaction

#: The tail is folded once it would have more rows, bytes or deletions than these. More make folds rarer, and each
#: small write, and the search after it, slower.
TAIL_ROWS, TAIL_BYTES, TAIL_DELETIONS = 32, 2**18, 256
#: Of vectors that stay in memory after a fold, for the merges that follow. Reading a stray one back takes milliseconds.
KEPT_VALUES = 2**22


class TailRows:
    """All that has been written since a manifest was made. A commit tells it what it can, and the rest is `read`."""

    def __init__(self) -> None:
        #: The rows as `changes.rows` gives them, in order of arrival; and the deleted arrivals. None if not known.
        self.table: pa.Table | None = None
        self.deleted: list[int] | None = None
        #: What was last made of the table, for as long as that does not change.
        self.segment: Segment | None = None
        #: By arrival, and then by modality.
        self._vectors: dict[int, dict[str, NDArray[np.float32]]] = {}
        self.centres: dict[str, NDArray[np.float64]] = {}

    def folding(self, before: Catalog | None, now: Catalog) -> None:
        """`before` is of the segments that stay. What is known of the vectors goes if a model or a name has changed."""
        self.table, self.deleted, self.segment = None, [], None
        values = len(self._vectors) * sum(own.width for own in now.modalities.values())
        if values > KEPT_VALUES or not before or before.modalities != now.modalities:
            self._vectors, self.centres = {}, {}

    def changed(self) -> None:
        """For rows that were written in a way that is easier read back."""
        self.table = self.segment = None

    def add(self, rows: pa.RecordBatch) -> None:
        """They are the newest to arrive. A value that DuckDB may have stored otherwise is read back."""
        table, given = self.table, dict(zip(rows.schema.names, rows.columns, strict=True))
        self.changed()
        if table is not None and len(table) + len(rows) <= TAIL_ROWS:
            columns = [given[own.name] if own.name in given else pa.nulls(len(rows), own.type) for own in table.schema]
            if [column.type for column in columns] == table.schema.types and EXACT_TYPES.issuperset(rows.schema.types):
                added = pa.Table.from_arrays(columns, schema=table.schema)
                self.table = pa.concat_tables([table, added]).combine_chunks()

    def add_vectors(self, modality: str, arrivals: list[int], vectors: NDArray[np.float32]) -> None:
        for arrival, vector in zip(arrivals, vectors.copy(), strict=True):
            self._vectors.setdefault(arrival, {})[modality] = vector

    def delete(self, arrivals: Arrivals) -> None:
        few = self.deleted is not None and len(arrivals) <= TAIL_DELETIONS
        self.deleted = [*(self.deleted or ()), *arrivals.tolist()] if few else None
        if not few or not set(arrivals.tolist()).isdisjoint(self.arrivals.tolist()):
            self.changed()

    @property
    def arrivals(self) -> Arrivals:
        return np.empty(0, np.int64) if self.table is None else to_numpy(self.table["arrival"], np.int64)

    def is_known(self, stored: Catalog) -> bool:
        vectors = self._vectors.keys() >= {*self.arrivals.tolist()} and self.centres.keys() == stored.modalities.keys()
        return self.table is not None and self.deleted is not None and (vectors or not stored.settings.keep_features)

    def is_small(self, stored: Catalog) -> bool:
        """Once the rows are known. A vector's sketches take about two bytes a value."""
        rows, size = (len(self.table), self.table.nbytes) if self.table is not None else (0, 0)
        size += 2 * rows * sum(own.width for own in stored.modalities.values()) * stored.settings.keep_features
        return rows <= TAIL_ROWS and size <= TAIL_BYTES and len(self.deleted or ()) <= TAIL_DELETIONS

    def read(self, db: Transaction, stored: Catalog, since: int) -> None:
        """Whatever is not known, unless the rows turn out to be too many for a tail."""
        if self.deleted is None:
            self.deleted = changes.deleted(db, since)[: TAIL_DELETIONS + 1].tolist()
        if self.table is None:
            self.table = changes.first_rows(db, stored, changes.written(db, since), TAIL_ROWS + 1)
            if (np.diff(self.arrivals) < 0).any():
                self.table = self.table.take(to_arrow(np.argsort(self.arrivals)))
        if stored.settings.keep_features and self.is_small(stored):
            unread = np.array([own for own in self.arrivals.tolist() if own not in self._vectors], np.int64)
            for name, modality in stored.modalities.items():
                if name not in self.centres:
                    self.centres[name] = features.rerank_center(db, name)
                if len(unread):
                    having, vectors = features.vectors(db, name, modality.width, unread)
                    self.add_vectors(name, having.tolist(), vectors)

    def batches(self) -> Iterator[tuple[str, Batch]]:
        """The vectors of each modality that any row has."""
        for name in self.centres:
            yield from ((name, batch) for batch in self.known(name, self.arrivals))

    def known(self, modality: str, arrivals: Arrivals) -> list[Batch]:
        """Those of their vectors that are in memory, as one batch or none."""
        few = arrivals[np.isin(arrivals, [*self._vectors])] if len(arrivals) > TAIL_ROWS else arrivals
        having = [own for own in few.tolist() if modality in self._vectors.get(own, ())]
        vectors = [self._vectors[own][modality] for own in having]
        return [(np.array(having, np.uint32), np.array(vectors))] if having else []
