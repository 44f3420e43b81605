"""What earlier rounds left for the next one."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import pyarrow as pa

from hashdb.errors import InputError
from hashdb.hash_function import Version
from hashdb.hashing.methods import learner_for, resolve_settings
from hashdb.hashing.rows import Arrays
from hashdb.io.hints import ColumnOptions, Context
from hashdb.schema import Catalog
from hashdb.settings import Settings
from hashdb.storage import catalog, versions
from hashdb.storage.database import Database
from hashdb.storage.transaction import Transaction


class Learned(NamedTuple):
    classes: list[str]
    arrays: Arrays
    functions: versions.Functions
    newest: Version


@dataclass(frozen=True)
class StoreState:
    database: Database
    settings: Settings
    context: Context
    #: None before the first round.
    stored: Catalog | None = None
    #: The settings given to `connect`.
    asked: Mapping[str, object] = field(default_factory=dict)

    @property
    def is_pinning(self) -> bool:
        """Whether another rank has been asked for than the store has pinned."""
        return bool(self.stored and self.settings != self.stored.settings)

    def require_store(self) -> Catalog:
        if self.stored is None:
            raise self.database.missing()
        return self.stored

    @contextmanager
    def reading(self, users_sql: bool = False) -> Iterator[Transaction]:
        """The store that this is the state of. The user's SQL gets a transaction in which it cannot write."""
        with self.database.read(users_sql=users_sql) as db:
            self.database.check_unchanged(db, self.stored)
            yield db

    def learned(self, only: Sequence[str] | None = None) -> Learned:
        """With the whole of the learner's state, or only the arrays whose names start with one of these."""
        if self.stored is None:
            return Learned([], {}, versions.Functions(), {})
        with self.reading() as db:
            functions = versions.Functions().refreshed(db)
            return Learned(catalog.classes(db), versions.load_state(db, only), functions, functions.newest(db))

    @cached_property
    def all_learned(self) -> Learned:
        return self.learned()

    def inheriting(self, old: Settings | None) -> "StoreState":
        """A new store takes an export's settings, unless those that the user asked for do not go with them."""
        with suppress(InputError):
            if old and self.stored is None:
                return replace(self, settings=resolve_settings(old.inherited(self.asked)))
        return self


def context_of(stored: Catalog, settings: Settings) -> Context:
    return Context(
        ColumnOptions(**stored.column_options),
        stored.modalities,
        pa.string() if stored.id_type == "VARCHAR" else pa.int64(),
        stored.counts.next_id,
        learner_for(settings.method).one_modality,
        stored.metadata,
    )


def load(database: Database, asked: Mapping[str, object]) -> StoreState:
    """Under the write lock, it stays true until the commit."""
    if stored := database.to_write():
        settings = resolve_settings(asked, stored.settings) if asked else stored.settings
        return StoreState(database, settings, context_of(stored, settings), stored, asked)
    settings = resolve_settings(asked)
    return StoreState(database, settings, Context(one_modality=learner_for(settings.method).one_modality), asked=asked)
