"""A store as one of the application's statements sees it, which is the commit whose token the statement has read."""

from contextlib import suppress
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hashdb.arrays import to_arrow, to_flags, whole
from hashdb.errors import Damaged, InputError, StoreError
from hashdb.index.index import Index
from hashdb.index.scan import Hits
from hashdb.search import by_cosine, hits, plans
from hashdb.search.query_vectors import encoded
from hashdb.search.request import Request
from hashdb.search.searcher import Searcher
from hashdb.search.view import View
from hashdb.storage.backends import Borrowed
from hashdb.storage.database import Access
from hashdb.storage.transaction import Connection, quoted
from hashdb.write.indexer import Indexer


class Commit:
    def __init__(self, indexer: Indexer, searcher: Searcher) -> None:
        self.indexer, self.searcher, self._view = indexer, searcher, searcher.view()
        self.token, self.id_type = self._view.catalog.commit.token, self._view.index.schema.field("id").type
        self._last_filter: tuple[pa.Array, Index] | None = None

    def search(
        self,
        modality: str | None,
        queries: Any,
        keywords: list[str] | None,
        among: pa.Array | None,
        options: dict[str, Any],
    ) -> tuple[NDArray[np.int64], pa.StructArray]:
        """Each hit's query, and the hits. No plan needs the file, since the macro measures an exact search's itself."""
        if queries is None and not keywords:
            return self._described(Hits.numbered([]))
        if modality is None and queries is not None:
            raise InputError("The modality is NULL.")
        if options["exact"] and (keywords or isinstance(queries, list)):
            raise InputError("In SQL, an exact search takes a vector, and no words or keywords.")
        request = Request(modality=modality, vectors=queries, keywords=keywords or None, **options)
        try:
            if isinstance(queries, list):
                vectors, words = encoded(queries, str(modality), self._view.catalog, self.searcher.encoders)
                request = request.changed(vectors=vectors, words_for_pictures=words)
            plan = plans.choose(self._with_terms() if keywords else self._view, request, self.searcher.versions)
            plan.index = plan.index if among is None else self._among(among)
            if not plan.request.exact:
                return self._described(
                    hits.best(None, 1, plan, request.k)
                )  # DuckDB shares the rows among its own threads
            [query] = plans.completed(plan, self.searcher.versions).queries
            each = (by_cosine.found_for(plan, query, request.k, vector) for vector in np.asarray(query.vectors))
            return self._described(Hits.numbered([*each]))
        except Damaged as error:
            self.indexer.discard(self._view.snapshot)
            self.token = ""  # so that the next statement makes the index again
            raise StoreError(f"The store's index is damaged ({error}). Repeat the statement to mend it.") from error

    def _described(self, found: Hits) -> tuple[NDArray[np.int64], pa.StructArray]:
        columns = [
            self._view.index.locate(found.arrivals)[1],
            to_arrow(found.distances.astype(np.float64)),
            to_arrow(found.arrivals),
        ]
        return found.queries, pa.StructArray.from_arrays([*map(whole, columns)], ["id", "distance", "arrival"])

    def _with_terms(self) -> View:
        from hashdb.search.by_keywords import require_text

        require_text(self._view)
        if not self._view.snapshot.manifest.keywords:
            with self.searcher.reading(keywords=True) as (_, view):
                if view.catalog.commit.token != self.token:
                    raise StoreError("The store has been written since this statement began. Repeat it.")
                self._view, self._last_filter = view, None
        return self._view

    def _among(self, ids: pa.Array) -> Index:
        import pyarrow.compute as pc

        if (last := self._last_filter) is None or not last[0].equals(ids):
            index = self._view.index
            keep = to_flags(pc.is_in(index.table(["id"])[0], ids))
            last = self._last_filter = pa.concat_arrays([ids]), index.restricted(keep)  # a copy outlives DuckDB's batch
        return last[1]


class Commits:
    """The latest of each store that one DuckDB instance has been asked about. One thread at a time may use it."""

    def __init__(self, cursor: Connection) -> None:
        self._cursor = cursor
        self._latest: dict[tuple[str, str, bool], Commit] = {}
        self._cursors: dict[str, Connection] = {}
        #: The user's functions and model objects, by modality.
        self.encoders: dict[str, Any] = {}

    def find(self, database: str, schema: str, external_access: bool, token: str, may_read: bool) -> Commit | None:
        held = self._latest.get(key := (database, schema, external_access))
        if held and held.token == token:
            return held
        if not (may_read and self._is_at(database, schema, token)):
            return None
        opened = Borrowed(self._cursor_in(database), schema, Access(read_only=True))
        if not external_access:
            opened.path = None  # and so it has no folder
        if held and held.searcher.database.path == opened.path:
            found = Commit(held.indexer, held.searcher)
        else:
            found = Commit(indexer := Indexer(opened), Searcher(opened, indexer, self.encoders))
        self._latest[key] = found
        return found if found.token == token else None

    def close(self) -> None:
        for cursor in (*self._cursors.values(), self._cursor):
            cursor.close()

    def _is_at(self, database: str, schema: str, token: str) -> bool:
        """Not if it has been closed, or is another instance than the statement's."""
        query = f"SELECT arg_max(token, change)::VARCHAR FROM {quoted(database)}.{quoted(schema)}.hashdb_commits"
        with suppress(duckdb.Error):
            return self._cursor.execute(query).fetchall() == [(token,)]
        return False

    def _cursor_in(self, database: str) -> Connection:
        if database not in self._cursors:
            self._cursors[database] = self._cursor.cursor().execute(f"USE {quoted(database)}.main")
        return self._cursors[database]
