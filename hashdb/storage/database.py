"""Connections and transactions. Without `hold`, a file is open only for the length of a call."""

import os
import re
import tempfile
import threading
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import duckdb

from hashdb.errors import BusyError, InputError, NoStoreError, StoreError, summary
from hashdb.forks import freed_in_child
from hashdb.landing import committing, warn
from hashdb.report import log_notes
from hashdb.storage import defaults
from hashdb.storage.copying import OLDEST_DUCKDB, copy_database
from hashdb.storage.holding import hold_of
from hashdb.storage.interrupts import interrupted, interruptible
from hashdb.storage.locks import Locks
from hashdb.storage.opening import OpenFile, borrowing, open_file, wal_of
from hashdb.storage.session import Connection, Session


class Database(ABC):
    name: str
    #: The schema that holds the store, if the caller named one.
    collection: str | None
    schema: str
    #: None for a database in memory.
    path: Path | None

    @abstractmethod
    def exists(self) -> bool: ...

    @abstractmethod
    def stamp(self) -> Hashable | None:
        """Cheap, and different after any write. None where only a query can tell."""

    @staticmethod
    def is_same_file(a: Any, b: Any) -> bool:
        """Whether two stamps are of one inode."""
        return bool(a and b and a[0][0] == b[0][0])

    @abstractmethod
    def write_lock(self, wait: bool = True) -> AbstractContextManager[Path]:
        """Keeps other writers out, but not readers. Gives a folder for work in progress."""

    def holding(self, open_once: bool) -> AbstractContextManager[bool]:
        """Under the write lock: has this thread use the held file, if there is one or it is to be opened only once.

        Gives whether it does.
        """
        return nullcontext(False)

    def release(self) -> None:  # noqa: B027 - only a file can be held
        """Lets go of a held file."""

    @abstractmethod
    def connected(self, write: bool, wait: bool = True) -> AbstractContextManager[Session]:
        """A connection outside any transaction. To write, first take `write_lock`."""

    @abstractmethod
    def for_user(self, write: bool = False) -> AbstractContextManager[Connection]:
        """For the user's own SQL, which may manage transactions itself. To write, first take `write_lock`."""

    @contextmanager
    def read(self, wait: bool = True) -> Iterator[Session]:
        with self._faults("read"), self.connected(False, wait) as db, interruptible(db.connection):
            db.run("BEGIN TRANSACTION READ ONLY")
            yield db
            db.run("ROLLBACK")

    @contextmanager
    def outside_transaction(self) -> Iterator[Session]:
        """For a statement that reads this database and writes another."""
        with self._faults("copy"), self.connected(False) as db, interruptible(db.connection):
            yield db

    @contextmanager
    def write(self, wait: bool = True) -> Iterator[Session]:
        """One transaction. Closing the connection rolls it back unless it was committed."""
        is_new = not self.exists()
        with self._faults("write"), self.connected(True, wait) as db:
            db.run("BEGIN TRANSACTION")
            yield db
            with nullcontext() if is_new else committing():  # a new file lands when it is moved into place
                try:
                    db.run("COMMIT")
                except duckdb.Error as error:
                    if is_new or "COMMIT succeeded" not in str(error):
                        raise
                    self._warn_of_wal(error)

    def _warn_of_wal(self, error: duckdb.Error) -> None:
        cause = " ".join(str(error).strip().split("\n\n")[0].split()).rpartition(": ")[2].strip('".')
        warn(
            f"Warning: the change has landed, but only in {self.path and wal_of(self.path)}, since {self.name} could "
            f"not be written ({cause}). Keep the two files together, in a copy too, until the next write has room."
        )

    @contextmanager
    def _faults(self, verb: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if interrupted(error):
                raise KeyboardInterrupt from None
            if isinstance(error, OSError):
                raise StoreError(f"Cannot {verb} {self.name}: {error.strerror or error}.") from error
            if isinstance(error, duckdb.Error):
                raise StoreError(f"Cannot {verb} {self.name}: {self._problem(error)}") from error
            raise

    def _problem(self, error: duckdb.Error) -> str:
        # DuckDB takes the name of a Parquet or CSV file as a request for a database in memory.
        if "in-memory database" in str(error):
            return "it is not a DuckDB file."
        if self.path and re.search("WAL checkpoint iteration|WAL does not match database file", str(error)):
            return (
                f"{wal_of(self.path)} belongs to another version of the file. If you restored a backup, move that "
                ".wal away. If you want the changes in it, put back the file that it was written for."
            )
        return summary(error)


class File(Database):
    def __init__(
        self,
        path: str | os.PathLike[str],
        collection: str | None,
        threads: int | None,
        timeout: float,
        hold: bool = False,
    ) -> None:
        self.name, self.collection, self.schema = os.fspath(path), collection, collection or "main"
        self.path = self._path = Path(path).expanduser().resolve()
        self._files = (str(self._path), str(wal_of(self._path)))
        self._locks = Locks(self._path)
        self._threads, self._timeout = threads, timeout
        self._hold, self._holds = hold_of(self._path), hold
        #: The thread that is making a small write through the held file.
        self._small_writer: int | None = None

    def exists(self) -> bool:
        with self._faults("read"):
            return self._path.exists() and self._path.stat().st_size > 0

    def check_not_emptied(self, read_only: bool) -> None:
        """A file of 0 bytes may be fresh from `mkstemp`, or all that a failed copy left of a store."""
        if not self.exists() and self._path.is_file():
            problem = f"{self.name} has 0 bytes, so there is no store in it. If there was one, restore a backup."
            if (wal := wal_of(self._path)).exists():
                raise StoreError(f"{problem} To start a new one, first move {wal} away.")
            if read_only:
                raise NoStoreError(problem)
            log_notes([f"Warning: {problem}"])

    def stamp(self) -> Hashable:
        # Every warm search pays for this, and a failed `stat` costs several times a failed `access`.
        file, wal = self._files
        try:
            return (_stamp(file), _stamp(wal)) if os.access(wal, os.F_OK) else (_stamp(file),)
        except OSError:
            return ()

    @contextmanager
    def write_lock(self, wait: bool = True) -> Iterator[Path]:
        if "?" in str(self._path.parent):
            raise StoreError(f"DuckDB cannot write in {self._path.parent}, whose path has a ?. Rename the folder.")
        if not (queue := self._hold.writers).acquire(timeout=min(self._timeout * wait, threading.TIMEOUT_MAX)):
            raise BusyError(f"Gave up after {self._timeout:g} s: {self._path} is being written by another thread.")
        try:
            self._hold.let_askers_in()
            patiently = partial(self._hold.patiently, timeout=self._timeout * wait, wait=True)
            with self._faults("write"), self._locks.staging(patiently) as folder:
                yield folder
        finally:
            queue.release()

    @contextmanager
    def holding(self, open_once: bool) -> Iterator[bool]:
        was_open, holds = self._hold.is_open, (self._holds or open_once) and self.exists()
        self._small_writer = threading.get_ident() if holds else None
        try:
            yield holds
        finally:
            self._small_writer = None
            if holds and not (self._holds or was_open):
                self._hold.release()

    def release(self) -> None:
        if self._holds:
            self._hold.release()

    @contextmanager
    def connected(self, write: bool, wait: bool = True) -> Iterator[Session]:
        small = self._small_writer == threading.get_ident()
        if small or not write:
            opening = partial(self._open, write=small, wait=wait) if small or self._holds else None
            with self._hold.session(small, opening, self._session) as held:
                if held:
                    yield held if held.schema == self.schema else replace(held, schema=self.schema)
                    return
        if write and not self.exists():
            with self._created() as connection:
                yield self._session(self._limited(connection))
        else:
            with ExitStack() as closing:
                yield self._session(self._open(closing, write, wait).connection)

    def rewrite(self) -> None:
        """Under the write lock: replaces the file by a copy of what is live in it."""
        draft = self._draft()
        with self._faults("compact"), ExitStack() as closing:
            if (opened := self._open(closing, True, True)).shared:
                raise StoreError(f"compact replaces {self.name}, so first close this process's connections to it.")
            db = self._session(opened.connection)
            db.run("CHECKPOINT")  # so that no log of the old file is left beside the new one
            copy_database(db, draft, self._path)
            draft.replace(self._path)

    @contextmanager
    def for_user(self, write: bool = False) -> Iterator[Connection]:
        with self._faults("open"), self.connected(True) if write else self.read() as db:
            with db.in_use() as connection, interruptible(connection):
                yield connection
            if write:
                with suppress(duckdb.TransactionException):
                    connection.execute("ROLLBACK")
                    raise InputError("The transaction was left open, so it was rolled back. End it with COMMIT.")

    @contextmanager
    def _created(self) -> Iterator[Connection]:
        """A new file is written aside and then moved into place, so it is never seen half made."""
        draft = self._draft()
        with duckdb.connect(draft, config={"storage_compatibility_version": OLDEST_DUCKDB}) as connection:
            yield connection
            connection.execute("CHECKPOINT")
        Path(self._files[1]).unlink(missing_ok=True)
        with committing():
            draft.replace(self._path)

    def _draft(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._locks.folder / "work"), self._path.name)

    def _open(self, closing: ExitStack, write: bool, wait: bool) -> OpenFile:
        """Until `closing` closes."""

        def attempt() -> OpenFile:
            if write:
                self._hold.release()
            else:
                self._locks.pass_gate()
            return open_file(self._path, write)

        with self._locks.gate_closed() if write else nullcontext():
            before = self._path.stat().st_mtime_ns
            opened = self._hold.patiently(attempt, self._timeout, wait)
        if write:
            closing.callback(self._show_change, before)
        closing.enter_context(opened)
        if not opened.shared:
            self._limited(opened.connection)
            if write:
                closing.push(partial(self._checkpoint, opened.connection))
        return opened

    def _show_change(self, before: int) -> None:
        """A file system with a coarse clock could otherwise hide a write from `stamp`."""
        with suppress(OSError):
            if self._path.stat().st_mtime_ns <= before:
                os.utime(self._path, ns=(before + 2 * 10**9,) * 2)

    def _checkpoint(self, connection: Connection, failure: object, *_: object) -> None:
        """Closing would do this too, but would say nothing if it failed."""
        try:
            if failure is None:
                connection.execute("CHECKPOINT")
        except duckdb.Error as error:
            if interrupted(error):
                raise
            if "invalidated" not in str(error):  # by a checkpoint in the commit, which has been reported
                self._warn_of_wal(error)

    def _limited(self, connection: Connection) -> Connection:
        return connection.execute(f"SET threads = {self._threads}") if self._threads else connection

    def _session(self, connection: Connection) -> Session:
        defaults.restore(connection)
        [(catalog,)] = connection.execute("SELECT current_database()").fetchall()
        return Session(connection, catalog, self.schema, starts_in="main")


