"""A store as one of the application's statements sees it, which is the commit whose token the statement has read."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import duckdb
import pyarrow as pa

from hashdb.arrays import to_flags
from hashdb.errors import InputError, StoreError
from hashdb.index.array_file import Damaged
from hashdb.index.index import Index
from hashdb.search import answering
from hashdb.search.filtering import Filters
from hashdb.search.indexer import Indexer
from hashdb.search.request import Request
from hashdb.search.snapshot import NeedsFile, Snapshot
from hashdb.storage.backends import Borrowed
from hashdb.storage.database import Access, Database
from hashdb.storage.locks import retry
from hashdb.storage.transaction import Connection, Transaction, quoted


class View:
    def __init__(
        self, database: Database, indexer: Indexer, snapshot: Snapshot, lock: AbstractContextManager[Any]
    ) -> None:
        self.database, self.indexer, self.snapshot, self._lock = database, indexer, snapshot, lock
        self.token, self.id_type = snapshot.catalog.commit.token, snapshot.index.schema.field("id").type
        self._filters = Filters(snapshot, watched=False)
        self._last_filter: tuple[pa.Array, Index] | None = None

    def search(self, modality: str | None, vectors: Any, k: Any, rank: Any, among: pa.Array | None) -> pa.Table:
        if modality is None:
            raise InputError("The modality is NULL.")
        unused: dict[str, Any] = dict.fromkeys(
            ("id", "last_k", "where", "label", "radius", "as_of", "rerank", "columns")
        )
        request = Request(modality=modality, vectors=vectors, k=k, rank=rank, **unused)
        try:
            with suppress(NeedsFile):
                return self._answer(request, among, None)
            with self._reading() as db:
                return self._answer(request, among, db)
        except (Damaged, IndexError) as error:
            self.indexer.distrust(self.snapshot)
            self.token = ""  # so that the next statement makes the index again
            raise StoreError(f"The store's index is damaged ({error}). Repeat the statement to mend it.") from error

    def _answer(self, request: Request, among: pa.Array | None, db: Transaction | None) -> pa.Table:
        plan = answering.plan(self._filters, request, db, self.database.limit_blas)
        if among is not None:
            plan = plan._replace(filtered=self._among(among))
        return answering.answer(plan, request, db, threads=1)  # DuckDB shares the rows among its own threads

    def _among(self, ids: pa.Array) -> Index:
        import pyarrow.compute as pc

        if (last := self._last_filter) is None or not last[0].equals(ids):
            index = self.snapshot.index
            keep = to_flags(pc.is_in(index.table(["id"])[0], ids))
            last = self._last_filter = pa.concat_arrays([ids]), index.restricted(keep)  # a copy outlives DuckDB's batch
        return last[1]

    @contextmanager
    def _reading(self) -> Iterator[Transaction]:
        with self._lock, self.database.reading() as (db, stored):
            if stored.commit != self.snapshot.catalog.commit:
                raise StoreError(
                    "The store has been written since this transaction began. End it, and repeat the statement."
                )
            yield db


class Views:
    """The latest view of each store that one DuckDB instance has been asked about. Call with `lock` held."""

    def __init__(self, cursor: Connection, lock: AbstractContextManager[Any]) -> None:
        self._cursor, self._lock = cursor, lock
        self._latest: dict[tuple[str, str, bool], View] = {}
        self._cursors: dict[str, Connection] = {}

    def find(self, database: str, schema: str, external_access: bool, token: str, may_read: bool) -> View | None:
        held = self._latest.get(key := (database, schema, external_access))
        if held and held.token == token:
            return held
        if not (may_read and self._is_at(database, schema, token)):
            return None
        opened = Borrowed(self._cursor_in(database), schema, Access(read_only=True))
        if not external_access:
            opened.path = None  # and so it has no folder
        if held and held.database.path != opened.path:
            held = None
        indexer, earlier = held.indexer if held else Indexer(opened), held.snapshot if held and held.token else None

        def catch_up() -> Snapshot:
            with opened.reading() as (db, stored):
                return indexer.caught_up(db, stored, None, earlier)

        view = View(opened, indexer, retry(catch_up, opened.name, opened.timeout), self._lock)
        self._latest[key] = view
        return view if view.token == token else None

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
