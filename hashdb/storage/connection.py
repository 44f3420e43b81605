"""The one place where a store's file is opened and closed.

Connections made with the same path share one DuckDB instance. It may be hashdb's own, or the application's.
"""

import atexit
import fcntl
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

import duckdb

from hashdb import forks
from hashdb.errors import StoreError, summary
from hashdb.interrupts import warn
from hashdb.storage import locks
from hashdb.storage.locks import POLL_SECONDS, QUIET_SECONDS, Held, PosixLock, StoreLocks
from hashdb.storage.transaction import Connection, catalog_of, with_defaults

#: The inode, size, mtime and ctime in nanoseconds of the file, and then of its log or else zeros. Empty without a file.
Stamp = tuple[int, ...]
#: Is told the stamps before and after a checkpoint, which leaves the contents as they were.
Closed = Callable[[Stamp, Stamp], None]

#: Longer saves more reopening, and keeps out for longer the programs that cannot ask, such as DuckDB's shell.
IDLE_SECONDS = 1.0
#: The name of each thread that ends a hold.
_WATCHER = "hashdb hold"

_FOREIGN_WAL = (
    "may belong to another version of the file. If you restored a backup, move that .wal away. If you want the changes "
    "in it, put back the file that it was written for."
)


@dataclass(eq=False)
class Instance:
    """DuckDB's one instance of an open file. Each call has a cursor of it, and the last one closes it unless `held`."""

    connection: Connection
    status: os.stat_result
    writable: bool
    #: It is the application's, so its settings and its checkpoints are not hashdb's to touch.
    shared: bool
    catalog: str = ""
    held: bool = False
    #: One call is writing, and will close it before it returns.
    exclusive: bool = False
    written: bool = False
    users: int = 0
    threads: list[int] = field(default_factory=list)  # of the users that have their cursors
    last_used: float = 0.0
    idle: list[Connection] = field(default_factory=list)
    closing: ExitStack = field(default_factory=ExitStack)

    @property
    def is_closing(self) -> bool:
        """It keeps out other processes' readers, which have no gate to close, and so takes no more calls."""
        return self.writable and not (self.held or self.shared)


