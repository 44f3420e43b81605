"""The one way that a store is searched: find a snapshot that has every write, choose a plan, and run it."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import pyarrow as pa

from hashdb.errors import BusyError, Damaged, InputError, StoreError
from hashdb.index.folder import Stamp
from hashdb.io import query_input
from hashdb.schema import Catalog
from hashdb.search import fetch, hits, plans
from hashdb.search.plans import Plan
from hashdb.search.query_vectors import encoded
from hashdb.search.request import Request
from hashdb.search.view import View
from hashdb.settings import Missing, Rank
from hashdb.storage.database import Database
from hashdb.storage.locks import retry
from hashdb.storage.transaction import Transaction
from hashdb.write.indexer import Indexer, Stamped

if TYPE_CHECKING:
    from hashdb.embeddings.own import Own

T = TypeVar("T")

#: A damaged part may also be in the manifest that has replaced the one in hand. The index after that is a new one.
MENDINGS = 2


class Searcher:
    def __init__(
        self, database: Database, indexer: Indexer, encoders: "dict[str, Own]", rank: Rank | None = None
    ) -> None:
        """`encoders` has the user's functions and model objects, by modality. `rank` is yet to be pinned."""
        self.database, self.indexer, self.encoders, self.rank = database, indexer, encoders, rank
        self._watched = database.stamp() is not None
        self._view: tuple[Stamp | None, View] | None = None
        #: Has the `snapshot` that each thread last took.
        self._used = threading.local()

    def search(self, request: Request, wait: bool = True) -> pa.Table:
        """One that needs the file, and may not `wait` for it, raises `BusyError`."""
        return self.planned(request, wait)[1]

    def explain(self, request: Request) -> dict[str, Any]:
        plan, found = self.planned(request)
        return plan.explained(len(found))

    def search_if_instant(self, request: Request) -> pa.Table | None:
        """The answer, if it takes nothing but a scan of the codes in hand. One of the sketches may read them all."""
        if (latest := self.indexer.latest) and latest.stamp and latest.stamp == self.database.stamp():
            view = self._view_of(latest)
            request, wanted = request.ranked(view.catalog, view.ranks), request.filter(view.catalog)
            if not request.reads_vectors and (wanted is None or wanted in view.remembered):
                with suppress(Damaged):
                    plan = plans.choose(view, request, self.database.cores)
                    return None if plan.from_file else hits.run(plan)
        return None

    def get(self, ids: list[Any], columns: list[Any], missing: Missing, most_bytes: int | None = None) -> pa.Table:
        def read(view: View, db: Transaction | None = None) -> pa.Table:
            names = ["id", *fetch.column_names(view, columns)]
            if db is None and fetch.has_vectors(view, names):
                with self.reading() as (db, view):
                    return read(view, db)
            rows, arrivals = np.array(fetch.find(view, ids, missing), np.int64).reshape(-1, 2).T
            if most_bytes:
                fetch.check_columns(view, names, arrivals, most_bytes)
            return pa.Table.from_arrays(fetch.columns(db, view, names, rows, arrivals), names)

        return self.ask(read)

    def catalog(self, wait: bool = True) -> Catalog:
        """The one that a search would go by, so the file is read only if the index is not known to be current."""
        return self.view(wait).catalog

    def ask(self, question: Callable[[View], T]) -> T:
        """Of a current view, without the file."""
        return self.mending(lambda: question(self.view()))

    def mending(self, read: Callable[[], T], left: int = MENDINGS) -> T:
        """If the index turns out to be damaged, it is made again, and so is the call."""
        try:
            return read()
        except Damaged as error:
            if not (left and (used := getattr(self._used, "snapshot", None)) and (damaged := used())):
                raise StoreError(f"The index of {self.database.name} is damaged: {error}.") from error
            self.indexer.discard(damaged)
        return self.mending(read, left - 1)

    def view(self, wait: bool = True) -> View:
        if view := self._without_waiting():
            return view
        with self.reading(wait) as (_, view):
            return view

    @contextmanager
    def reading(self, wait: bool = True, keywords: bool = False) -> Iterator[tuple[Transaction, View]]:
        """The file, and a view of what that transaction sees. The file is let go while another updates the folder."""
        database = self.database

        def attempt() -> tuple[Transaction, View]:
            with ExitStack() as trying:
                db, stamp = trying.enter_context(database.stamped(wait))
                latest = self.indexer.latest
                known = latest and stamp and latest.stamp == stamp
                stored = latest.snapshot.catalog if latest and known else database.catalog(db, stamp)
                view = self._view_of(Stamped(stamp, self.indexer.current(db, stored, stamp, keywords)))
                stack.push(trying.pop_all())
                return db, view

        with ExitStack() as stack:
            yield retry(attempt, database.name, database.timeout if wait else 0)

    def planned(self, request: Request, wait: bool = True) -> tuple[Plan, pa.Table]:
        """As `search`, with the plan that it took."""
        if request.modality is None or not query_input.has_content(request.vectors):
            return self.mending(lambda: self._search(request, wait))
        # Before the file is held, since a model may take long to load.
        stored = self.catalog(wait)
        vectors, words = encoded(request.vectors, request.modality, stored, self.encoders)
        asked = request.changed(vectors=vectors, words_for_pictures=words)
        try:
            plan, found = self.mending(lambda: self._search(asked, wait))
            if plan.view.catalog.modalities == stored.modalities:
                return plan, found
        except InputError:
            if self.catalog(wait).modalities == stored.modalities:
                raise
        return self.planned(request, wait)  # the modality has just moved to another model

    def _search(self, request: Request, wait: bool) -> tuple[Plan, pa.Table]:
        view, plan, cores = self._without_waiting(), None, self.database.cores
        if keywords := request.keywords is not None:
            (view := view or self.view(wait)).require_text()
        if view and view.snapshot.manifest.keywords >= keywords:
            plan = plans.choose(view, request, cores)
        if plan is None or plan.from_file:
            with self.reading(wait, keywords) as (db, view):
                if (plan := plans.choose(view, request, cores, db)).db:
                    return plan, hits.run(plan)
        return plan, hits.run(plan)

    def _without_waiting(self) -> View | None:
        """A view that has every write that has returned, if one can be had at once."""
        indexer, stamp = self.indexer, self.database.stamp()
        if not stamp:
            return None
        if (latest := indexer.latest) and latest.stamp == stamp:
            return self._view_of(latest)
        if (found := indexer.mapped()) and found.stamp == stamp:
            indexer.adopt(found)
            return self._view_of(found)
        # The tail is read again after the mark, since that writer may have just finished, or be half way through it.
        marked = indexer.is_marked()
        if (found := indexer.mapped() or indexer.mapped()) and (
            marked or found.stamp in (stamp, self.database.stamp())
        ):
            return self._view_of(Stamped(None, found.snapshot))
        if not (latest and latest.stamp and latest.stamp[0] == stamp[0] and indexer.private is None):
            return None
        with suppress(BusyError), self.reading(wait=False) as (_, view):
            return view
        # Something other than a hashdb write has the file, and this process has seen that the folder is that file's.
        return self._view_of(Stamped(None, found.snapshot)) if (found := indexer.mapped()) else None

    def _view_of(self, found: Stamped) -> View:
        """A file that has changed may have other macros, even at the same commit."""
        stamp, snapshot = found
        self._used.snapshot = weakref.ref(snapshot)
        if (held := self._view) and held[1].snapshot is snapshot and stamp in (None, held[0]):
            return held[1]
        self._view = stamp, (view := View(snapshot, self._watched, self.rank, held[1] if held else None))
        return view
