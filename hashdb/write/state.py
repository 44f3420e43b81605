"""What earlier rounds left for the next one."""

from dataclasses import dataclass, field

import pyarrow as pa

from hashdb.hash_function import Version
from hashdb.hashing.methods import learner_for, resolve_settings
from hashdb.hashing.rows import Arrays
from hashdb.io.batches import text_columns
from hashdb.io.column_options import ColumnOptions
from hashdb.io.roles import Context
from hashdb.io.source import Verbatim
from hashdb.settings import Settings
from hashdb.storage import catalog, functions
from hashdb.storage.handle import Handle


@dataclass(frozen=True)
class StoreState:
    settings: Settings
    context: Context
    #: None before the first round.
    stored: catalog.Catalog | None = None
    classes: list[str] = field(default_factory=list)
    state: Arrays = field(default_factory=dict)
    versions: functions.Functions = field(default_factory=functions.Functions)
    newest: Version = field(default_factory=dict)

    def text_columns(self, asked: ColumnOptions) -> Verbatim:
        """A metadata column that has held text stays text, even in a CSV file where it looks like numbers."""
        kinds = self.stored.metadata if self.stored else {}
        with_values = self.context.remembered.metadata
        names = [name for name, kind in kinds.items() if kind == "VARCHAR"]
        spellings = {spelled.lower() for name in names for spelled in (name, name.removesuffix("_"))}
        return text_columns(asked, self.context, spellings.intersection(with_values))


def load(handle: Handle) -> StoreState:
    """Call it during the writer's turn, so that it stays true until the commit."""
    if handle.database.exists():
        with handle.connected() as connection:
            if handle.has_store(connection):
                stored = catalog.load(connection)
                settings = resolve_settings(handle.asked, stored.settings)
                context = Context(
                    ColumnOptions(**stored.layout),
                    stored.modalities,
                    pa.string() if stored.id_type == "VARCHAR" else pa.int64(),
                    stored.next_id,
                    learner_for(settings.method).one_modality,
                )
                versions = functions.Functions().refreshed(connection)
                state = functions.load_state(connection)
                return StoreState(
                    settings, context, stored, catalog.classes(connection), state, versions, versions.newest(connection)
                )
    settings = resolve_settings(handle.asked)
    return StoreState(settings, Context(one_modality=learner_for(settings.method).one_modality))
