"""Brings a store to the current format. A store's format is the number of the last migration applied to it."""

import re
from functools import cache
from importlib import import_module
from importlib.resources import files
from pathlib import Path
from string import Template

from hashdb.errors import StoreError
from hashdb.settings import Settings
from hashdb.storage import catalog, interface
from hashdb.storage.transaction import Transaction

PACKAGE = "hashdb.migrations"


@cache
def scripts() -> list[Path]:
    return sorted(Path(str(files(PACKAGE))).glob("[0-9][0-9][0-9][0-9]_*.sql"))


def is_old(format: int) -> bool:
    return 0 < format < len(scripts())


def tables() -> list[str]:
    """Those that a store in the current format has."""
    made = "".join(script.read_text() for script in scripts())
    names = {"hashdb_migrations"}
    for verb, name in re.findall(r"(CREATE|DROP) TABLE \$\{db\}\.(\w+)", made):
        names = names | {name} if verb == "CREATE" else names - {name}
    return sorted(names)


def stored_format(db: Transaction, name: str) -> int:
    """0 where the collection holds no store. A format from a later release is refused."""
    if not any(map(db.is_schema, collections(db))):
        return 0
    number = int(db.one(f"SELECT max(format) FROM {db}.hashdb_migrations"))
    if number > len(scripts()):
        raise StoreError(
            f"{name} is in format {number}, and this hashdb reads up to format {len(scripts())}. Upgrade hashdb."
        )
    return number


def collections(db: Transaction) -> list[str]:
    """The schemas of this database that hold a store."""
    tables = db.run("SELECT database_name, schema_name FROM duckdb_tables() WHERE table_name = 'hashdb_migrations'")
    return sorted(schema for database, schema in tables if database == db.catalog)


def create(db: Transaction, settings: Settings, id_type: str) -> None:
    """Runs inside the first round's transaction, so a first round that fails leaves no store."""
    db.run(f"CREATE SCHEMA IF NOT EXISTS {db}")
    db.run(f"CREATE TABLE {db}.hashdb_migrations (format INTEGER NOT NULL, name VARCHAR NOT NULL)")
    _apply(db, 0, settings, id_type)


def upgrade(db: Transaction, format: int) -> None:
    """From `format`. The caller's transaction makes the migrations and their records land together."""
    if is_old(format):
        _apply(db, format, catalog.settings(db), catalog.entry_types(db)[0])


def _apply(db: Transaction, format: int, settings: Settings, id_type: str) -> None:
    for number, script in enumerate(scripts()[format:], format + 1):
        db.run(Template(script.read_text()).substitute(db=db))
        if script.with_suffix(".py").exists():
            import_module(f"{PACKAGE}.{script.stem}").upgrade(db, settings, id_type)
        db.insert("hashdb_migrations", format=number, name=script.stem)
    interface.install(db)
