"""A database together with how it was opened. Every call reaches the store through one."""

import os
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from hashdb.errors import Message, NoStoreError, Option, StoreError
from hashdb.settings import DEFAULT_TIMEOUT
from hashdb.storage import catalog, migrate
from hashdb.storage.catalog import Catalog
from hashdb.storage.database import Database
from hashdb.storage.session import Session


@dataclass
class Handle:
    database: Database
    read_only: bool = False
    threads: int | None = None
    #: The settings given to `connect`.
    asked: Mapping[str, object] = field(default_factory=dict)
    timeout: float = DEFAULT_TIMEOUT
    #: Wraps each commit, and gives a function to call with the store as it is about to be committed.
    around_commit: Callable[[], AbstractContextManager[Callable[[Catalog], None] | None]] = nullcontext
    #: How many writes this handle has made. A search must never miss one of its own store's.
    writes: int = 0

    @cached_property
    def cores(self) -> int:
        return self.threads or (
            len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        )

    def limit_blas(self) -> AbstractContextManager[Any]:
        if self.threads is None:
            return nullcontext()
        from threadpoolctl import threadpool_limits

        limit: AbstractContextManager[Any] = threadpool_limits(self.threads)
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

    def catalog(self, db: Session) -> Catalog:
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
    def write_lock(self, wait: bool = True) -> Iterator[Path]:
        """Waits for other writers. Gives a folder in which to prepare a change."""
        self.refuse_if_read_only()
        with self.database.write_lock(wait) as folder:
            try:
                yield folder
            finally:
                self.writes += 1

    @contextmanager
    def commit(self, read: Catalog | None) -> Iterator[Session]:
        """The transaction of every change, in the current format. `read` is what the change was prepared against."""
        with self.around_commit() as about_to_commit, self.database.write() as db:
            number = self.format(db)
            if (catalog.last_commit(db, number) if number else None) != (read and read.commit):
                raise StoreError(f"{self.database.name} was replaced during this call, so nothing was written.")
            self._upgrade(db, number)
            yield db
            if about_to_commit:
                about_to_commit(catalog.load(db, len(migrate.scripts())))

    def upgrade_if_free(self) -> None:
        """An older store that cannot be written just now is still read as it is, and its next commit upgrades it."""
        with suppress(StoreError), self.write_lock(wait=False), self.database.write(wait=False) as db:
            self._upgrade(db, self.format(db))

    def _upgrade(self, db: Session, number: int) -> None:
        if 0 < number < len(migrate.scripts()):
            stored = catalog.load(db, number)
            migrate.upgrade(db, number, stored.settings, stored.id_type)
