"""Brings a store to the current format. A store's format is the number of the last migration applied to it."""

from importlib.resources import files
from pathlib import Path

import duckdb

from hashdb.errors import StoreError
from hashdb.storage.sqltext import Connection, one

FOLDER = Path(str(files("hashdb.migrations")))


def scripts() -> list[Path]:
    return sorted(FOLDER.glob("[0-9][0-9][0-9][0-9]_*.sql"))


def stored_format(connection: Connection, name: str) -> int:
    """0 where the database holds no store. A format from a later release is refused."""
    try:
        number = int(one(connection, "SELECT max(format) FROM hashdb_migrations"))
    except duckdb.CatalogException:
        return 0
    if number > len(scripts()):
        raise StoreError(
            f"{name} is in format {number}, and this hashdb reads up to format {len(scripts())}. Upgrade hashdb."
        )
    return number


def create(connection: Connection) -> None:
    """Runs inside the first round's transaction, so a first round that fails leaves no store."""
    connection.execute("CREATE TABLE hashdb_migrations (format INTEGER NOT NULL, name VARCHAR NOT NULL)")
    for script in scripts():
        apply(connection, script)


def apply(connection: Connection, script: Path) -> None:
    """The caller's transaction makes the script and its record land together."""
    connection.execute(script.read_text())
    connection.execute("INSERT INTO hashdb_migrations VALUES (?, ?)", [int(script.name[:4]), script.stem])
