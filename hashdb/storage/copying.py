"""A database written anew into another file, which then has nothing of what was deleted from it."""

import os
import stat
from contextlib import suppress
from pathlib import Path

from hashdb.storage.transaction import Transaction, literal, quoted

#: New files are written in the format of this DuckDB release, which later writes keep.
OLDEST_DUCKDB = "v1.4.0"


def copy_database(db: Transaction, target: Path, source: Path | None) -> None:
    """As one transaction sees it, with the user's own tables too. The copy has the access of the `source` file."""
    tags = dict(db.run("SELECT database_name, tags['storage_version'] FROM duckdb_databases()"))
    version = (tags[db.catalog] if source else OLDEST_DUCKDB).rstrip("+").split()[0]
    db.run(f"ATTACH {literal(str(target))} AS hashdb_copy (READ_WRITE, STORAGE_VERSION {literal(version)})")
    try:
        db.run(f"USE {quoted(db.catalog)}")
        db.run(f"COPY FROM DATABASE {quoted(db.catalog)} TO hashdb_copy")
        db.run("CHECKPOINT hashdb_copy")
    finally:
        with suppress(Exception):  # whatever stopped the copy says more
            db.run("DETACH hashdb_copy")
    if source:
        status = source.stat()
        with suppress(PermissionError):
            os.chown(target, status.st_uid, status.st_gid)
        target.chmod(stat.S_IMODE(status.st_mode))
