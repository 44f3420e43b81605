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

from hashdb.arrays import to_arrow, to_numpy, whole
from hashdb.errors import InputError, StoreError, summary
from hashdb.forks import freed_in_child
from hashdb.schema import Words
from hashdb.search.query_vectors import own_encoders
from hashdb.search.statements import Commit, Commits
from hashdb.storage.transaction import Connection, literal, quoted

PLAN = "hashdb_nearest (LOAD the hashdb extension, or call hashdb.register)"

_registered: WeakKeyDictionary[Connection, Commits] = WeakKeyDictionary()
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
    kinds = [
        "vectors" if valid else None if own is None else "words"
        for valid, own in zip(vectors.is_valid().to_pylist(), words, strict=True)
    ]
    options = (column.to_pylist() for column in (states, modalities, ks, ranks, filtered, radii, exact, keywords))
    for (kind, state, modality, k, rank, is_filtered, radius, is_exact, terms), rows in groupby(
        zip(kinds, *options, strict=True)
    ):
        commit, end = _commit(state), start + sum(1 for _ in rows)
        changes = [row for row in range(start + 1, end) if among[row] != among[row - 1]] if is_filtered else []
        for first, last in pairwise([start, *changes, end]):
            allowed = among[first : first + 1].flatten().cast(commit.id_type) if is_filtered else None
            queries = (
                _matrix(vectors[first:last])
                if kind == "vectors"
                else [*map(Words, words[first:last])]
                if kind
                else None
            )
            asked = {"k": _whole(k), "rank": rank, "radius": radius, "exact": bool(is_exact)}
            places, hits = commit.search(modality, queries, terms and [terms] * (last - first), allowed, asked)
            counts.append(np.bincount(places, minlength=last - first))
            found.append(hits)
        start = end
    offsets = np.cumsum(np.concatenate([[0], *counts])).astype(np.int32)
    # A copy in Arrow's own memory. Freeing Python's takes the GIL, which DuckDB 1.4 may hold while it waits for that.
    return pa.concat_arrays([pa.ListArray.from_arrays(to_arrow(offsets), pa.concat_arrays(found))])


def _commit(state: str) -> Commit:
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
    if len(widths := vectors.value_lengths().unique()) > 1:
        raise InputError(
            f"The queries must all have their modality's width, but have {widths[0]} and {widths[1]} values."
        )
    return to_numpy(values, np.float64).reshape(len(vectors), widths[0].as_py())
