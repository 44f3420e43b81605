"""Who has a file open in this process, and the only place where an existing store's file is opened.

Connections made with the same path share one DuckDB instance. It may be hashdb's own, or the application's.
"""

import os
import re
import threading
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import duckdb

from hashdb.errors import StoreError
from hashdb.storage import descriptors
from hashdb.storage.locks import Held
from hashdb.storage.session import Connection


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
            _ours.remove(self)


_opening = threading.Lock()
_ours: list[OpenFile] = []


def wal_of(path: Path) -> Path:
    """DuckDB's write-ahead log, which holds the commits that are not yet in the file."""
    start, mark, rest = str(path).partition("?")  # DuckDB takes the rest for a URL's query
    return Path(f"{start}.wal{mark}{rest}")


def open_file(path: Path, write: bool) -> OpenFile:
    """Raises `Held` where waiting can help."""
    with _opening:
        status = path.stat()
        ours = [other for other in _ours.copy() if other.path == path or os.path.samestat(other.status, status)]
        if any(other.path != path or other.writing for other in ours):
            raise Held("another thread")
        connection, shared = (_connect(path, write), ours[0].shared) if ours else _connect_first(path, status, write)
        _ours.append(opened := OpenFile(connection, path, status, write, shared))
        return opened


def _connect_first(path: Path, status: os.stat_result, write: bool) -> tuple[Connection, bool]:
    """Only trying tells whether the application's instance can be shared, and a failed try closes the file."""
    theirs = descriptors.of(status)
    lock = descriptors.locked(theirs)
    with descriptors.lock_kept(status, *lock) if lock else nullcontext():
        with suppress(*[duckdb.Error] if lock else []):
            connection = _connect(path, write, may_be_locked=not lock)
            shared = bool(theirs) and descriptors.of(status) <= theirs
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
