"""What the user and the store say of a chunk, before any of its columns has a role."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import pyarrow as pa

from hashdb.checks import keyed_by_modality, one_of, several
from hashdb.io.source import UNNAMED, normalize_name
from hashdb.schema import Modality
from hashdb.settings import DEFAULT_ENCODING, DecimalMark


@dataclass(frozen=True)
class ColumnOptions:
    """What the user said about columns. A store remembers it for later chunks."""

    id_column: str | None = None
    label_column: str | None = None
    multi_hot: bool = False
    modalities: Mapping[str, str] = field(default_factory=dict)  # name -> column
    metadata: Sequence[str] = ()

    @classmethod
    def of(
        cls,
        id_column: str | None,
        label_column: str | None,
        multi_hot: bool,
        modality: Mapping[str, str | Sequence[str]] | None,
        metadata: str | Sequence[str],
    ) -> "ColumnOptions":
        """From a caller's keywords."""
        # A frame's columns may be named by numbers, which become strings.
        id_column, label_column = (None if name is None else str(name) for name in (id_column, label_column))
        kept = [str(name) for name in several(metadata) if name is not None]
        # Several columns are one choice, as on the command line.
        chosen = keyed_by_modality("modality", modality)
        modalities = {name: ",".join(map(str, several(columns))) for name, columns in chosen.items()}
        return cls(id_column, label_column, bool(multi_hot), modalities, kept)


@dataclass(frozen=True)
class TextFormat:
    """What a text file, or a workbook, does not say of itself."""

    encoding: str = DEFAULT_ENCODING
    #: The mark before a number's fraction. None leaves it to the file to show.
    decimal: DecimalMark | None = None
    #: In a file of changes, a blank cell clears the stored value, where it would otherwise leave it alone.
    clear_blanks: bool = False

    def __post_init__(self) -> None:
        if self.decimal is not None:
            one_of("decimal", self.decimal, DecimalMark)


@dataclass(frozen=True)
class Context:
    """What the store brings to the reading of a chunk."""

    remembered: ColumnOptions = field(default_factory=ColumnOptions)
    modalities: Mapping[str, Modality] = field(default_factory=dict)
    id_type: pa.DataType | None = None
    next_id: int = 0
    #: The method takes one modality, so once the user has named it other vectors are metadata.
    one_modality: bool = False
    #: Each metadata column, and its SQL type.
    metadata: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Hints:
    """Its names are normalized. Each is worked out on demand, since rows that are already in memory need none."""

    asked: ColumnOptions = field(default_factory=ColumnOptions)
    context: Context = field(default_factory=Context)
    format: TextFormat = field(default_factory=TextFormat)
    #: The rows are changes, so a key that a row lacks is not a null.
    changes: bool = False
    #: The file describes the rows of another, so a column with no name is not a vector.
    beside: bool = False
    #: The rows are queries, so a lone column of numbers is one vector.
    queries: bool = False

    @cached_property
    def id(self) -> str:
        return normalize_name(self.asked.id_column or self.context.remembered.id_column or "id")

    @cached_property
    def label(self) -> str:
        return normalize_name(self.asked.label_column or self.context.remembered.label_column or "label")

    @cached_property
    def stored_text(self) -> set[str]:
        """Metadata that has held text stays text, even in a file where it looks like numbers."""
        return self._stored(["VARCHAR"]) & {*self.context.remembered.metadata}

    @cached_property
    def stored_integers(self) -> set[str]:
        return self._stored(kind for kind in self.context.metadata.values() if kind.endswith(("INT", "INTEGER")))

    @cached_property
    def stored_typed(self) -> set[str]:
        return self._stored(set(self.context.metadata.values()) - {"VARCHAR"})

    @cached_property
    def text(self) -> set[str]:
        """Columns whose cells must not be taken for numbers or dates."""
        words = (normalize_name(own.column) for own in self.context.modalities.values() if own.column)
        names = {self.label, "labels", *self.stored_text, *words}
        return names | {self.id} if self.context.id_type == pa.string() else names - {self.id}

    @cached_property
    def modalities(self) -> set[str]:
        """The columns that the user has made modalities, now or for an earlier chunk."""
        choices = {**self.context.remembered.modalities, **self.asked.modalities}.values()
        return {normalize_name(name) for choice in choices for name in (choice, *choice.split(","))}

    @cached_property
    def known(self) -> set[str]:
        """Names that have a role, and so mark a row as the header or an array as a column."""
        usual = ("id", "label", "labels", "image", "text", *self.context.modalities, *self.asked.metadata)
        return {self.id, self.label, *self.modalities, *map(normalize_name, usual)}

    @cached_property
    def unnamed(self) -> str:
        """The column for vectors that have no name in their file. They join a store's only modality."""
        if self.asked.modalities or len(self.context.modalities) != 1:
            return UNNAMED
        [name] = self.context.modalities
        return self.context.remembered.modalities.get(name, name)

    def _stored(self, types: Iterable[str]) -> set[str]:
        wanted = set(types)
        names = [name.lower() for name, kind in self.context.metadata.items() if kind in wanted]
        return {*names, *(name.removesuffix("_") for name in names)}
