"""Connections and transactions. Without `hold`, a file is open only for the length of a call."""

import os
import re
import sys
import tempfile
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import duckdb

from hashdb.errors import BusyError, InputError, Message, NoStoreError, Option, StoreError, summary
from hashdb.forks import freed_in_child
from hashdb.landing import committing, warn
from hashdb.report import log_notes
from hashdb.settings import DEFAULT_TIMEOUT
from hashdb.storage import catalog, defaults, migrate
from hashdb.storage.catalog import Catalog
from hashdb.storage.copying import OLDEST_DUCKDB, copy_database
from hashdb.storage.holding import hold_of
from hashdb.storage.interrupts import interrupted, interruptible
from hashdb.storage.locks import Locks
from hashdb.storage.opening import OpenFile, borrowing, open_file, wal_of
from hashdb.storage.transaction import Connection, Transaction

#: The inode, size, mtime and ctime in nanoseconds of the file, and then of its log or else zeros. Empty without a file.
Stamp = tuple[int, ...]
#: Is told the stamps before and after a checkpoint, which leaves the contents as they were.
Closed = Callable[[Stamp, Stamp], None]


@dataclass
class PendingCommit:
    db: Transaction
    #: Its number among the store's commits.
    change: int
    #: For the writer to keep true, but for its `commit`. Afterwards, it is the catalog as committed.
    catalog: Catalog | None
    next_id: int

    def reload(self) -> None:
        """For a change that is easier read back than kept track of."""
        self.catalog = None


@dataclass(frozen=True)
class Access:
    """How a store was opened."""

    read_only: bool = False
    threads: int | None = None
    timeout: float = DEFAULT_TIMEOUT
    hold: bool = False


