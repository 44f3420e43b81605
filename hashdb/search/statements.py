"""A store as one of the application's statements sees it, which is the commit whose token the statement has read."""

from contextlib import suppress
from typing import Any

import duckdb
import pyarrow as pa

from hashdb.arrays import to_flags
from hashdb.errors import Damaged, InputError, StoreError
from hashdb.index.index import Index
from hashdb.search import hits, plans
from hashdb.search.request import Request
from hashdb.search.searcher import Searcher
from hashdb.storage.backends import Borrowed
from hashdb.storage.database import Access
from hashdb.storage.transaction import Connection, quoted
from hashdb.write.indexer import Indexer


class Commit:
    def __init__(self, indexer: Indexer, searcher: Searcher) -> None:
        self.indexer, self.searcher, self._view = indexer, searcher, searcher.view()
        self.token, self.id_type = self._view.catalog.commit.token, self._view.index.schema.field("id").type
        self._last_filter: tuple[pa.Array, Index] | None = None

    def search(self, modality: str | None, vectors: Any, k: Any, rank: Any, among: pa.Array | None) -> pa.Table:
        """With these few options, no plan needs the file."""
        if modality is None:
            raise InputError("The modality is NULL.")
        request = Request(modality=modality, vectors=vectors, k=k, rank=rank)
        try:
            plan = plans.choose(self._view, request, self.searcher.versions)
            plan.index = plan.index if among is None else self._among(among)
            return hits.run(plan, None, threads=1)  # DuckDB shares the rows among its own threads
        except Damaged as error:
            self.indexer.discard(self._view.snapshot)
            self.token = ""  # so that the next statement makes the index again
            raise StoreError(f"The store's index is damaged ({error}). Repeat the statement to mend it.") from error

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
            found = Commit(indexer := Indexer(opened), Searcher(opened, indexer, {}))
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