class SharedFile:
    """All of a process's use of one file. Get it from `file_at`."""

    def __init__(self, path: Path) -> None:
        start, mark, rest = str(path).partition("?")  # DuckDB takes the rest for a URL's query
        #: `wal` is DuckDB's write-ahead log, which holds the commits that are not yet in the file.
        self.path, self.wal = path, Path(f"{start}.wal{mark}{rest}")
        self._names = str(self.path), str(self.wal)
        self.locks = StoreLocks(path)
        #: By schema, whom to tell of the checkpoint on closing.
        self.closed: dict[str, Closed] = {}
        self.reset()
        forks.reset_in_child(self)

    def reset(self) -> None:
        self.instance: Instance | None = None
        self._changed = threading.Condition()
        #: By whether to write: when the last refused try began, and who had the file.
        self._refusals = {False: (0.0, ""), True: (0.0, "")}

    @property
    def is_held(self) -> bool:
        return bool((instance := self.instance) and instance.held)

    def stamp(self) -> Stamp:
        # Every warm search pays for this, and a failed `stat` costs several times a failed `access`.
        file, wal = self._names
        try:
            return _stamp(file) + (_stamp(wal) if os.access(wal, os.F_OK) else (0, 0, 0, 0))
        except OSError:
            return ()

    @contextmanager
    def cursor(
        self, write: bool, hold: bool, threads: int | None, timeout: float, wait: bool
    ) -> Iterator[tuple[Connection, str]]:
        """And its catalog. To write, first take the turn. A write without `hold` has the file to itself."""
        may_share = hold or not write
        instance, thread = self._join_held(write) if may_share else None, threading.get_ident()
        try:
            if instance is None:
                with self.locks.gate_closed() if write else nullcontext():
                    instance = self.locks.patiently(partial(self._enter, write, hold, threads), timeout, wait)
            if write and instance.shared:
                refuse_if_inherited(self.path, self.path)
            with ExitStack() as closing:  # which rolls back
                with self._changed:
                    cursor = instance.idle.pop() if instance.idle else None
                    cursor = cursor or with_defaults(instance.connection.cursor(), instance.shared)
                closing.callback(cursor.close)
                instance.threads.append(thread)
                try:
                    yield cursor, instance.catalog
                finally:
                    instance.threads.remove(thread)
                instance.written |= write
                if may_share and not instance.shared:  # the application may change its settings meanwhile
                    instance.idle.append(cursor)
                    closing.pop_all()
        finally:
            if instance:
                with self._changed:
                    instance.users, instance.last_used = instance.users - 1, time.monotonic()
                    self._close_if_unused()

    def release(self, wait: bool = True) -> None:
        """Ends a hold. The file is closed once the calls that are using it have ended."""
        with self._changed:
            if (instance := self.instance) and not instance.exclusive:
                instance.held = False
                self._close_if_unused()
                if wait and instance.is_closing:
                    self._changed.wait_for(lambda: self.instance is not instance)

    def _join_held(self, write: bool) -> Instance | None:
        """Also for a thread that is still using the file, which could otherwise wait for itself to let go of it."""
        if (instance := self.instance) and ((nested := threading.get_ident() in instance.threads) or instance.held):
            with self._changed:
                if (nested or instance.held) and (instance.writable or not write) and self._is_current(instance):
                    instance.users += 1
                    return instance
        return None

    def _enter(self, write: bool, hold: bool, threads: int | None) -> Instance:
        """One try, which raises `Held` where waiting can help."""
        asked = time.monotonic()
        with forks.lock:  # lets the calls that a fork is waiting for be the last
            pass
        if (hold or not write) and (instance := self._join_held(write)):
            return instance
        if not write:
            self.locks.pass_gate()
        if (instance := self.instance) and instance.exclusive:  # whose checkpoint may be long
            raise Held("another thread")
        with self._changed:
            if self.instance and (write or not self._is_current(self.instance)):
                self.release(wait=False)
            self._changed.wait_for(lambda: not (self.instance and self.instance.is_closing), QUIET_SECONDS)
            if (instance := self.instance) is None:
                return self._open(write, hold, threads, asked)
            may_join = instance.shared and instance.writable if write else not instance.is_closing
            if not (may_join and self._is_current(instance)):
                raise Held("another thread")
            instance.users += 1
            return instance

    def _open(self, write: bool, hold: bool, threads: int | None, asked: float) -> Instance:
        # A failed try is slow, so one serves all the threads that were queuing when it began.
        began, holder = self._refusals[write]
        if began > asked:
            raise Held(holder)
        with ExitStack() as closing:
            marker = closing.enter_context(ExitStack())
            closing.callback(setattr, self, "instance", None)
            with forks.lock:
                closing.enter_context(forks.using(self.path, self.path))
                began = time.monotonic()
                try:
                    self.instance = instance = forks.kept_in_child(_connect(self.path, write))
                except duckdb.IOException as error:
                    if self.wal.exists():
                        raise StoreError(
                            f"Cannot open {self.path}: {summary(error)} {self.wal} {_FOREIGN_WAL}"
                        ) from error
                    raise
                except Held as held:
                    self._refusals[write] = began, str(held)
                    raise
            closing.callback(instance.connection.close)
            if write and not instance.shared:
                closing.callback(self._checkpoint, instance)
            if threads and not instance.shared:
                instance.connection.execute(f"SET threads = {threads}")
            instance.catalog = catalog_of(instance.connection)
            instance.users, instance.held = 1, hold and self.locks.mark_held(marker, write)
            instance.exclusive = instance.is_closing
            if instance.held:
                threading.Thread(target=self._watch, args=[instance], name=_WATCHER, daemon=True).start()
            instance.closing = closing.pop_all()
        return instance

    def _close_if_unused(self) -> None:
        if (instance := self.instance) and not (instance.users or instance.held):
            self._changed.notify_all()
            with instance.closing:
                while instance.idle:
                    instance.idle.pop().close()

    def _is_current(self, instance: Instance) -> bool:
        """A file that has been replaced must not take another write."""
        with suppress(OSError):
            return os.path.samestat(self.path.stat(), instance.status)
        return False

    def _checkpoint(self, instance: Instance) -> None:
        """Closing would do this too, but would say nothing if it failed, and would let others in before `closed`."""
        before, modified = self.stamp(), instance.status.st_mtime_ns
        with suppress(duckdb.Error):
            instance.connection.execute("SELECT 1")  # fails after a commit's own checkpoint has, which was reported
            try:
                instance.connection.execute("CHECKPOINT")
            except duckdb.Error as error:
                if instance.written:
                    self.warn_of_wal(error)
        if self._is_current(instance):
            # A file system with a coarse clock could otherwise hide a write from `stamp`.
            with suppress(OSError):
                if self.path.stat().st_mtime_ns <= modified:
                    os.utime(self.path, ns=(modified + 2 * 10**9,) * 2)
            if (after := self.stamp()) != before:
                for closed in list(self.closed.values()):
                    closed(before, after)

    def warn_of_wal(self, error: duckdb.Error) -> None:
        cause = " ".join(str(error).strip().split("\n\n")[0].split()).rpartition(": ")[2].strip('".')
        warn(
            f"Warning: the change has landed, but only in {self.wal}, since {self.path} could not be written "
            f"({cause}). Keep the two files together, in a copy too, until the next write has room."
        )

    def _watch(self, instance: Instance) -> None:
        while instance.held:
            time.sleep(POLL_SECONDS)
            idle = not instance.users and time.monotonic() - instance.last_used > IDLE_SECONDS
            if idle or forks.pending or self.locks.is_wanted():
                with self._changed:
                    if instance.held:
                        self.release(wait=False)