class Database(ABC):
    """One collection of one DuckDB database. Every call reaches the store through one."""

    name: str
    #: The schema that holds the store, if the caller named one.
    collection: str | None
    schema: str
    #: None for a database in memory.
    path: Path | None

    def __init__(self, access: Access) -> None:
        self.read_only, self.threads, self.timeout = access.read_only, access.threads, access.timeout
        #: The settings given to `connect`.
        self.asked: Mapping[str, object] = {}
        #: By modality, the functions and model objects that this process has been given as encoders.
        self.encoders: dict[str, Any] = {}
        self.around_commit: Any = nullcontext
        #: How many writes this object has made. A search must never miss one of its own store's.
        self.writes = 0
        #: Goes up whenever a writer finds that the store is not as this object left it.
        self.surprises = 0
        self._left: tuple[Stamp | None, Catalog | None] = None, None
        self._held = False
        #: By schema. Those that have one file open share it.
        self._closed: dict[str, Closed] = {}

    @abstractmethod
    def exists(self) -> bool: ...

    @abstractmethod
    def stamp(self) -> Stamp | None:
        """Cheap, and different after any write. None where only a query can tell."""

    @staticmethod
    def is_same_file(a: Any, b: Any) -> bool:
        """Whether two stamps are of one inode."""
        return bool(a and b and a[0] == b[0])

    @abstractmethod
    def _writers_turn(self, wait: bool = True) -> AbstractContextManager[Path]:
        """Keeps other writers out, but not readers. Gives a folder for work in progress."""

    def _holding(self, open_once: bool) -> AbstractContextManager[bool]:
        """Under the write lock: has this thread use the held file, if there is one or it is to be opened only once.

        Gives whether it does.
        """
        return nullcontext(False)

    def release(self) -> None:  # noqa: B027 - only a file can be held
        """Lets go of a held file."""

    @abstractmethod
    def _connected(self, write: bool, wait: bool = True) -> AbstractContextManager[Transaction]:
        """A connection outside any transaction. To write, first take `write_lock`."""

    @abstractmethod
    def for_user(self, write: bool = False) -> AbstractContextManager[Connection]:
        """For the user's own SQL, which may manage transactions itself. To write, first take `write_lock`."""

    @contextmanager
    def read(self, wait: bool = True) -> Iterator[Transaction]:
        """A transaction in which nothing has been read yet."""
        if not self.exists():
            raise self.missing()
        with self._faults("read"), self._connected(False, wait) as db, interruptible(db.connection):
            db.run("BEGIN TRANSACTION READ ONLY")
            yield db
            db.run("ROLLBACK")

    @contextmanager
    def outside_transaction(self) -> Iterator[Transaction]:
        """For a statement that reads this database and writes another."""
        with self._faults("copy"), self._connected(False) as db, interruptible(db.connection):
            yield db

    @contextmanager
    def _write(self, wait: bool = True) -> Iterator[Transaction]:
        """One transaction. Closing the connection rolls it back unless it was committed."""
        is_new = not self.exists()
        with self._faults("write"), self._connected(True, wait) as db:
            db.run("BEGIN TRANSACTION")
            yield db
            with nullcontext() if is_new else committing():  # a new file lands when it is moved into place
                try:
                    db.run("COMMIT")
                except duckdb.Error as error:
                    if is_new or "COMMIT succeeded" not in str(error):
                        raise
                    self._warn_of_wal(error)

    @cached_property
    def cores(self) -> int:
        return self.threads or (
            len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        )

    def limit_blas(self) -> AbstractContextManager[Any]:
        if self.threads is None:
            return nullcontext()
        limit: AbstractContextManager[Any] = _thread_pools(len(sys.modules)).limit(limits=self.threads)
        return limit

    def missing(self, db: Transaction | None = None) -> NoStoreError:
        name, others = self.name, migrate.collections(db) if db else []
        cure = Message("choose another ", Option("database"), ".")
        if db and others:
            name = f"the collection {db.schema!r} of {name}"
            cure = Message("choose another with ", Option("collection"), f". It has {', '.join(others)}.")
        error = NoStoreError(f"There is no store in {name}. Ingest a chunk to create one, or ", cure)
        error.collections = others
        return error

    @contextmanager
    def stamped(self, wait: bool = True) -> Iterator[tuple[Transaction, Stamp | None]]:
        """With the stamp of the file that it reads, or None if that changed while it was being opened."""
        before = self.stamp()
        with self.read(wait) as db:
            yield db, before if before == self.stamp() else None

    def format(self, db: Transaction) -> int:
        return migrate.stored_format(db, self.name)

    def catalog(self, db: Transaction, stamp: Stamp | None = None) -> Catalog:
        """Given the `stamp` of the file that `db` reads, it need not read back this object's own last write."""
        left_at, left = self._left
        if left and stamp and stamp == left_at:
            return left
        if not (number := self.format(db)):
            raise self.missing(db)
        return catalog.load(db, number)

    @contextmanager
    def reading(self) -> Iterator[tuple[Transaction, Catalog]]:
        with self.read() as db:
            yield db, self.catalog(db)

    def refuse_if_read_only(self) -> None:
        if self.read_only:
            raise StoreError(f"{self.name} was opened with read_only=True. Open it without that to change it.")

    @contextmanager
    def write_lock(
        self, wait: bool = True, small: bool = False, open_once: bool = False, closed: Closed | None = None
    ) -> Iterator[Path]:
        """Waits for other writers. Gives a folder in which to prepare a change.

        A `small` one goes through the held file. With `open_once`, the file is held at least until it ends.
        `closed` is called as the file is closed, in this call or later and in any thread, while other processes are
        still kept out. It must not use the database, or raise.
        """
        self.refuse_if_read_only()
        with self._writers_turn(wait) as folder:
            if closed:
                self._closed[self.schema] = closed
            try:
                with self._holding(open_once) if small else nullcontext(False) as self._held:
                    yield folder
                    known = self._left[0] == self.stamp()
                if known:  # closing the file has changed its stamp
                    self._note(self._left[1])
            finally:
                self.writes += 1

    def to_write(self) -> Catalog | None:
        """Under the write lock: the store, if there is one. The file is read only if it has changed."""
        (stamp, left), stored = self._left, None
        if left and stamp and stamp == self.stamp():
            return left
        stamp = None
        if self.exists():
            with self.stamped() as (db, stamp):
                stored = catalog.load(db, number) if (number := self.format(db)) else None
        self.surprises += (stored and stored.commit) != (left and left.commit)
        self._left = stamp, stored
        return stored

    def check_unchanged(self, db: Transaction, read: Catalog | None) -> int:
        """Gives the format. Under the write lock, only replacing the file can change the store."""
        if read and self._left[1] is read and self._left[0] and self._left[0] == self.stamp():
            return read.format
        number = self.format(db)
        if (catalog.last_commit(db, number)[0] if number else None) != (read and read.commit):
            raise StoreError(f"{self.name} was replaced during this call, so nothing was written.")
        return number

    @contextmanager
    def commit(self, read: Catalog | None) -> Iterator[PendingCommit]:
        """The transaction of every change, in the current format. `read` is what the change was prepared against."""
        with self.around_commit() as about_to_commit:
            with self._write() as db:
                self._upgrade(db, number := self.check_unchanged(db, read))
                current = read if number == len(migrate.scripts()) else None
                yield (
                    this := PendingCommit(
                        db, read.commit.change + 1 if read else 1, current, read.next_id if read else 0
                    )
                )
                commit = catalog.add_commit(db, this.change, this.next_id)
                new = this.catalog or catalog.load(db, len(migrate.scripts()))
                new = replace(new, commit=commit, next_id=this.next_id)
                if about_to_commit:
                    about_to_commit(new, current if self._held else None)
            this.catalog = new
            self._note(new)

    def _note(self, left: Catalog | None) -> None:
        """Only a file that is still the one that was read is sure to be as this object left it."""
        same = self.is_same_file(self._left[0], stamp := self.stamp())
        self._left = stamp if same else None, left

    def upgrade_if_free(self) -> None:
        """An older store that cannot be written just now is still read as it is, and its next commit upgrades it."""
        with suppress(StoreError), self.write_lock(wait=False), self._write(wait=False) as db:
            self._upgrade(db, self.format(db))

    def _upgrade(self, db: Transaction, number: int) -> None:
        if 0 < number < len(migrate.scripts()):
            stored = catalog.load(db, number)
            migrate.upgrade(db, number, stored.settings, stored.id_type)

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
    def __init__(self, path: str | os.PathLike[str], collection: str | None, access: Access) -> None:
        super().__init__(access)
        self.name, self.collection, self.schema = os.fspath(path), collection, collection or "main"
        self.path = self._path = Path(path).expanduser().resolve()
        self._files = (str(self._path), str(wal_of(self._path)))
        self._locks = Locks(self._path)
        self._hold, self._holds = hold_of(self._path), access.hold
        self._closed = self._hold.closed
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

    def stamp(self) -> Stamp:
        # Every warm search pays for this, and a failed `stat` costs several times a failed `access`.
        file, wal = self._files
        try:
            return _stamp(file) + (_stamp(wal) if os.access(wal, os.F_OK) else (0, 0, 0, 0))
        except OSError:
            return ()

    @contextmanager
    def _writers_turn(self, wait: bool = True) -> Iterator[Path]:
        if "?" in str(self._path.parent):
            raise StoreError(f"DuckDB cannot write in {self._path.parent}, whose path has a ?. Rename the folder.")
        if not (queue := self._hold.writers).acquire(timeout=min(self.timeout * wait, threading.TIMEOUT_MAX)):
            raise BusyError(f"Gave up after {self.timeout:g} s: {self._path} is being written by another thread.")
        try:
            self._hold.let_askers_in()
            patiently = partial(self._hold.patiently, timeout=self.timeout * wait, wait=True)
            with self._faults("write"), self._locks.staging(patiently) as folder:
                yield folder
        finally:
            queue.release()

    @contextmanager
    def _holding(self, open_once: bool) -> Iterator[bool]:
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
    def _connected(self, write: bool, wait: bool = True) -> Iterator[Transaction]:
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
        with self._faults("open"), self._connected(True) if write else self.read() as db:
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
            opened = self._hold.patiently(attempt, self.timeout, wait)
        closing.enter_context(opened)
        if write and opened.shared:
            closing.callback(self._show_change, before)
        if not opened.shared:
            self._limited(opened.connection)
            if write:
                closing.push(partial(self._checkpoint, opened.connection, before))
        return opened

    def _show_change(self, before: int) -> None:
        """A file system with a coarse clock could otherwise hide a write from `stamp`."""
        with suppress(OSError):
            if self._path.stat().st_mtime_ns <= before:
                os.utime(self._path, ns=(before + 2 * 10**9,) * 2)

    def _checkpoint(self, connection: Connection, modified: int, failure: object, *_: object) -> None:
        """Closing would do this too, but would say nothing if it failed."""
        before = self.stamp()
        try:
            if failure is None:
                connection.execute("CHECKPOINT")
        except duckdb.Error as error:
            if interrupted(error):
                raise
            if "invalidated" not in str(error):  # by a checkpoint in the commit, which has been reported
                self._warn_of_wal(error)
        self._show_change(modified)
        if (after := self.stamp()) != before and self.is_same_file(before, after):
            for closed in list(self._closed.values()):
                closed(before, after)

    def _limited(self, connection: Connection) -> Connection:
        return connection.execute(f"SET threads = {self.threads}") if self.threads else connection

    def _session(self, connection: Connection) -> Transaction:
        defaults.restore(connection)
        [(name,)] = connection.execute("SELECT current_database()").fetchall()
        return Transaction(connection, name, self.schema, starts_in="main")


