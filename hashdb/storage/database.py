"""Connections and transactions. A file is held only for the length of a call, so other processes get their turn."""

import os
import re
import tempfile
import threading
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import duckdb

from hashdb.errors import InputError, NoStoreError, StoreError, summary
from hashdb.forks import freed_in_child
from hashdb.landing import committing, warn
from hashdb.report import log_notes
from hashdb.storage import defaults
from hashdb.storage.interrupts import interrupted, interruptible
from hashdb.storage.locks import Locks, retry
from hashdb.storage.opening import OpenFile, borrowing, open_file, wal_of
from hashdb.storage.session import Connection, Session, quoted

#: New files are written in the format of this DuckDB release, which later writes keep.
OLDEST_DUCKDB = "v1.4.0"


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

    @abstractmethod
    def write_lock(self, wait: bool = True) -> AbstractContextManager[Path]:
        """Keeps other writers out, but not readers. Gives a folder for work in progress."""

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
        self, path: str | os.PathLike[str], collection: str | None, threads: int | None, timeout: float
    ) -> None:
        self.name, self.collection, self.schema = os.fspath(path), collection, collection or "main"
        self.path = self._path = Path(path).expanduser().resolve()
        self._files = (str(self._path), str(wal_of(self._path)))
        self._locks = Locks(self._path)
        self._threads, self._timeout = threads, timeout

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
        try:
            found = [os.stat(name) for name in self._files[: 1 + os.access(self._files[1], os.F_OK)]]  # noqa: PTH116
        except OSError:
            return ()
        return tuple((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in found)

    @contextmanager
    def write_lock(self, wait: bool = True) -> Iterator[Path]:
        if "?" in str(self._path.parent):
            raise StoreError(f"DuckDB cannot write in {self._path.parent}, whose path has a ?. Rename the folder.")
        with self._faults("write"), self._locks.staging(self._timeout if wait else 0) as folder:
            yield folder

    @contextmanager
    def connected(self, write: bool, wait: bool = True) -> Iterator[Session]:
        timeout = self._timeout if wait else 0
        if not write:
            with retry(self._open_to_read, self._path, timeout) as opened:
                yield self._session(opened.connection, opened.shared)
        elif not self.exists():
            with self._created() as connection:
                yield self._session(connection, shared=False)
        else:
            with self._locks.gate_closed():
                before = self._path.stat().st_mtime_ns
                with retry(partial(open_file, self._path, write=True), self._path, timeout) as opened:
                    yield (db := self._session(opened.connection, opened.shared))
                    if not opened.shared:
                        self._checkpoint(db)
                # A file system with a coarse clock could otherwise hide this write from `stamp`.
                if self._path.stat().st_mtime_ns <= before:
                    with suppress(OSError):
                        os.utime(self._path, ns=(before + 2 * 10**9,) * 2)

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
        draft = Path(tempfile.mkdtemp(dir=self._locks.folder / "work"), self._path.name)
        with duckdb.connect(draft, config={"storage_compatibility_version": OLDEST_DUCKDB}) as connection:
            yield connection
            connection.execute("CHECKPOINT")
        Path(self._files[1]).unlink(missing_ok=True)
        with committing():
            draft.replace(self._path)

    def _checkpoint(self, db: Session) -> None:
        """Closing would do this too, but would say nothing if it failed."""
        try:
            db.run(f"CHECKPOINT {quoted(db.catalog)}")
        except duckdb.Error as error:
            if interrupted(error):
                raise
            if "invalidated" not in str(error):  # by a checkpoint in the commit, which has been reported
                self._warn_of_wal(error)

    def _session(self, connection: Connection, shared: bool) -> Session:
        defaults.restore(connection)
        if self._threads and not shared:
            connection.execute(f"SET threads = {self._threads}")
        [(catalog,)] = connection.execute("SELECT current_database()").fetchall()
        return Session(connection, catalog, self.schema)

    def _open_to_read(self) -> OpenFile:
        self._locks.pass_gate()
        return open_file(self._path, write=False)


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
