"""The functions that the stored macro `hashdb_nearest` calls, for a connection in Python.

`storage/sql/nearest.sql` says how the macro uses them, and `extension/` has the same ones in C. DuckDB keeps a function
for the life of its instance but does not keep it alive, so they are the module's own and find their store by its
commit token.
"""

import json
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import groupby, pairwise
from typing import Any
from weakref import WeakKeyDictionary

import duckdb
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hashdb.arrays import to_arrow, to_flags, to_numpy, whole
from hashdb.errors import Damaged, InputError, StoreError, summary
from hashdb.forks import freed_in_child
from hashdb.index.index import Index
from hashdb.index.scan import Hits
from hashdb.schema import Words
from hashdb.search import plans, rankings
from hashdb.search.query_vectors import encoded, own_encoders
from hashdb.search.request import Request
from hashdb.search.searcher import Searcher
from hashdb.search.view import View
from hashdb.storage.backends import Borrowed
from hashdb.storage.database import Access
from hashdb.storage.transaction import Connection, literal, quoted
from hashdb.write.indexer import Indexer

#: Each hit's query, and the hits.
Found = tuple[NDArray[np.int64], pa.StructArray]
PLAN = "hashdb_nearest (LOAD the hashdb extension, or call hashdb.register)"

_registered: WeakKeyDictionary[Connection, "Commits"] = WeakKeyDictionary()
#: Held to change `_registered`, and to use one of its cursors.
_lock = freed_in_child(threading.RLock())


def register(connection: duckdb.DuckDBPyConnection, *, encoder: Mapping[str, Any] | None = None) -> None:
    """Makes `hashdb_nearest` work on this connection and its cursors, for every store that they can see.

    `encoder` is as for `connect`, for queries in words.
    """
    _register(connection, own_encoders(encoder))


def _register(connection: duckdb.DuckDBPyConnection, encoders: dict[str, Any]) -> None:
    if not isinstance(connection, duckdb.DuckDBPyConnection):
        raise InputError(f"register takes a DuckDB connection, not a {type(connection).__name__}.")
    try:
        with _lock:
            cursor = connection.cursor()  # creating a function would end the connection's own transaction
            # They are there already if the instance has been registered, or has loaded the extension.
            with suppress(duckdb.CatalogException):
                _create_functions(cursor)
            _registered.setdefault(connection, Commits(cursor)).encoders.update(encoders)
    except duckdb.Error as error:
        raise StoreError(f"Cannot use the connection: {summary(error)}") from error


@contextmanager
def registered(connection: Connection, encoders: dict[str, Any], for_good: bool) -> Iterator[None]:
    """Unless it is `for_good`, no cursor is left behind to keep the file open."""
    _register(connection, encoders)
    try:
        yield
    finally:
        with _lock:
            if not for_good and (commits := _registered.pop(connection, None)):
                commits.close()


def _create_functions(cursor: Any) -> None:
    cursor.create_function(PLAN, _plan, ["VARCHAR", "VARCHAR", "BOOLEAN", "BIGINT"], "VARCHAR")
    for id_type in ("BIGINT", "VARCHAR"):
        takes = ["VARCHAR", "VARCHAR", "DOUBLE[]", "DOUBLE", "VARCHAR", "BOOLEAN", f"{id_type}[]"]
        takes += ["DOUBLE", "BOOLEAN", "VARCHAR", "VARCHAR"]
        gives = f"STRUCT(id {id_type}, distance DOUBLE, arrival BIGINT)[]"
        name = f"hashdb_internal_hits_{id_type}"
        cursor.create_function(name, _hits, takes, gives, type="arrow", null_handling="special")


def _plan(database: str, schema: str, external_access: bool, format: int) -> str:
    store = literal(json.dumps([database, schema, external_access]))
    commits = f"{quoted(database)}.{quoted(schema)}.hashdb_commits"
    return f"SELECT {store} || ' ' || arg_max(token, change) AS hashdb_state FROM {commits}"


def _hits(
    states: Any, modalities: Any, vectors: Any, ks: Any, ranks: Any, filtered: Any, among: Any,
    radii: Any, exact: Any, words: Any, keywords: Any,
) -> pa.ListArray:  # fmt: skip
    """Each argument is a column. Neighbouring rows that differ only in their queries are searched as one batch."""
    vectors, among, words, start, counts, found = whole(vectors), whole(among), words.to_pylist(), 0, [], []
    kinds = zip(vectors.value_lengths().to_pylist(), (own is not None for own in words), strict=True)
    options = (column.to_pylist() for column in (states, modalities, ks, ranks, filtered, radii, exact, keywords))
    for ((width, is_text), state, modality, k, rank, is_filtered, radius, is_exact, terms), rows in groupby(
        zip(kinds, *options, strict=True)
    ):
        commit, end = _commit(state), start + sum(1 for _ in rows)
        changes = [row for row in range(start + 1, end) if among[row] != among[row - 1]] if is_filtered else []
        for first, last in pairwise([start, *changes, end]):
            allowed = among[first : first + 1].flatten().cast(commit.id_type) if is_filtered else None
            if is_text and (width is None or commit.takes_for_words(modality, width)):
                queries: Any = [*map(Words, words[first:last])]
            else:
                queries = None if width is None else _matrix(vectors[first:last])
            asked = {"k": _whole(k), "rank": rank, "radius": radius, "exact": bool(is_exact)}
            each = None if terms is None else [terms] * (last - first)
            places, hits = commit.search(modality, queries, each, allowed, asked)
            counts.append(np.bincount(places, minlength=last - first))
            found.append(hits)
        start = end
    offsets = np.cumsum(np.concatenate([[0], *counts])).astype(np.int32)
    # A copy in Arrow's own memory. Freeing Python's takes the GIL, which DuckDB 1.4 may hold while it waits for that.
    return pa.concat_arrays([pa.ListArray.from_arrays(to_arrow(offsets), pa.concat_arrays(found))])


