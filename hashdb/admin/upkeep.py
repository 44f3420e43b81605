"""`compact` and `backup`."""

import os
import tempfile
from pathlib import Path

from hashdb.admin.info import refuse_if_damaged
from hashdb.errors import InputError, StoreError
from hashdb.landing import landing
from hashdb.storage import erasing, migrate
from hashdb.storage.copying import copy_database
from hashdb.storage.database import File
from hashdb.storage.handle import Handle


def compact(handle: Handle) -> None:
    """Two steps, each whole or not at all: the tables lose the deleted items, and then the file does."""
    database = handle.database
    if database.path and not isinstance(database, File):
        raise InputError("compact replaces the file, so close your connection to it, and connect by its path.")
    with landing(), handle.write_lock():
        with handle.reading() as (db, stored):
            refuse_if_damaged(handle, db, stored)
        with handle.commit(stored) as commit:
            erasing.erase(commit.db, stored)
            commit.reload()
        if isinstance(database, File):
            database.rewrite()


def backup(handle: Handle, target: Path) -> Path:
    """The copy is verified aside, and only then given its name."""
    if os.path.lexists(target := target.expanduser()):
        raise InputError(f"{target} is already there. Back up to a new file.")
    try:
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=target.parent) as folder:
            draft = Path(folder, "backup.duckdb")
            with handle.reading():  # which refuses a missing store
                pass
            with handle.database.outside_transaction() as db:
                copy_database(db, draft, handle.database.path)
                collections = migrate.collections(db)
            for name in collections:
                copy = Handle(File(draft, name, handle.threads, 0), read_only=True)
                with copy.reading() as (db, stored):
                    refuse_if_damaged(handle, db, stored)
            Path(f"{target}.wal").unlink(missing_ok=True)  # left by a file that had this name
            draft.rename(target)
    except OSError as error:
        raise StoreError(f"Cannot write {target}: {error.strerror or error}.") from error
    return target
