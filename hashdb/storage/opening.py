"""Who has a file open in this process, and the only place where an existing store's file is opened.

Connections made with the same path share one DuckDB instance. It may be hashdb's own, or the application's.
"""

import math
import os
import re
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import duckdb

from hashdb.errors import StoreError
from hashdb.storage import descriptors
from hashdb.storage.locks import POLL_SECONDS, Held
from hashdb.storage.transaction import Connection

#: A fork waits this long for calls to end, since the child cannot use a database that one of them had open.
FORK_WAIT_SECONDS = 1.0


@dataclass(eq=False)
class OpenFile:
    connection: Connection
    path: Path
    status: os.stat_result
    writing: bool
    #: The instance is the application's, so its settings and its checkpoints are not hashdb's to touch.
    shared: bool

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self.connection.close()
        finally:
            _ours.discard(self)


_opening = threading.Lock()
_ours: set[OpenFile] = set()
#: By path and whether to write: when the last refused try began, and who had the file.
_refusals: dict[tuple[Path, bool], tuple[float, str]] = {}
#: One entry for each call that is using an application's connection.
_borrowed: dict[object, Connection] = {}
#: None, except in a forked child: the files and connections that were in use at the fork.
_torn: set[Path | Connection] | None = None


def wal_of(path: Path) -> Path:
    """DuckDB's write-ahead log, which holds the commits that are not yet in the file."""
    start, mark, rest = str(path).partition("?")  # DuckDB takes the rest for a URL's query
    return Path(f"{start}.wal{mark}{rest}")


def open_file(path: Path, write: bool) -> OpenFile:
    """Raises `Held` where waiting can help."""
    asked = time.monotonic()
    with _opening:
        _refuse_if_torn(path, str(path))
        # A failed try is slow, so one serves all the threads that were queuing when it began.
        began, holder = _refusals.get((path, write), (-math.inf, ""))
        if began > asked:
            raise Held(holder)
        status = path.stat()
        ours = [other for other in _ours.copy() if other.path == path or os.path.samestat(other.status, status)]
        if any(other.path != path or other.writing or (write and not other.shared) for other in ours):
            raise Held("another thread")
        began = time.monotonic()
        try:
            connection, shared = (
                (_connect(path, write), ours[0].shared) if ours else _connect_first(path, status, write)
            )
        except Held as held:
            _refusals[path, write] = began, str(held)
            raise
        _ours.add(opened := OpenFile(connection, path, status, write, shared))
        return opened


def _connect_first(path: Path, status: os.stat_result, write: bool) -> tuple[Connection, bool]:
    """Only trying tells whether the application's instance can be shared, and a failed try closes the file."""
    theirs = descriptors.of(status)
    lock = descriptors.locked(theirs)
    with descriptors.lock_kept(status, *lock) if lock else nullcontext():
        with suppress(*[duckdb.Error] if lock else []):
            connection = _connect(path, write, may_be_locked=not lock)
            shared = bool(theirs) and descriptors.of(status) <= theirs
            if shared and write and not lock and _is_inherited(path):
                connection.close()
                raise _forked(str(path))
            if shared or not lock:
                return connection, shared
            connection.close()
        raise _out_of_reach(path, "by ATTACH or under another name", "Run USE on that database, and pass")


def _connect(path: Path, write: bool, may_be_locked: bool = True) -> Connection:
    # If the application has the file open for writing, the only way in for a reader is to ask for the same.
    for read_only in (False,) if write else (True, False):
        try:
            with suppress(duckdb.ConnectionException):
                return duckdb.connect(path, read_only=read_only)
        except duckdb.IOException as error:
            if not may_be_locked or "Could not set lock" not in str(error):
                raise
            holder = re.search(r"held in (.*?\(PID \d+\))|held in (PID \d+)", str(error))
            raise Held(holder[1] or holder[2] if holder else "another process") from error
    if write:
        raise Held("another connection in this process")
    raise _out_of_reach(path, "with a config= of its own", "Pass")


def _out_of_reach(path: Path, how: str, verb: str) -> StoreError:
    return StoreError(
        f"This process already has {path} open {how}, and DuckDB cannot open it twice. "
        f"{verb} the connection instead of the path: hashdb.connect(connection)."
    )


@contextmanager
def borrowing(connection: Connection, name: str, written: Path | None = None) -> Iterator[None]:
    """Goes around each use of an application's connection. `written` is its file, if the call may change that."""
    _refuse_if_torn(connection, name)
    if written and _is_inherited(written):
        raise _forked(name)
    _borrowed[call := object()] = connection
    try:
        yield
    finally:
        _borrowed.pop(call, None)


def _refuse_if_torn(database: Path | Connection, name: str) -> None:
    if _torn and database in _torn:
        raise _forked(name)


def _is_inherited(path: Path) -> bool:
    """A child has a copy of its parent's instance, but not the lock. Writing through it would damage the file."""
    return _torn is not None and sys.platform == "linux" and not descriptors.locked(descriptors.of(path.stat()))


def _forked(name: str) -> StoreError:
    return StoreError(
        f"This process was forked while its parent had {name} open, and DuckDB cannot go on from there. "
        'Start it with the "spawn" or "forkserver" method, or fork while the database is not in use.'
    )


def _before_fork() -> None:
    _opening.acquire()
    deadline = time.monotonic() + FORK_WAIT_SECONDS
    while (_ours or _borrowed) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)


def _in_child() -> None:
    global _opening, _torn
    _opening, _torn = threading.Lock(), {*(_torn or ()), *(opened.path for opened in _ours), *_borrowed.values()}
    _ours.clear()
    _borrowed.clear()


os.register_at_fork(before=_before_fork, after_in_parent=lambda: _opening.release(), after_in_child=_in_child)
