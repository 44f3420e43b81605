"""What `connect` does to an existing file: check its format, upgrade it, and compare its settings."""

from hashdb.errors import StoreError
from hashdb.storage import catalog, interface, migrate
from hashdb.storage.handle import Handle


def check(handle: Handle) -> None:
    database, stored = handle.database, 0
    if database.exists():
        with handle.connected() as connection:
            stored = migrate.stored_format(connection, database.name)
    if not stored and handle.read_only:
        raise handle.missing()
    if 0 < stored < len(migrate.scripts()):
        _upgrade(handle, stored)
    if handle.asked:
        from hashdb.hashing.methods import resolve_settings

        saved = None
        if stored:
            with handle.reading() as connection:
                saved = catalog.load(connection).settings
        resolve_settings(handle.asked, saved)


def _upgrade(handle: Handle, stored: int) -> None:
    """Even for a read-only store, since an older file must keep opening. A failed step leaves the format before it."""
    database = handle.database
    try:
        with database.write_lock():
            for number, script in list(enumerate(migrate.scripts(), 1))[stored:]:
                with database.write() as connection:
                    # Another process may have done it while this one waited.
                    if migrate.stored_format(connection, database.name) < number:
                        migrate.apply(connection, script)
                        if number == len(migrate.scripts()):
                            now = catalog.load(connection)
                            interface.install(connection, now.settings.bits, now.id_type, list(now.metadata))
    except StoreError as error:
        raise type(error)(f"Upgrading {database.name} from format {stored} failed. {error}") from error