def _commit(state: str) -> "Commit":
    store, _, token = state.rpartition(" ")
    database, schema, external_access = json.loads(store)
    with _lock:
        every = [*_registered.values()][::-1]
        for may_read in (False, True):
            for commits in every:
                if commit := commits.find(database, schema, external_access, token, may_read):
                    return commit
    raise StoreError(
        "The store has been written since this transaction began, or the connection that was given to "
        "hashdb.register is closed. End the transaction, or register again, and then repeat the statement."
    )


def _whole(k: float | None) -> float | None:
    return int(k) if k is not None and k.is_integer() else k


def _matrix(vectors: pa.ListArray) -> NDArray[np.float64]:
    values = vectors.flatten()
    if values.null_count:
        raise InputError("The query holds a NULL.")
    return to_numpy(values, np.float64).reshape(len(vectors), len(vectors[0]))


class Commit:
    """A store as one of the application's statements sees it, which is the commit whose token that has read."""

    def __init__(self, searcher: Searcher) -> None:
        self.searcher, self._view = searcher, searcher.view()
        self.token, self.id_type = self._view.catalog.commit.token, self._view.index.schema.field("id").type
        self._last_filter: tuple[pa.Array, Index] | None = None

    def takes_for_words(self, modality: str, width: int) -> bool:
        """Text that reads as a list of this many numbers, as the footnote "[1]" does."""
        own = self._view.catalog.modalities.get(modality)
        return bool(own and own.encoder and own.encoder.takes("text") and width != own.width)

    def search(self, modality: str | None, queries: Any, keywords: Any, among: pa.Array | None, options: Any) -> Found:
        """No plan needs the file, since the macro measures an exact search's distances itself."""
        if queries is None and not keywords:
            return self._described(Hits.numbered([]))
        if modality is None and queries is not None:
            raise InputError("The modality is NULL.")
        if options["exact"] and (keywords or isinstance(queries, list)):
            raise InputError("In SQL, an exact search takes a vector, and no words or keywords.")
        request = Request(modality=modality, vectors=queries, keywords=keywords, **options)
        try:
            if isinstance(queries, list):
                vectors, words = encoded(queries, str(modality), self._view.catalog, self.searcher.encoders)
                request = request.changed(vectors=vectors, words_for_pictures=words)
            # On one thread, since DuckDB shares the rows among its own.
            plan = plans.choose(self._with_terms() if keywords else self._view, request)
            plan.index = plan.index if among is None else self._among(among)
            if not request.exact:
                return self._described(rankings.best(plan, request.k))
            if not plan.request.exact:  # the macro would take the codes' distances for penalties
                raise InputError(f"exact does not apply to rank := '{plan.request.rank}', which misses nothing.")
            [query] = plans.completed(plan).queries
            each = (rankings.by_sketches(plan, query, request.k, vector) for vector in np.asarray(query.vectors))
            return self._described(Hits.numbered([*each]))
        except Damaged as error:
            self.searcher.indexer.discard(self._view.snapshot)
            self.token = ""  # so that the next statement makes the index again
            raise StoreError(f"The store's index is damaged ({error}). Repeat the statement to mend it.") from error

    def _described(self, hits: Hits) -> Found:
        ids, distances = whole(self._view.index.locate(hits.arrivals)[1]), to_arrow(hits.distances.astype(np.float64))
        columns = [ids, distances, to_arrow(hits.arrivals)]
        return hits.queries, pa.StructArray.from_arrays(columns, ["id", "distance", "arrival"])

    def _with_terms(self) -> View:
        self._view.require_text()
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
        if database not in self._cursors:
            self._cursors[database] = self._cursor.cursor().execute(f"USE {quoted(database)}.main")
        opened = Borrowed(self._cursors[database], schema, Access(read_only=True))
        if not external_access:
            opened.path = None  # and so it has no folder
        same = held and held.searcher.database.path == opened.path
        searcher = held.searcher if held and same else Searcher(opened, Indexer(opened), self.encoders)
        found = self._latest[key] = Commit(searcher)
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
