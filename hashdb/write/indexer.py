"""Keeps the index folder in step with the store. Each write publishes to it, and a reader can have it mended."""

import logging
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from hashdb.errors import Damaged, StoreError
from hashdb.forks import freed_in_child
from hashdb.index.folder import Folder, Memory, Parts, Stamp
from hashdb.index.manifest import Manifest
from hashdb.index.snapshot import Snapshot
from hashdb.interrupts import warn
from hashdb.schema import Catalog
from hashdb.storage import changes, migrate
from hashdb.storage.database import Database
from hashdb.storage.locks import Held, is_locked, retry, try_lock
from hashdb.storage.transaction import Transaction
from hashdb.write import snapshots
from hashdb.write.snapshots import Earlier
from hashdb.write.tail import TailRows

Build = Callable[[Earlier, Parts], Snapshot]

log = logging.getLogger("hashdb")


class Stamped(NamedTuple):
    #: The file's, when the snapshot was last known to be of its commit. None if it is not known.
    stamp: Stamp | None
    snapshot: Snapshot


class Indexer:
    """The folder has two locks. Whoever changes it locks the folder itself. A writer that has found it current also
    *marks* it, by locking the tail, from before its commit until it has published. The mark tells readers that the
    folder has every write that has returned, whatever the file's stamp says, and it dies with a writer that crashes.
    """

    def __init__(self, database: Database) -> None:
        self.database = database
        self.folder = Folder(database.path, database.schema) if database.path and not database.encrypted else None
        #: The last snapshot that was known to be current.
        self.latest: Stamped | None = None
        #: The last that was read from the folder, and the last that had to be built in memory.
        self._mapped: Snapshot | None = None
        self.private: Snapshot | None = None
        #: What the tail of that snapshot was made of.
        self._rows = TailRows()
        self._rows_at: Snapshot | None = None
        #: An earlier hashdb would write an older store without publishing, so that one's index stays in memory.
        self._format = len(migrate.scripts())
        #: The names of manifests that opened, and then turned out to be damaged.
        self._damaged: set[str] = set()
        self._building = freed_in_child(threading.RLock())

    def has_folder(self, stored: Catalog) -> bool:
        return self.folder is not None and stored.format == self._format

    def mapped(self) -> Stamped | None:
        """What the folder holds, which need not be current."""
        with suppress(OSError, Damaged):
            if self.folder:
                stamp, self._mapped = found = Snapshot.read(self.folder, self._mapped)
                return Stamped(stamp, found[1]) if self._is_usable(found[1].manifest) else None
        return None

    def adopt(self, found: Stamped) -> None:
        """For what `mapped` gave, once it is known to be current."""
        self.latest, self.private = found, None

    def is_marked(self) -> bool:
        return self.folder is not None and is_locked(self.folder.tail)

    def discard(self, damaged: Snapshot) -> None:
        self._damaged.add(damaged.manifest.name)
        self.latest = self._mapped = self.private = None

    def remove(self) -> None:
        with suppress(OSError, Held), self._locked() as folder:
            folder.keep_only(())

    def current(self, db: Transaction, stored: Catalog, stamp: Stamp | None, keywords: bool = False) -> Snapshot:
        """Of what `db` sees, where the file has `stamp`. Raises `Held` while another is updating the folder."""
        with self._building:
            if (latest := self.latest) and latest.stamp == stamp and _is_of(latest.snapshot, stored, keywords):
                return latest.snapshot
            if (found := self.mapped()) and _is_of(found.snapshot, stored, keywords):
                snapshot, self.private = found.snapshot, None
                if stamp and stamp != found.stamp:
                    with suppress(OSError, Held), self._locked() as folder:
                        self._confirm(folder, stored, stamp)
            else:
                snapshot = self._mended(db, stored, stamp, keywords)
            self.latest = Stamped(stamp, snapshot)
            return snapshot

    @contextmanager
    def publishing(self, before: Catalog | None) -> Iterator[TailRows]:
        """Goes around a commit, under the write lock. `before` is the store that it changes.

        The commit must tell what this gives of every row that it writes or deletes.
        """
        database, stamp, tried = self.database, self.database.stamp(), self.database.commits_tried
        if not (folder := self.folder):
            yield TailRows()
            return
        with ExitStack() as locks:
            wait, locked, found = partial(retry, store=database.name, timeout=database.timeout), False, None
            with suppress(OSError):  # as when the store's file is not there yet
                locked = bool(wait(lambda: locks.enter_context(self._locked())))
                now = before and database.to_write()  # which differs if a backup has been put in its place
                if now and (found := self._confirm(folder, now, stamp)):
                    wait(lambda: locks.enter_context(try_lock(folder.tail)))
            if found is None:
                folder.withdraw()
            rows = self._rows if found and found is self._rows_at else TailRows()
            self._rows_at = None  # until this write has been published
            try:
                yield rows
            except BaseException:
                if database.commits_tried != tried:  # it may have landed
                    folder.withdraw()
                raise
            with self._reported(folder):
                if not locked:
                    wait(lambda: locks.enter_context(self._locked()))
                self.latest = self._published(folder, found, rows)
                self._rows, self._rows_at = rows, self.latest.snapshot

    def _published(self, folder: Folder, before: Snapshot | None, rows: TailRows) -> Stamped:
        """The commit that has just been made. Most small ones need nothing from the file."""
        if before and rows.is_known(before.catalog) and (stored := self.database.to_write()):
            with suppress(Damaged), self.database.limit_blas():
                if made := snapshots.with_tail(stored, before, rows):
                    folder.write_tail(stamp := self.database.stamp(), made.tail)
                    self._mapped = made
                    return Stamped(stamp, made)
        with self.database.stamped() as (db, stamp):
            build = partial(self._build, db, self.database.catalog(db, stamp), False, rows)
            return Stamped(stamp, self._publish(folder, build, before, stamp))

    def write_lock(self, small: bool = False, open_once: bool = False) -> AbstractContextManager[Path]:
        """The database's, for a write that may publish."""
        return self.database.write_lock(
            small=small, open_once=open_once, closed=partial(_restamp, self.folder, weakref.ref(self))
        )

    @contextmanager
    def _reported(self, folder: Folder) -> Iterator[None]:
        """A write that has landed is a success, even if it could not be published."""
        try:
            yield
        except BaseException as error:
            withdrawn = folder.withdraw()
            if not isinstance(error, OSError | StoreError | MemoryError):
                raise
            if not (withdrawn and isinstance(error, PermissionError)):  # then each reader has it in memory, as before
                warn(f"The write has landed, but the index beside the store was not updated: {error}")

    def _is_usable(self, manifest: Manifest) -> bool:
        return manifest.name not in self._damaged and manifest.catalog.format == self._format

    def _confirm(self, folder: Folder, stored: Catalog, stamp: Stamp | None) -> Snapshot | None:
        """With the folder locked: its snapshot, if that is of this commit."""
        if not ((found := self.mapped()) and _is_of(found.snapshot, stored, False)):
            return None
        if stamp and stamp != found.stamp:  # something else has changed the file, perhaps who may read it
            folder.keep_only(found.snapshot.manifest.file_names())
            folder.write_tail(stamp)
        return found.snapshot

    def _mended(self, db: Transaction, stored: Catalog, stamp: Stamp | None, keywords: bool) -> Snapshot:
        if self.private and _is_of(self.private, stored, keywords):
            return self.private
        build = partial(self._build, db, stored, keywords, TailRows())
        try:
            if self.has_folder(stored):
                with self._locked() as folder:
                    self._require_newest(stored, stamp)
                    if not ((found := self.mapped()) and _is_of(found.snapshot, stored, False)):
                        folder.withdraw()
                        found = None
                    return self._publish(folder, build, found and found.snapshot, stamp)
        except OSError as error:
            log.debug("The index of %s is kept in memory: %s", self.database.name, error)
        self.private = made = build(self.private or self._manifest(), Memory())
        return made

    def _require_newest(self, stored: Catalog, stamp: Stamp | None) -> None:
        """A transaction that began before another thread's commit must not take the folder back to its own."""
        if (now := self.database.stamp()) is None:
            with self.database.reading() as (_, newest):
                overtaken = newest.commit != stored.commit
        else:
            overtaken = now != stamp
        if overtaken:
            raise Held("a writer")

    def _publish(self, folder: Folder, build: Build, before: Snapshot | None, stamp: Stamp | None) -> Snapshot:
        """With the folder locked. Whatever a killed or failed attempt left there is removed."""
        base = before.manifest if before else self._manifest()
        try:
            if (made := build(before or base, folder)).manifest is not base:
                made.manifest.write(folder)
        except BaseException:
            folder.keep_only(base.file_names() if base else ())
            raise
        if made.manifest is not base or not before:
            folder.keep_only(made.manifest.file_names())
        folder.write_tail(stamp, made.tail)
        self._mapped, self.private = made, None
        return made

    def _build(
        self, db: Transaction, stored: Catalog, keywords: bool, rows: TailRows, old: Earlier, parts: Parts
    ) -> Snapshot:
        base = old.manifest if isinstance(old, Snapshot) else old
        keywords = keywords or bool(base and base.keywords and find_spec("tantivy"))
        with self.database.limit_blas():
            if base and changes.follows(db, stored, base.catalog):
                with suppress(Damaged):
                    return snapshots.build(db, stored, old, parts, keywords, rows)
            return snapshots.build(db, stored, None, parts, keywords, rows)

    def _manifest(self) -> Manifest | None:
        with suppress(OSError, Damaged):
            if self.folder and self._is_usable(found := Manifest.read(self.folder)):
                return found
        return None

    @contextmanager
    def _locked(self) -> Iterator[Folder]:
        assert self.folder
        self.folder.make()
        with try_lock(self.folder.path, "a process that is updating its index"):
            yield self.folder


def _is_of(snapshot: Snapshot, stored: Catalog, keywords: bool) -> bool:
    own = snapshot.catalog
    same = (own.commit, own.format, own.metadata) == (stored.commit, stored.format, stored.metadata)
    return same and snapshot.manifest.keywords >= keywords


def _restamp(folder: Folder | None, owner: weakref.ref[Indexer], before: Stamp, after: Stamp) -> None:
    """For when closing the file changes its stamp, and not its contents. The store may be closed and freed by then."""
    with suppress(OSError, Damaged):
        if folder and folder.read_tail()[0] == before:
            folder.write_tail(after)
    if (indexer := owner()) and (latest := indexer.latest) and latest.stamp == before:
        indexer.latest = latest._replace(stamp=after)
