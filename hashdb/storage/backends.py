"""The two kinds of `Database`: a file that hashdb opens, and a connection that the application has opened."""

import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import duckdb

from hashdb import forks
from hashdb.errors import InputError, NoStoreError, StoreError
from hashdb.interrupts import committing, interruptible
from hashdb.report import log_notes
from hashdb.storage.connection import Closed, Stamp, file_at, refuse_if_inherited
from hashdb.storage.copies import OLDEST_DUCKDB, copy_database, move_into_place
from hashdb.storage.database import Access, Database
from hashdb.storage.transaction import Connection, Transaction, catalog_of, with_defaults


class File(Database):
    """Without `hold`, it is open only for the length of a call."""

    def __init__(self, path: str | os.PathLike[str], collection: str | None, access: Access) -> None:
        super().__init__(access)
        self.name, self.collection, self.schema = os.fspath(path), collection, collection or "main"
        self.path = self._path = Path(path).expanduser().resolve()
        self._file, self._holds = file_at(self._path), access.hold

    def exists(self) -> bool:
        with self._faults("read"):
            return self._path.exists() and self._path.stat().st_size > 0

    def check_not_emptied(self, read_only: bool) -> None:
        """A file of 0 bytes may be fresh from `mkstemp`, or all that a failed copy left of a store."""
        if not self.exists() and self._path.is_file():
            problem = f"{self.name} has 0 bytes, so there is no store in it. If there was one, restore a backup."
            if (wal := self._file.wal).exists():
                raise StoreError(f"{problem} To start a new one, first move {wal} away.")
            if read_only:
                raise NoStoreError(problem)
            log_notes([f"Warning: {problem}"])

    def stamp(self) -> Stamp:
        return self._file.stamp()

    @contextmanager
    def _writers_turn(self, closed: Closed | None) -> Iterator[Path]:
        if "?" in str(self._path.parent):
            raise StoreError(f"DuckDB cannot write in {self._path.parent}, whose path has a ?. Rename the folder.")
        with self._faults("write"), self._file.locks.turn(self.timeout) as folder:
            if closed:
                self._file.closed[self.schema] = closed
            yield folder

    @contextmanager
    def _holding(self, open_once: bool) -> Iterator[None]:
        was_held, holds = self._file.is_held, (self._holds or open_once) and self.exists()
        self._small_writer = threading.get_ident() if holds else None
        try:
            yield
        finally:
            self._small_writer = None
            if holds and not (self._holds or was_held):
                self._file.release()

    def release(self) -> None:
        super().release()
        if self._holds:
            self._file.release()

    @contextmanager
    def _connected(self, write: bool, wait: bool = True) -> Iterator[Transaction]:
        if write and not self.exists():
            with self._created() as db:
                yield db
            return
        small = self._small_writer == threading.get_ident()
        hold = small or (self._holds and not write)
        with self._file.cursor(write or small, hold, self.threads, self.timeout, wait) as (cursor, name):
            yield Transaction(cursor, name, self.schema, starts_in="main")

    @contextmanager
    def _created(self) -> Iterator[Transaction]:
        """A new file is written aside and then moved into place, so it is never seen half made."""
        config: dict[str, Any] = {"storage_compatibility_version": OLDEST_DUCKDB, "threads": self.cores}
        with duckdb.connect(draft := self._draft(), config=config) as connection:
            yield Transaction(with_defaults(connection), catalog_of(connection), self.schema, starts_in="main")
            connection.execute("CHECKPOINT")
        self._file.wal.unlink(missing_ok=True)
        with committing():
            move_into_place(draft, self._path)

    def rewrite(self) -> None:
        """Under the write lock: replaces the file by a copy of what is live in it."""
        with self._faults("compact"), self._connected(True) as db:
            if self._file.instance and self._file.instance.shared:
                raise StoreError(f"compact replaces {self.name}, so first close this process's connections to it.")
            db.run("CHECKPOINT")  # so that no log of the old file is left beside the new one
            copy_database(db, draft := self._draft(), self._path)
            move_into_place(draft, self._path)

    def _draft(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._file.locks.staging), self._path.name)

    @contextmanager
    def for_user(self, write: bool = False) -> Iterator[Connection]:
        with self._faults("open"), self._connected(True) if write else self.read() as db:
            with db.in_use() as connection, interruptible(connection.interrupt):
                yield connection
            if write:
                with suppress(duckdb.TransactionException):
                    connection.execute("ROLLBACK")
                    raise InputError("The transaction was left open, so it was rolled back. End it with COMMIT.")


class Borrowed(Database):
    """The application's own connection. Each call gets a cursor, so the application's transaction is left alone."""

    def __init__(self, connection: Connection, collection: str | None, access: Access) -> None:
        super().__init__(access)
        self.name, self.collection = "the connection", collection
        with self._faults("use"), forks.using(connection, self.name):
            [(name, schema)] = connection.execute("SELECT current_database(), current_schema()").fetchall()
            every = connection.execute("SELECT database_name, path, encrypted FROM duckdb_databases()").fetchall()
        [(file, self.encrypted)] = (facts for own, *facts in every if own == name)
        self.path = Path(file).resolve() if file and Path(file).is_file() else None
        self.name = f"the database {name}"
        self.schema = collection or schema
        self._own = Transaction(forks.kept_in_child(connection), name, self.schema)
        self._writer, self._user = forks.freed_in_child(threading.Lock()), forks.freed_in_child(threading.RLock())

    def exists(self) -> bool:
        return True

    def stamp(self) -> None:
        return None

    @contextmanager
    def _writers_turn(self, closed: Closed | None) -> Iterator[Path]:
        with self._faults("write"), self._writer, self.scratch() as folder:
            yield folder

    @contextmanager
    def _connected(self, write: bool, wait: bool = True) -> Iterator[Transaction]:
        with self._borrowing(write):
            with self._user:
                cursor = self._own.connection.cursor()
            with cursor:
                yield replace(self._own, connection=with_defaults(cursor, shared=True))

    @contextmanager
    def for_user(self, write: bool = False) -> Iterator[Connection]:
        """The connection itself, since only it sees the application's temporary tables."""
        using = self._own.in_use() if self.collection else nullcontext(self._own.connection)
        with (
            self._faults("use"),
            self._borrowing(write),
            self._user,
            using as connection,
            interruptible(connection.interrupt),
        ):
            yield connection

    def _borrowing(self, write: bool) -> AbstractContextManager[None]:
        if write and self.path:
            refuse_if_inherited(self.path, self.name)
        return forks.using(self._own.connection, self.name)
