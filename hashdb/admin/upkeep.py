"""`compact` and `backup`."""

import os
import tempfile
from pathlib import Path

from hashdb.admin.info import refuse_if_damaged
from hashdb.errors import InputError, StoreError
from hashdb.landing import landing
from hashdb.storage import erasing, migrate
from hashdb.storage.copying import copy_database
from hashdb.storage.database import Access, Database, File


def compact(database: Database) -> None:
    """Two steps, each whole or not at all: the tables lose the deleted items, and then the file does."""
    if database.path and not isinstance(database, File):
        raise InputError("compact replaces the file, so close your connection to it, and connect by its path.")
    with landing(), database.write_lock():
        with database.reading() as (db, stored):
            refuse_if_damaged(database, db, stored)
        with database.commit(stored) as commit:
            erasing.erase(commit.db, stored)
            commit.reload()
        if isinstance(database, File):
            database.rewrite()


def backup(database: Database, target: Path) -> Path:
    """The copy is verified aside, and only then given its name."""
    if os.path.lexists(target := target.expanduser()):
        raise InputError(f"{target} is already there. Back up to a new file.")
    try:
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=target.parent) as folder:
            draft = Path(folder, "backup.duckdb")
            with database.reading():  # which refuses a missing store
                pass
            with database.outside_transaction() as db:
                copy_database(db, draft, database.path)
                collections = migrate.collections(db)
            for name in collections:
                copy = File(draft, name, Access(read_only=True, threads=database.threads, timeout=0))
                with copy.reading() as (db, stored):
                    refuse_if_damaged(database, db, stored)
            Path(f"{target}.wal").unlink(missing_ok=True)  # left by a file that had this name
            draft.rename(target)
    except OSError as error:
        raise StoreError(f"Cannot write {target}: {error.strerror or error}.") from error
    return target
