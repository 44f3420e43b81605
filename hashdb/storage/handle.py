"""A database together with how it was opened. Every call reaches the store through one."""

import os
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from hashdb.errors import Message, NoStoreError, Option, StoreError
from hashdb.settings import DEFAULT_TIMEOUT
from hashdb.storage import catalog, migrate
from hashdb.storage.catalog import Catalog
from hashdb.storage.database import Database
from hashdb.storage.session import Session


@dataclass
class Transaction:
    db: Session
    #: Its number among the store's commits.
    change: int
    #: For the writer to keep true, but for its `commit`.
    catalog: Catalog | None
    next_id: int

    def reload(self) -> None:
        """For a change that is easier read back than kept track of."""
        self.catalog = None


@dataclass
class Handle:
    database: Database
    read_only: bool = False
    threads: int | None = None
    #: The settings given to `connect`.
    asked: Mapping[str, object] = field(default_factory=dict)
    timeout: float = DEFAULT_TIMEOUT
    #: By modality, the functions and model objects that this process has been given as encoders.
    encoders: dict[str, Any] = field(default_factory=dict)
    #: Wraps each commit, and gives a function to call with the store as it is about to be committed, and with what
    #: it was before if this is a small write to the held file.
    around_commit: Callable[[], AbstractContextManager[Callable[[Catalog, Catalog | None], None] | None]] = nullcontext
    #: How many writes this handle has made. A search must never miss one of its own store's.
    writes: int = 0
    #: Goes up whenever a writer finds that the store is not as this handle left it.
    surprises: int = 0
    _left: tuple[Hashable, Catalog | None] = None, None
    _holding: bool = False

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

    def missing(self, db: Session | None = None) -> NoStoreError:
        name, others = self.database.name, migrate.collections(db) if db else []
        cure = Message("choose another ", Option("database"), ".")
        if db and others:
            name = f"the collection {db.schema!r} of {name}"
            cure = Message("choose another with ", Option("collection"), f". It has {', '.join(others)}.")
        error = NoStoreError(f"There is no store in {name}. Ingest a chunk to create one, or ", cure)
        error.collections = others
        return error

    @contextmanager
    def connected(self, wait: bool = True) -> Iterator[Session]:
        """A read transaction in which nothing has been read yet."""
        if not self.database.exists():
            raise self.missing()
        with self.database.read(wait) as db:
            yield db

    @contextmanager
    def stamped(self, wait: bool = True) -> Iterator[tuple[Session, Hashable]]:
        """With the stamp of the file that it reads, or None if that changed while it was being opened."""
        before = self.database.stamp()
        with self.connected(wait) as db:
            yield db, before if before == self.database.stamp() else None

    def format(self, db: Session) -> int:
        return migrate.stored_format(db, self.database.name)

    def catalog(self, db: Session, stamp: Hashable = None) -> Catalog:
        """Given the `stamp` of the file that `db` reads, it need not read back this handle's own last write."""
        left_at, left = self._left
        if left and stamp and stamp == left_at:
            return left
        if not (number := self.format(db)):
            raise self.missing(db)
        return catalog.load(db, number)

    @contextmanager
    def reading(self) -> Iterator[tuple[Session, Catalog]]:
        with self.connected() as db:
            yield db, self.catalog(db)

    def refuse_if_read_only(self) -> None:
        if self.read_only:
            raise StoreError(f"{self.database.name} was opened with read_only=True. Open it without that to change it.")

    @contextmanager
    def write_lock(self, wait: bool = True, small: bool = False, open_once: bool = False) -> Iterator[Path]:
        """Waits for other writers. Gives a folder in which to prepare a change.

        A `small` one goes through the held file. With `open_once`, the file is held at least until it ends.
        """
        self.refuse_if_read_only()
        with self.database.write_lock(wait) as folder:
            try:
                with self.database.holding(open_once) if small else nullcontext(False) as self._holding:
                    yield folder
                    known = self._left[0] == self.database.stamp()
                if known:  # closing the file has changed its stamp
                    self._note(self._left[1])
            finally:
                self.writes += 1

    def to_write(self) -> Catalog | None:
        """Under the write lock: the store, if there is one. The file is read only if it has changed."""
        (stamp, left), stored = self._left, None
        if left and stamp and stamp == self.database.stamp():
            return left
        stamp = None
        if self.database.exists():
            with self.stamped() as (db, stamp):
                stored = catalog.load(db, number) if (number := self.format(db)) else None
        self.surprises += (stored and stored.commit) != (left and left.commit)
        self._left = stamp, stored
        return stored

    def check_unchanged(self, db: Session, read: Catalog | None) -> int:
        """Gives the format. Under the write lock, only replacing the file can change the store."""
        if read and self._left[1] is read and self._left[0] and self._left[0] == self.database.stamp():
            return read.format
        number = self.format(db)
        if (catalog.last_commit(db, number)[0] if number else None) != (read and read.commit):
            raise StoreError(f"{self.database.name} was replaced during this call, so nothing was written.")
        return number

    @contextmanager
    def commit(self, read: Catalog | None) -> Iterator[Transaction]:
        """The transaction of every change, in the current format. `read` is what the change was prepared against."""
        with self.around_commit() as about_to_commit:
            with self.database.write() as db:
                self._upgrade(db, number := self.check_unchanged(db, read))
                current = read if number == len(migrate.scripts()) else None
                yield (
                    this := Transaction(db, read.commit.change + 1 if read else 1, current, read.next_id if read else 0)
                )
                commit = catalog.add_commit(db, this.change, this.next_id)
                new = this.catalog or catalog.load(db, len(migrate.scripts()))
                new = replace(new, commit=commit, next_id=this.next_id)
                if about_to_commit:
                    about_to_commit(new, current if self._holding else None)
            self._note(new)

    def _note(self, left: Catalog | None) -> None:
        """Only a file that is still the one that was read is sure to be as this handle left it."""
        same = self.database.is_same_file(self._left[0], stamp := self.database.stamp())
        self._left = stamp if same else None, left

    def upgrade_if_free(self) -> None:
        """An older store that cannot be written just now is still read as it is, and its next commit upgrades it."""
        with suppress(StoreError), self.write_lock(wait=False), self.database.write(wait=False) as db:
            self._upgrade(db, self.format(db))

    def _upgrade(self, db: Session, number: int) -> None:
        if 0 < number < len(migrate.scripts()):
            stored = catalog.load(db, number)
            migrate.upgrade(db, number, stored.settings, stored.id_type)


@lru_cache(1)
def _thread_pools(modules: int) -> Any:
    """Finding them takes a millisecond, and only an import can bring another."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
