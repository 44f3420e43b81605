"""What a searching process holds in memory of one state of the store, and how it catches up with the next."""

import threading
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from hashdb.index.id_table import Integers, Parts, Strings
from hashdb.index.index import UNSORTED_ITEMS, Index
from hashdb.query.request import Filter
from hashdb.storage import catalog, entries
from hashdb.storage.session import Session
from hashdb.storage.versions import Functions

#: How many filters' answers are remembered. Each costs two bits an item.
FILTERS = 16


@dataclass
class Snapshot:
    """Its items never change. Searches in other threads go on using it while its successor is made."""

    catalog: catalog.Catalog
    functions: Functions
    ids: Integers | Strings
    index: Index
    items: int
    _passing: dict[Filter, NDArray[np.uint8]] = field(default_factory=dict)
    _restricted: dict[Filter, Index] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)
    _arranging: threading.Lock = field(default_factory=threading.Lock)

    def arrange(self) -> None:
        """Prepares for pruning, unless another thread already is. Until then searches scan."""
        if self.index.unsorted_items >= UNSORTED_ITEMS and self._arranging.acquire(blocking=False):
            try:
                settings = self.catalog.settings
                index = self.index.sorted(range(settings.bits - settings.detail_bits))
                with self._lock:
                    self.index, self._restricted = index, {}
            finally:
                self._arranging.release()

    def recall(self, key: Filter) -> NDArray[np.uint8] | None:
        """Which items pass a filter, a bit an arrival."""
        return self._passing.get(key)

    def remember(self, key: Filter, passing: NDArray[np.uint8]) -> None:
        with self._lock:
            if len(self._passing) >= FILTERS:
                oldest = next(iter(self._passing))
                del self._passing[oldest]
                self._restricted.pop(oldest, None)
            self._passing[key] = passing

    def forget_calls(self) -> None:
        """A filter that calls a function may, through a macro, read one of the user's tables."""
        with self._lock:
            for key in [key for key in self._passing if "(" in (key[0] or "")]:
                del self._passing[key]
                self._restricted.pop(key, None)

    def restricted(self, key: Filter, passing: NDArray[np.uint8]) -> Index:
        if index := self._restricted.get(key):
            return index
        whole = self.index
        index = whole.restricted(np.unpackbits(passing).view(np.bool_))
        with self._lock:
            if key in self._passing and self.index is whole:
                self._restricted[key] = index
        return index


def caught_up(db: Session, now: catalog.Catalog, old: Snapshot | None) -> Snapshot:
    """Reads only what changed since `old`, unless the file has been replaced by another store."""
    if old and now.commit == old.catalog.commit:
        return old
    live = entries.count(db)
    if (
        old
        and now.commit.change > old.catalog.commit.change
        and catalog.round_records(db, f"WHERE round = {old.catalog.last.round}") == [old.catalog.last]
    ):
        start, index, ids, functions = old.catalog.last.end, old.index, old.ids, old.functions
        deleted = entries.deleted_since(db, old.catalog.commit.change)
        deleted = deleted[deleted < start]
        if len(deleted):
            keep = np.ones(start, np.bool_)
            keep[deleted] = False
            index = index.restricted(keep)
        held = old.items - len(deleted)
    else:
        start, index, functions, held = 0, Index(), Functions(), 0
        ids = Strings() if now.id_type == "VARCHAR" else Integers()

    def loading() -> Parts:
        nonlocal index, held
        for batch in entries.load(db, now.settings.bits, start):
            index, held = index.extended(batch.codes, batch.arrivals.astype(np.uint32)), held + len(batch.arrivals)
            yield batch.arrivals, batch.ids

    ids = ids.extended(now.last.end, loading())
    if start and held != live:
        return caught_up(db, now, None)
    return Snapshot(now, functions.refreshed(db), ids, index, live)