def _stamp(name: str) -> tuple[int, ...]:
    status = os.stat(name)  # noqa: PTH116 - `Path.stat` is slower
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Borrowed(Database):
    """The application's own connection. Each call gets a cursor, so the application's transaction is left alone."""

    def __init__(self, connection: Connection, collection: str | None) -> None:
        self.name, self.collection = "the connection", collection
        with self._faults("use"), borrowing(connection, self.name):
            [(catalog, schema)] = connection.execute("SELECT current_database(), current_schema()").fetchall()
            files = dict(connection.execute("SELECT database_name, path FROM duckdb_databases()").fetchall())
        self.path = Path(files[catalog]).resolve() if files[catalog] and Path(files[catalog]).is_file() else None
        self.name = f"the database {catalog}"
        self.schema = collection or schema
        self._own = Session(connection, catalog, self.schema)
        self._writer, self._user = freed_in_child(threading.Lock()), freed_in_child(threading.RLock())

    def exists(self) -> bool:
        return True

    def stamp(self) -> None:
        return None

    @contextmanager
    def write_lock(self, wait: bool = True) -> Iterator[Path]:
        with self._faults("write"), self._writer, tempfile.TemporaryDirectory(prefix="hashdb-") as folder:
            yield Path(folder)

    @contextmanager
    def connected(self, write: bool, wait: bool = True) -> Iterator[Session]:
        with self._borrowing(write):
            with self._user:
                cursor = self._own.connection.cursor()
            with cursor:
                defaults.restore(cursor)
                yield replace(self._own, connection=cursor)

    @contextmanager
    def for_user(self, write: bool = False) -> Iterator[Connection]:
        """The connection itself, since only it sees the application's temporary tables."""
        using = self._own.in_use() if self.collection else nullcontext(self._own.connection)
        with self._faults("use"), self._borrowing(write), self._user, using as connection, interruptible(connection):
            yield connection

    def _borrowing(self, write: bool) -> AbstractContextManager[None]:
        return borrowing(self._own.connection, self.name, self.path if write else None)
