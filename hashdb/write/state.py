"""What earlier rounds left for the next one."""

from contextlib import suppress
from dataclasses import dataclass, field, replace

import pyarrow as pa

from hashdb.errors import InputError
from hashdb.hash_function import Version
from hashdb.hashing.methods import learner_for, resolve_settings
from hashdb.hashing.rows import Arrays
from hashdb.io.column_options import ColumnOptions
from hashdb.io.roles import Context
from hashdb.settings import Settings
from hashdb.storage import catalog, versions
from hashdb.storage.handle import Handle


@dataclass(frozen=True)
class StoreState:
    handle: Handle
    settings: Settings
    context: Context
    #: None before the first round.
    stored: catalog.Catalog | None = None
    classes: list[str] = field(default_factory=list)
    learner: Arrays = field(default_factory=dict)
    functions: versions.Functions = field(default_factory=versions.Functions)
    newest: Version = field(default_factory=dict)

    def require_store(self) -> catalog.Catalog:
        if self.stored is None:
            raise self.handle.missing()
        return self.stored

    def inheriting(self, old: Settings | None) -> "StoreState":
        """A new store takes an export's settings, unless those that the user asked for do not go with them."""
        with suppress(InputError):
            if old and self.stored is None:
                return replace(self, settings=resolve_settings(old.inherited(self.handle.asked)))
        return self


def context_of(stored: catalog.Catalog, settings: Settings) -> Context:
    return Context(
        ColumnOptions(**stored.column_options),
        stored.modalities,
        pa.string() if stored.id_type == "VARCHAR" else pa.int64(),
        stored.next_id,
        learner_for(settings.method).one_modality,
        [name for name, kind in stored.metadata.items() if kind == "VARCHAR"],
        list(stored.metadata),
    )


def load(handle: Handle) -> StoreState:
    """Under the write lock, it stays true until the commit."""
    if handle.database.exists():
        with handle.connected() as db:
            if handle.format(db):
                stored, functions = handle.catalog(db), versions.Functions().refreshed(db)
                settings = resolve_settings(handle.asked, stored.settings)
                learned = catalog.classes(db), versions.load_state(db), functions, functions.newest(db)
                return StoreState(handle, settings, context_of(stored, settings), stored, *learned)
    settings = resolve_settings(handle.asked)
    return StoreState(handle, settings, Context(one_modality=learner_for(settings.method).one_modality))