def file_at(path: Path) -> SharedFile:
    with _registry:
        return _files.get(path) or _files.setdefault(path, SharedFile(path))


def _stamp(name: str) -> Stamp:
    status = os.stat(name)  # noqa: PTH116 - `Path.stat` is slower
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _connect(path: Path, write: bool) -> Instance:
    """Only trying tells whether the application's instance can be shared, and a failed try closes the file."""
    status = path.stat()
    with _registry:
        if any(other.instance and os.path.samestat(other.instance.status, status) for other in _files.values()):
            raise Held("another thread")  # under a hard link
    theirs = locks.descriptors_of(status)
    lock = _own_lock(path, status, theirs)
    with locks.guarded(status, lock) if lock else nullcontext(), suppress(*[duckdb.Error] if lock else []):
        connection, writable = _duckdb_connect(path, write, may_be_locked=not lock)
        shared = bool(theirs) and locks.descriptors_of(status) <= theirs
        if shared or not lock:
            return Instance(connection, status, writable, shared)
        connection.close()
    raise _out_of_reach(path, "by ATTACH or under another name", "Run USE on that database, and pass")


def _duckdb_connect(path: Path, write: bool, may_be_locked: bool) -> tuple[Connection, bool]:
    # If the application has the file open for writing, the only way in for a reader is to ask for the same.
    for writable in (True,) if write else (False, True):
        try:
            with suppress(duckdb.ConnectionException):
                return duckdb.connect(path, read_only=not writable), writable
        except duckdb.CatalogException as error:  # it takes a Parquet or CSV file for a table to show in memory
            raise StoreError(f"Cannot read {path}: it is not a DuckDB file.") from error
        except duckdb.IOException as error:
            # A damaged file raises the same type, and by the time the kernel could be asked, the lock may be free.
            if not may_be_locked or "Could not set lock" not in str(error):
                raise
            holder = re.search(r"held in (.*?\(PID \d+\)|PID \d+)", str(error))
            raise Held(holder[1] if holder else "another process") from error
    if write:
        raise Held("another connection in this process")
    raise _out_of_reach(path, "with a config= of its own", "Pass")


def _out_of_reach(path: Path, how: str, verb: str) -> StoreError:
    return StoreError(
        f"This process already has {path} open {how}, and DuckDB cannot open it twice. "
        f"{verb} the connection instead of the path: hashdb.connect(connection)."
    )


def refuse_if_inherited(path: Path, name: object) -> None:
    """A child has a copy of its parent's instance, but not the lock. Writing through it would damage the file."""
    if forks.is_child and sys.platform == "linux":
        lock = locks.first_lock(locks.descriptors_of(path.stat()))
        if not (lock and lock.process == os.getpid()):
            raise forks.inherited(name)


def _own_lock(path: Path, status: os.stat_result, descriptors: set[int]) -> PosixLock | None:
    lock = locks.first_lock(descriptors)
    if lock is None or lock.process == os.getpid():
        return lock
    if not lock.exclusive:
        # The kernel names only one of the readers. If this process is one too, DuckDB objects before it tries to lock.
        with locks.guarded(status, lock):
            try:
                duckdb.connect(path).close()
            except duckdb.Error as error:
                if status.st_nlink > 1 or not isinstance(error, duckdb.IOException):
                    return lock
        fcntl.lockf(lock.descriptor, fcntl.LOCK_UN)
    return None


def _release_all() -> None:
    """A daemon thread that frees a connection while the interpreter exits aborts the process."""
    watchers = [thread for thread in threading.enumerate() if thread.name == _WATCHER]
    for file in list(_files.values()):
        file.release(wait=False)
    for thread in watchers:
        thread.join()


_files: WeakValueDictionary[Path, SharedFile] = WeakValueDictionary()
_registry = forks.freed_in_child(threading.Lock())
atexit.register(_release_all)
