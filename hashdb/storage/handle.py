"""A database together with how it was opened. Every step reaches the store through one."""

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hashdb.errors import StoreError
from hashdb.storage import migrate
from hashdb.storage.database import Database
from hashdb.storage.sqltext import Connection


@dataclass
class Handle:
    database: Database
    read_only: bool = False
    threads: int | None = None
    #: The settings given to `connect`.
    asked: Mapping[str, object] = field(default_factory=dict)
    #: How many writes this handle has made. A search must never miss one of its own store's.
    writes: int = 0

    @property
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

    def missing(self) -> StoreError:
        return StoreError(
            f"There is no store in {self.database.name}. Ingest a chunk to create one, or choose another --db."
        )

    @contextmanager
    def connected(self, wait: bool = True) -> Iterator[Connection]:
        """A read transaction in which nothing has been read yet."""
        if not self.database.exists():
            raise self.missing()
        with self.database.read(wait) as connection:
            yield connection

    def has_store(self, connection: Connection) -> bool:
        return migrate.stored_format(connection, self.database.name) > 0

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        with self.connected() as connection:
            if not self.has_store(connection):
                raise self.missing()
            yield connection

    def refuse_if_read_only(self) -> None:
        if self.read_only:
            raise StoreError(f"{self.database.name} was opened with read_only=True. Open it without that to change it.")

    @contextmanager
    def write_lock(self) -> Iterator[Path]:
        """Waits for other writers. Gives a folder in which to prepare a change."""
        self.refuse_if_read_only()
        with self.database.write_lock() as folder:
            try:
                yield folder
            finally:
                self.writes += 1