def _stamp(name: str) -> tuple[int, ...]:
    status = os.stat(name)  # noqa: PTH116 - `Path.stat` is slower
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Borrowed(Database):
    """The application's own connection. Each call gets a cursor, so the application's transaction is left alone."""

    def __init__(self, connection: Connection, collection: str | None, access: Access) -> None:
        super().__init__(access)
        self.name, self.collection = "the connection", collection
        with self._faults("use"), borrowing(connection, self.name):
            [(name, schema)] = connection.execute("SELECT current_database(), current_schema()").fetchall()
            files = dict(connection.execute("SELECT database_name, path FROM duckdb_databases()").fetchall())
        self.path = Path(files[name]).resolve() if files[name] and Path(files[name]).is_file() else None
        self.name = f"the database {name}"
        self.schema = collection or schema
        self._own = Transaction(connection, name, self.schema)
        self._writer, self._user = freed_in_child(threading.Lock()), freed_in_child(threading.RLock())

    def exists(self) -> bool:
        return True

    def stamp(self) -> None:
        return None

    @contextmanager
    def _writers_turn(self, wait: bool = True) -> Iterator[Path]:
        with self._faults("write"), self._writer, tempfile.TemporaryDirectory(prefix="hashdb-") as folder:
            yield Path(folder)

    @contextmanager
    def _connected(self, write: bool, wait: bool = True) -> Iterator[Transaction]:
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


@lru_cache(1)
def _thread_pools(modules: int) -> Any:
    """Finding them takes a millisecond, and only an import can bring another."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
