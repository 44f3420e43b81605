"""Which snapshot a search goes by: the one it has, the folder's, or one brought up to date from the file."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa

from hashdb.errors import BusyError, InputError
from hashdb.forks import freed_in_child
from hashdb.index.array_file import Damaged
from hashdb.io import query_input
from hashdb.search import answering, fetching, kept
from hashdb.search.encoding import query_vectors
from hashdb.search.filtering import Filters
from hashdb.search.indexer import Indexer
from hashdb.search.request import Request
from hashdb.search.snapshot import NeedsFile, Snapshot
from hashdb.settings import Missing
from hashdb.storage.catalog import Catalog
from hashdb.storage.database import Database
from hashdb.storage.locks import retry
from hashdb.storage.transaction import Transaction

T = TypeVar("T")


class Known(NamedTuple):
    snapshot: Snapshot
    filters: Filters
    #: The file's stamp, and the database's count of writes, when the snapshot was last seen to be current.
    stamp: Hashable
    writes: int


class Searcher:
    def __init__(self, database: Database, indexer: Indexer) -> None:
        self._database, self._indexer = database, indexer
        self._lock = freed_in_child(threading.Lock())
        self._known: Known | None = None

    def search(self, request: Request, wait: bool = True) -> pa.Table:
        """One that needs the file, and may not `wait` for it, raises `BusyError`."""
        if request.modality is not None and query_input.contents(request.vectors):
            # Before the file is held, since a model may take long to load.
            stored, own = self.catalog(wait), self._database.encoders
            request.vectors = query_vectors(request.vectors, request.modality, stored, own, not request.by_cosine)
        return self._mending(lambda: self._search(request, wait))

    def get(self, ids: list[Any], columns: list[Any], missing: Missing) -> pa.Table:
        """Unlike a search, it waits for a writer rather than answer from an earlier state."""

        def fetch() -> pa.Table:
            known, current = self._without_waiting()
            if known and current:
                with suppress(NeedsFile):
                    return fetching.get(ids, columns, missing, known.snapshot, None)
            with self._reading(wait=True) as (db, known):
                return fetching.get(ids, columns, missing, known.snapshot, db)

        return self._mending(fetch)

    def ask(self, prepare: Callable[[Snapshot, Transaction | None], T], answer: Callable[[T], pa.Table]) -> pa.Table:
        """For work on a current snapshot that may take long. Only `prepare` can have the file."""

        def prepared() -> T:
            known, current = self._without_waiting()
            if known and current:
                with suppress(NeedsFile):
                    return prepare(known.snapshot, None)
            with self._reading(wait=True) as (db, known):
                return prepare(known.snapshot, db)

        return self._mending(lambda: answer(prepared()))

    def _mending(self, read: Callable[[], pa.Table]) -> pa.Table:
        try:
            return read()
        except (Damaged, IndexError):  # an index that only NumPy's bounds stopped
            if known := self._known:
                self._indexer.distrust(known.snapshot)
            self._known = None
            return read()

    def search_if_instant(self, request: Request) -> pa.Table | None:
        """The answer, if it takes nothing but a scan of the snapshot in hand."""
        if known := self._current():
            with suppress(NeedsFile, Damaged, IndexError):
                wanted = request.filter(known.snapshot.catalog)
                if wanted is None or wanted in known.filters.remembered:
                    return self._answer(known, request, None)
        return None

    def catalog(self, wait: bool = True) -> Catalog:
        if (known := self._without_waiting()[0]) is None:
            with self._reading(wait) as (_, known):
                pass
        return known.snapshot.catalog

    def _search(self, request: Request, wait: bool) -> pa.Table:
        known, current = self._without_waiting(request)
        if known:
            # A request that is wrong for an old snapshot may be right for the store.
            with suppress(NeedsFile, *() if current else (InputError,)):
                return self._answer(known, request, None)
        with self._reading(wait) as (db, known):
            plan = answering.plan(known.filters, request, db, self._database.limit_blas)
            if request.reads_vectors or fetching.has_vectors(plan.filtered, plan.columns):
                return answering.answer(plan, request, db, self._database.cores)
        return answering.answer(plan, request, None, self._database.cores)

    def _answer(self, known: Known, request: Request, db: Transaction | None) -> pa.Table:
        plan = answering.plan(known.filters, request, db, self._database.limit_blas)
        return answering.answer(plan, request, db, self._database.cores)

    def _current(self) -> Known | None:
        known, database = self._known, self._database
        unchanged = known and known.stamp and known.writes == database.writes and known.stamp == database.stamp()
        return known if unchanged else None

    def _without_waiting(self, request: Request | None = None) -> tuple[Known | None, bool]:
        """The latest snapshot that can be had at once, and whether it is current."""
        if known := self._current():
            return known, True
        writes, stamp, known = self._database.writes, self._database.stamp(), self._known
        if stamp is None:
            return None, False
        found, held = self._indexer.manifest(), known and known.snapshot
        if found and found.is_of(stamp) and (saved := self._indexer.open(found, held)):
            return self._keep(saved, stamp, writes), True
        if known is None or known.writes != writes:
            return None, False
        with suppress(BusyError), self._reading(wait=False) as (db, now):
            if request:  # while the file is open anyway
                kept.sketch_if_needed(now.snapshot, request, db, self._database.limit_blas)
            return now, True
        # A warm search does not wait for a writer. It takes any later round that has reached the folder.
        later = found and found.catalog.commit.change > known.snapshot.catalog.commit.change
        return self._keep(saved, None, writes) if later and (saved := self._indexer.open(found, held)) else known, False

    @contextmanager
    def _reading(self, wait: bool) -> Iterator[tuple[Transaction, Known]]:
        """The file, and a snapshot of what that session sees. The file is let go while another updates the folder."""
        database = self._database

        def attempt() -> tuple[Transaction, Known]:
            with ExitStack() as trying:
                writes = database.writes
                db, stamp = trying.enter_context(database.stamped(wait))
                with self._lock:
                    known = self._known
                    if not (known and stamp and known.stamp == stamp and known.writes == writes):
                        stored, held = database.catalog(db, stamp), known and known.snapshot
                        if not (held and stamp is None and held.catalog.commit == stored.commit):
                            held = self._indexer.caught_up(db, stored, stamp, held)
                        known = self._keep(held, stamp, writes)
                stack.push(trying.pop_all())
                return db, known

        with ExitStack() as stack:
            yield retry(attempt, database.name, database.timeout if wait else 0)

    def _keep(self, snapshot: Snapshot, stamp: Hashable, writes: int) -> Known:
        old, watched = self._known, self._database.stamp() is not None
        if old and old.snapshot.catalog.commit == snapshot.catalog.commit:
            snapshot = old.snapshot
        elif old:
            snapshot.versions.earlier.update(old.snapshot.versions.usual | old.snapshot.versions.others)
        filters = old.filters if old and old.snapshot is snapshot and not watched else Filters(snapshot, watched)
        self._known = known = Known(snapshot, filters, stamp, writes)
        return known
