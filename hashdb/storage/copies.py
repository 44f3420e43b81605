"""Whole files: copying a database, moving a finished file into place, and the copy by which an old format is read."""

import os
import stat
import tempfile
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

import duckdb

from hashdb import forks
from hashdb.errors import StoreError, summary
from hashdb.report import log_notes
from hashdb.storage import migrate
from hashdb.storage.connection import Stamp, file_at
from hashdb.storage.transaction import Connection, Transaction, catalog_of, literal, quoted

#: New files are written in the format of this DuckDB release, which later writes keep.
OLDEST_DUCKDB = "v1.4.0"
#: Copying a smaller file in an old format takes too little time to be worth a note.
LARGE_BYTES = 100_000_000


def copy_database(db: Transaction, target: Path, source: Path | None) -> None:
    """As one transaction sees it, with the user's tables and nothing that was deleted. It has `source`'s access."""
    every = db.run("SELECT database_name, tags['storage_version'], encrypted FROM duckdb_databases()")
    [(tag, encrypted)] = (facts for name, *facts in every if name == db.catalog)
    if encrypted:
        raise StoreError(
            f"The database {db.catalog} is encrypted, and a copy of it would not be. To back it up, ATTACH a file with "
            "a key and run COPY FROM DATABASE. To read a store in an older format, first run store.upgrade()."
        )
    version = (tag if source else OLDEST_DUCKDB).rstrip("+").split()[0]
    copy = f"hashdb_copy_{uuid.uuid4().hex}"  # another thread may be copying in the same instance
    db.run(f"ATTACH {literal(str(target))} AS {copy} (READ_WRITE, STORAGE_VERSION {literal(version)})")
    try:
        db.run(f"USE {quoted(db.catalog)}")
        _copy_tables(db, copy)
        db.run(f"CHECKPOINT {copy}")
    finally:
        for statement in ("ROLLBACK", f"DETACH {copy}"):
            with suppress(Exception):  # whatever stopped the copy says more
                db.run(statement)
    if source:
        status = source.stat()
        with suppress(PermissionError):
            os.chown(target, status.st_uid, status.st_gid)
        target.chmod(stat.S_IMODE(status.st_mode))


def _copy_tables(db: Transaction, copy: str) -> None:
    """DuckDB checks a foreign key against the rows already there, and so cannot copy a table with one to itself."""
    source = quoted(db.catalog)
    keys = db.run(
        "SELECT schema_name, table_name, referenced_table, constraint_column_names, referenced_column_names "
        "FROM duckdb_constraints() WHERE constraint_type = 'FOREIGN KEY' AND database_name = ?",
        db.catalog,
    )
    if not any(table.lower() == parent.lower() for _, table, parent, *_ in keys):
        db.run(f"COPY FROM DATABASE {source} TO {copy}")
        return
    db.run("BEGIN TRANSACTION")
    db.run(f"COPY FROM DATABASE {source} TO {copy} (SCHEMA)")
    tables = db.run("SELECT schema_name, table_name FROM duckdb_tables() WHERE database_name = ?", db.catalog)
    own = {(schema, table.lower()): [key[2:] for key in keys if key[:2] == (schema, table)] for schema, table in tables}
    parents = {at: {(at[0], parent.lower()) for parent, *_ in its} - {at} for at, its in own.items()}
    for schema, table in TopologicalSorter(parents).static_order():
        name, ready = f"{quoted(schema)}.{quoted(table)}", []
        for _, columns, wanted in (key for key in own[schema, table] if key[0].lower() == table):
            lacking = " OR ".join(f"s.{quoted(column)} IS NULL" for column in columns)
            ready += [f"({lacking} OR {_is_in(f'{copy}.{name}', wanted, columns)})"]
            ready += [f"NOT {_is_in(f'{copy}.{name}', wanted, wanted)}"]
        insert = f"INSERT INTO {copy}.{name} SELECT * FROM {source}.{name} s WHERE {' AND '.join(ready) or 'true'}"
        while db.one(insert) and ready:  # a generation at a time
            pass
        if db.one(f"SELECT (SELECT count(*) FROM {source}.{name}) - (SELECT count(*) FROM {copy}.{name})"):
            raise StoreError(f"The rows of {name} refer to each other in a circle, which DuckDB cannot copy.")
    db.run("COMMIT")


def _is_in(table: str, its: list[str], own: list[str]) -> str:
    same = " AND ".join(f"c.{quoted(first)} = s.{quoted(second)}" for first, second in zip(its, own, strict=True))
    return f"EXISTS (FROM {table} c WHERE {same})"


def move_into_place(draft: Path, target: Path) -> None:
    """So that after a power cut `target` is whole, and once this has returned, is there. `draft` must be closed."""
    _sync(draft)
    draft.replace(target)
    sync_folder(target.parent)


def sync_folder(folder: Path) -> None:
    """Its entries have changed by now, so a folder that cannot be synced, or be read, must not fail the call."""
    with suppress(OSError):
        _sync(folder)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class PrivateCopy:
    """A store in an older format, brought to the current one. Its file has no name, and so goes with the process."""

    def __init__(self) -> None:
        self._made: tuple[Stamp | None, Connection] | None = None
        self._lock = forks.freed_in_child(threading.Lock())

    def cursor(self, db: Transaction, name: str, path: Path | None, threads: int | None) -> Connection:
        """It is made again whenever the file changes. A database in memory has no stamp, and is copied each time."""
        problem = f"{name} is in format {db.format}, and is read through a temporary copy in the current one"
        cure = "Run hashdb upgrade, or store.upgrade(), to need none."
        with self._lock:
            stamp, made = file_at(path).stamp() if path else None, self._made
            if not (made and stamp and stamp == made[0]):
                if stamp and stamp[1] >= LARGE_BYTES and not made:
                    log_notes([f"{problem}, which takes a while to make. {cure}"])
                try:
                    self._made = made = stamp, forks.kept_in_child(_upgraded_copy(db, path, threads))
                except (duckdb.Error, OSError) as error:
                    raise StoreError(f"{problem}, which could not be made ({summary(error)}). {cure}") from error
            return made[1].cursor()

    def drop(self) -> None:
        self._made = None


def _upgraded_copy(db: Transaction, source: Path | None, threads: int | None) -> Connection:
    config: dict[str, Any] = {"threads": threads} if threads else {}
    with _private_folder() as folder:
        copy_database(db, file := folder / (source.name if source else "copy.duckdb"), source)
        file.chmod(0o600)
        with duckdb.connect(file, config=config) as connection:
            migrate.upgrade(Transaction(connection, catalog_of(connection), db.schema), db.format or 0)
            connection.execute("CHECKPOINT")
        return duckdb.connect(file, read_only=True, config=config)


@contextmanager
def _private_folder() -> Iterator[Path]:
    """DuckDB cannot write a file without a name. So a shell removes the folder, when told or when this process dies."""
    import subprocess

    folder = Path(tempfile.gettempdir(), f"hashdb-{uuid.uuid4().hex}")
    command = ["/bin/sh", "-c", 'read -r done; command -p rm -rf -- "$0"', str(folder)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as remover:
        try:
            folder.mkdir(0o700)
            yield folder
        finally:
            remover.communicate(b"\n")
