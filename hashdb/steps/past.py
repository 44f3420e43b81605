"""What earlier rounds left for the next one."""

from dataclasses import dataclass, field

import pyarrow as pa

from hashdb.chunks.batches import text_columns
from hashdb.chunks.choices import Choices
from hashdb.chunks.layout import Context
from hashdb.chunks.source import Verbatim
from hashdb.learners.methods import learner_for, settle
from hashdb.learners.rows import Arrays
from hashdb.settings import Settings
from hashdb.steps.handle import Handle
from hashdb.storage import catalog, functions
from hashdb.version import Version


@dataclass(frozen=True)
class Past:
    settings: Settings
    context: Context
    #: None before the first round.
    stored: catalog.Catalog | None = None
    classes: list[str] = field(default_factory=list)
    state: Arrays = field(default_factory=dict)
    versions: functions.Functions = field(default_factory=functions.Functions)
    newest: Version = field(default_factory=dict)

    def text_columns(self, asked: Choices) -> Verbatim:
        """A metadata column that has held text stays text, even in a CSV file where it looks like numbers."""
        kinds = self.stored.metadata if self.stored else {}
        with_values = self.context.remembered.metadata
        names = [name for name, kind in kinds.items() if kind == "VARCHAR"]
        spellings = {spelled.lower() for name in names for spelled in (name, name.removesuffix("_"))}
        return text_columns(asked, self.context, spellings.intersection(with_values))


def load(handle: Handle) -> Past:
    """Call it during the writer's turn, so that it stays true until the commit."""
    if handle.database.exists():
        with handle.connected() as connection:
            if handle.has_store(connection):
                stored = catalog.load(connection)
                settings = settle(handle.asked, stored.settings)
                context = Context(
                    Choices(**stored.layout),
                    stored.modalities,
                    pa.string() if stored.id_type == "VARCHAR" else pa.int64(),
                    stored.next_id,
                    learner_for(settings.method).one_modality,
                )
                versions = functions.Functions().refreshed(connection)
                state = functions.load_state(connection)
                return Past(
                    settings, context, stored, catalog.classes(connection), state, versions, versions.newest(connection)
                )
    settings = settle(handle.asked)
    return Past(settings, Context(one_modality=learner_for(settings.method).one_modality))
