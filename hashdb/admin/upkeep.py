"""`upgrade`, `compact` and `backup`."""

import os
import shutil
import tempfile
from pathlib import Path

from hashdb.admin.info import refuse_if_damaged
from hashdb.errors import InputError, StoreError
from hashdb.interrupts import landing
from hashdb.storage import migrate, verify
from hashdb.storage.backends import File
from hashdb.storage.copies import copy_database, move_into_place
from hashdb.storage.database import Access, Database
from hashdb.write import label_weight
from hashdb.write.indexer import Indexer


def upgrade(database: Database, indexer: Indexer) -> bool:
    """It also mends the views, if the user's own SQL has changed the items' columns."""
    with landing():
        upgraded = database.upgrade()
        with indexer.write_lock():
            if (stored := database.to_write()) and not stored.views_fit:
                with indexer.publishing(stored), database.commit(stored):
                    pass
            if upgraded:
                label_weight.follow(indexer, None)
    return upgraded


def compact(database: Database, indexer: Indexer) -> None:
    """Two steps, each whole or not at all: the tables lose the deleted items, and then the file does."""
    if database.path and not isinstance(database, File):
        raise InputError("compact replaces the file, so close your connection to it, and connect by its path.")
    with landing(), indexer.write_lock():
        with database.reading() as (db, stored):
            refuse_if_damaged(database, db, stored)
        if indexer.folder and not indexer.folder.withdraw():
            raise StoreError(f"compact cannot erase the items in {indexer.folder.path}. Run it as that folder's owner.")
        with indexer.publishing(stored) as tail:
            tail.changed()
            with database.commit(stored) as commit:
                verify.erase(commit.db, stored)
                commit.reload()
            if isinstance(database, File):
                database.rewrite()
                shutil.rmtree(f"{database.path}.reembed", ignore_errors=True)  # an unfinished one's vectors


def backup(database: Database, target: Path) -> Path:
    """The copy is verified aside, and only then given its name."""
    if os.path.lexists(target := target.expanduser()):
        raise InputError(f"{target} is already there. Back up to a new file.")
    try:
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=target.parent) as folder:
            draft = Path(folder, "backup.duckdb")
            with database.as_stored() as db:
                if not database.format(db):
                    raise database.missing(db)
                copy_database(db, draft, database.path)
                collections = migrate.collections(db)
            for name in collections:
                copy = File(draft, name, Access(read_only=True, threads=database.threads, timeout=0))
                with copy.reading() as (db, stored):
                    refuse_if_damaged(database, db, stored)
                copy.release()
            Path(f"{target}.wal").unlink(missing_ok=True)  # left by a file that had this name
            move_into_place(draft, target)
    except OSError as error:
        raise StoreError(f"Cannot write {target}: {error.strerror or error}.") from error
    return target
