"""An open store: its transactions, its write lock and its commits."""

import os
import sys
import tempfile
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import duckdb

from hashdb import forks
from hashdb.errors import Message, NoStoreError, Option, StoreError, summary
from hashdb.interrupts import committing, interrupted, interruptible, landing
from hashdb.schema import Catalog, Counts
from hashdb.settings import DEFAULT_TIMEOUT, NO_DISK, Settings
from hashdb.storage import catalog, interface, migrate
from hashdb.storage.connection import Closed, Stamp, file_at
from hashdb.storage.copies import PrivateCopy
from hashdb.storage.transaction import Connection, Transaction, catalog_of, with_defaults


@dataclass
class PendingCommit:
    db: Transaction
    #: Its number among the store's commits.
    change: int
    #: For the writer to keep true, but for its `commit`. Afterwards, it is the catalog as committed.
    catalog: Catalog | None
    counts: Counts

    def reload(self) -> None:
        """For a change that is easier read back than kept track of."""
        self.catalog = None

    def count(self, **added: int) -> None:
        self.counts = self.counts._replace(**{name: getattr(self.counts, name) + more for name, more in added.items()})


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
    #: Then nothing of it may be left on the disk in the clear.
    encrypted = False
    #: The thread that is making a small write through the held file.
    _small_writer: int | None = None

    def __init__(self, access: Access) -> None:
        self.read_only, self.threads, self.timeout = access.read_only, access.threads, access.timeout
        #: Goes up whenever a writer finds that the store is not as this object left it.
        self.surprises = 0
        #: Goes up as each transaction is about to commit, whether or not that succeeds.
        self.commits_tried = 0
        self._left: tuple[Stamp | None, Catalog | None] = None, None
        #: A stamp at which the store was seen to be in the current format.
        self._current_at: Stamp | None = ()
        self._copy = PrivateCopy()

    @abstractmethod
    def exists(self) -> bool: ...

    @abstractmethod
    def stamp(self) -> Stamp | None:
        """Cheap, and different after any write. None where only a query can tell."""

    @abstractmethod
    def _writers_turn(self, closed: Closed | None) -> AbstractContextManager[Path]:
        """Keeps other writers out, but not readers. Gives a folder for work in progress."""

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A folder for work in progress, away from the store."""
        with nullcontext(NO_DISK) if self.encrypted else tempfile.TemporaryDirectory(prefix="hashdb-") as folder:
            yield Path(folder)

    def _holding(self, open_once: bool) -> AbstractContextManager[None]:
        """Under the write lock: has this thread use the held file, if there is one or it is to be opened only once."""
        return nullcontext()

    def release(self) -> None:
        """Lets go of a held file, and of any copy."""
        self._copy.drop()

    @abstractmethod
    def _connected(self, write: bool, wait: bool = True) -> AbstractContextManager[Transaction]:
        """A connection outside any transaction. To write, first take `write_lock`."""

    @abstractmethod
    def for_user(self, write: bool = False) -> AbstractContextManager[Connection]:
        """For the user's own SQL, which may manage transactions itself. To write, first take `write_lock`."""

    @contextmanager
    def read(self, wait: bool = True, users_sql: bool = False) -> Iterator[Transaction]:
        """A transaction on the store in the current format. If the file has an older one, that is on a private copy.

        A small write's own statements save a tenth of its time by going without, since nothing can change under it.
        """
        with self.as_stored(wait) as db:
            stamp = self.stamp()
            if stamp != self._current_at:
                db = replace(db, format=self.format(db))
            if db.format == len(migrate.scripts()):
                self._current_at = stamp
                self._copy.drop()
            if not migrate.is_old(db.format or 0):
                if atomic := users_sql or self._small_writer != threading.get_ident():
                    db.run("BEGIN TRANSACTION READ ONLY")
                yield db
                if atomic:
                    db.run("ROLLBACK")
                return
            cursor = self._copy.cursor(db, self.name, self.path, self.threads)
        with self._faults("read"), forks.using(self._copy, self.name), cursor, interruptible(cursor.interrupt):
            yield Transaction(with_defaults(cursor), catalog_of(cursor), self.schema, "main", format=db.format)

    @contextmanager
    def as_stored(self, wait: bool = True) -> Iterator[Transaction]:
        """A connection that reads the database in whichever format it has, outside any transaction."""
        if not self.exists():
            raise self.missing()
        with self._faults("read"), self._connected(False, wait) as db, interruptible(db.connection.interrupt):
            yield db

    def stored_settings(self) -> Settings | None:
        """Makes no copy of an older format, and refuses a newer one. Only a store that may write may be missing."""
        if not (self.read_only or self.exists()):
            return None
        with self.as_stored() as db:
            if self.format(db):
                return catalog.settings(db)
            if self.read_only:
                raise self.missing(db)
        return None

    @contextmanager
    def _write(self) -> Iterator[Transaction]:
        """One transaction. Closing the connection rolls it back unless it was committed."""
        is_new = not self.exists()
        with self._faults("write"), self._connected(True) as db:
            db.run("BEGIN TRANSACTION")
            yield db
            self.commits_tried += 1
            with nullcontext() if is_new else committing():  # a new file lands when it is moved into place
                try:
                    db.run("COMMIT")
                except duckdb.Error as error:
                    # A commit that failed can raise the same type, and the instance answers no query after either.
                    if is_new or not self.path or "COMMIT succeeded" not in str(error):
                        raise
                    file_at(self.path).warn_of_wal(error)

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
            if before and db.format != 0:  # DuckDB takes a transaction's snapshot at its first query
                db.run(f"FROM {db}.hashdb_store LIMIT 0")
            yield db, before if before == self.stamp() else None

    def format(self, db: Transaction) -> int:
        """That of the file, or 0 where the collection holds no store."""
        return migrate.stored_format(db, self.name) if db.format is None else db.format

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
    def write_lock(self, small: bool = False, open_once: bool = False, closed: Closed | None = None) -> Iterator[Path]:
        """Waits for other writers. Gives a folder in which to prepare a change.

        A `small` one goes through the held file. With `open_once`, the file is held at least until it ends.
        `closed` is called as the file is closed, in this call or later and in any thread, while other processes are
        still kept out. It must not use the database, or raise.
        """
        self.refuse_if_read_only()
        with self._writers_turn(closed) as folder:
            with self._holding(open_once) if small else nullcontext():
                yield folder
                known = self._left[0] == self.stamp()
            if known:  # closing the file has changed its stamp
                self._note(self._left[1])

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

    def check_unchanged(self, db: Transaction, read: Catalog | None) -> None:
        """`db` is in the current format. Under the write lock, only replacing the file can change the store."""
        if self._is_as_left(read):
            return
        if (catalog.last_commit(db)[0] if self.format(db) else None) != (read and read.commit):
            raise StoreError(f"{self.name} was replaced during this call, so nothing was written.")

    def _is_as_left(self, read: Catalog | None) -> bool:
        stamp, left = self._left
        return bool(read and read is left and stamp and stamp == self.stamp())

    @contextmanager
    def commit(self, read: Catalog | None) -> Iterator[PendingCommit]:
        """The transaction of every change, in the current format. `read` is what the change was prepared against."""
        with self._write() as db:
            number = read.format if read and self._is_as_left(read) else self.format(db)
            migrate.upgrade(db, number)
            self.check_unchanged(db, read)
            if read and not read.views_fit:
                interface.install(db)
            current = read if read and read.views_fit and number == len(migrate.scripts()) else None
            this = PendingCommit(db, read.commit.change + 1 if read else 1, current, read.counts if read else Counts())
            yield this
            commit = catalog.add_commit(db, this.change, this.counts)
            new = this.catalog or catalog.load(db, len(migrate.scripts()))
            new = replace(new, format=len(migrate.scripts()), commit=commit, counts=this.counts)
        this.catalog = new
        self._copy.drop()
        self._note(new)

    def _note(self, left: Catalog | None) -> None:
        """Only a file that is still the one that was read is sure to be as this object left it."""
        before, stamp = self._left[0], self.stamp()
        self._left = stamp if before and stamp and before[0] == stamp[0] else None, left
        if self._left[0] and left and not migrate.is_old(left.format):
            self._current_at = stamp

    def upgrade(self) -> bool:
        """Brings the file to the current format, in a commit that changes nothing else. Gives whether it had to."""
        with landing(), self.write_lock():
            with self.as_stored() as db:
                if not (number := self.format(db)):
                    raise self.missing(db)
            if migrate.is_old(number):
                with self._write() as db:
                    migrate.upgrade(db, self.format(db))
                    commit, counts = catalog.last_commit(db)
                    catalog.add_commit(db, commit.change + 1, counts)
        return migrate.is_old(number)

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
                raise StoreError(f"Cannot {verb} {self.name}: {summary(error)}") from error
            raise


@lru_cache(1)
def _thread_pools(modules: int) -> Any:
    """Finding them takes a millisecond, and only an import can bring another."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
