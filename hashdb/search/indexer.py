"""Keeps the index folder in step with the store, or else builds the index in memory."""

import logging
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from hashdb.errors import BusyError, StoreError
from hashdb.index.array_file import Damaged
from hashdb.index.parts import Folder, Memory
from hashdb.interrupts import warn
from hashdb.search import manifest
from hashdb.search.manifest import Manifest
from hashdb.search.snapshot import Snapshot, caught_up
from hashdb.storage import changes, migrate
from hashdb.storage.catalog import Catalog
from hashdb.storage.database import Database
from hashdb.storage.locks import Held, retry
from hashdb.storage.transaction import Transaction

#: A store that has had fewer items is indexed in memory in about the time that opening its file takes.
FOLDER_ITEMS = 10_000

#: The folder may lag by about this many commits or rows, which a warm reader then indexes in memory. More would make
#: small writes cheaper on average, and a reader's first search slower.
LAG_COMMITS, LAG_ROWS = 1024, 2048

log = logging.getLogger("hashdb")


class Indexer:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.folder = database.path and Folder(database.path, database.schema)
        #: Parts that opened, and then turned out to be damaged.
        self._distrusted: set[str] = set()

    def wants_folder(self, stored: Catalog) -> bool:
        """Format 1 has no token by which to tell whether a folder is its own."""
        return self.folder is not None and stored.format > 1 and stored.last.end >= FOLDER_ITEMS

    def manifest(self) -> Manifest | None:
        with suppress(OSError, Damaged):
            found = Manifest(self.folder) if self.folder else None
            if found and found.catalog.format <= len(migrate.scripts()) and not found.parts & self._distrusted:
                return found
        return None

    def open(self, found: Manifest | None, held: Snapshot | None) -> Snapshot | None:
        with suppress(OSError, Damaged):
            return found.snapshot(held) if found else None
        return None

    def distrust(self, snapshot: Snapshot) -> None:
        self._distrusted |= {part.keys.name for part in snapshot.index.segments}

    def caught_up(self, db: Transaction, stored: Catalog, stamp: Hashable, held: Snapshot | None) -> Snapshot:
        """`stamp` is the file's while `db` reads it. Raises `Held` if another is updating the folder."""
        found = self.manifest()
        if self.wants_folder(stored):
            saved = self.open(found, held)
            current = saved is not None and saved.catalog.commit == stored.commit
            if held and saved and not current and _is_near(db, stored, saved.catalog):
                return caught_up(
                    db, stored, saved if saved.catalog.commit.change >= held.catalog.commit.change else held, Memory()
                )
            if not (found and current and (stamp is None or found.is_of(stamp))):
                try:
                    with self._locked():
                        return self._update(db, stored, stamp, held)
                except Held:
                    if not current:
                        raise
                except OSError as error:
                    log.debug("The index of %s is kept in memory: %s", self._database.name, error)
            if saved and (current or not held):
                held = saved
        elif found:  # it was made for a file that this one has replaced
            self.remove()
        return caught_up(db, stored, held, Memory())

    def remove(self) -> None:
        with suppress(OSError, Held), self._locked() as folder:
            folder.keep_only(())

    @contextmanager
    def around_commit(self) -> Iterator[Callable[[Catalog, Catalog | None], None]]:
        """Gives a function to call with the store as it is about to be committed.

        The folder is locked from then on, so that no search takes the work of updating it upon itself. Most small
        writes leave the folder behind, since updating it would take several times as long as they do.
        """
        database, locked = self._database, []
        with ExitStack() as stack:

            def about_to_commit(stored: Catalog, before_small: Catalog | None) -> None:
                if self.wants_folder(stored) and not (before_small and _period(before_small) == _period(stored)):
                    locked.append(False)
                    with suppress(OSError, Held):  # as when the store's file is not there yet
                        stack.enter_context(self._locked())
                        locked[0] = True

            yield about_to_commit
            try:
                if locked == [False]:
                    retry(lambda: stack.enter_context(self._locked()), database.name, self._database.timeout)
                if locked:
                    with self._database.stamped() as (db, stamp), suppress(PermissionError):
                        self._update(db, self._database.catalog(db), stamp, None)
            except (PermissionError, BusyError):
                pass  # searches catch up by themselves
            except (OSError, StoreError, MemoryError) as error:
                warn(f"The write has landed, but the index beside the store was not updated: {error}")

    @contextmanager
    def _locked(self) -> Iterator[Folder]:
        assert self.folder
        with ExitStack() as stack:
            try:
                stack.enter_context(self.folder.locked())
            except BlockingIOError:
                raise Held("a process that is updating its index") from None
            yield self.folder

    def _update(self, db: Transaction, stored: Catalog, stamp: Hashable, held: Snapshot | None) -> Snapshot:
        """With the folder locked. Whatever a killed or failed attempt left there is removed."""
        assert self.folder
        found = self.manifest()
        try:
            with self._database.limit_blas():
                snapshot = caught_up(db, stored, self.open(found, held), self.folder)
            if found and found.has_keywords():
                # Without the extra, or if tantivy fails, they are left to the next search.
                with suppress(ModuleNotFoundError, ValueError):
                    from hashdb.index.keywords.postings import save_missing

                    save_missing(snapshot.index.segments, snapshot.index.schema)
            manifest.publish(self.folder, snapshot, stamp)
        except BaseException:
            found = self.manifest()
            self.folder.keep_only(found.parts if found else ())
            raise
        return snapshot


def _period(stored: Catalog) -> tuple[int, int]:
    return stored.commit.change // LAG_COMMITS, stored.last.end // LAG_ROWS


def _is_near(db: Transaction, stored: Catalog, saved: Catalog) -> bool:
    near = stored.commit.change - saved.commit.change <= LAG_COMMITS and changes.follows(db, stored, saved)
    return near and changes.count(db, changes.written(db, saved.commit.change)) <= LAG_ROWS
