"""Which column plays which role: by the user's choices, then by what the store already has, then by name and type."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import pyarrow as pa

from hashdb.errors import InputError, Option
from hashdb.io import exports
from hashdb.io.column_options import ColumnOptions
from hashdb.io.columns import Columns, content_of
from hashdb.io.source import normalize_name
from hashdb.schema import Content, Encoder, Modality
from hashdb.settings import Settings

#: Metadata of these names is kept with `_` added.
RESERVED = ("id", "labels", "round", "distance", "query", "arrival")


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


@dataclass
class Schema:
    """The values are the chunk's own column names. A run of columns is several."""

    id: str | None = None
    labels: list[str] = field(default_factory=list)
    multi_hot: bool = False
    vectors: dict[str, list[str]] = field(default_factory=dict)
    #: Modalities that an encoder must make from pictures or words.
    contents: dict[str, tuple[str, Content]] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)
    #: The rows come from a store. Other callers state roles too, but have no codes.
    exported: bool = False
    #: Those of the store that an export came from.
    settings: Settings | None = None
    #: From an export: what made the vectors, and the pictures' thumbnails.
    encoders: dict[str, Encoder] = field(default_factory=dict)
    thumbnails: dict[str, str] = field(default_factory=dict)
    #: What the store remembers once this chunk is in.
    remembered: ColumnOptions = field(default_factory=ColumnOptions)
    notes: list[str] = field(default_factory=list)

    def roles(self) -> dict[str, str]:
        """Column -> its role, in words."""

        def span(columns: list[str]) -> str:
            return columns[0] if len(columns) == 1 else f"{columns[0]} ... {columns[-1]}"

        roles = {self.id: "id"} if self.id else {}
        roles |= {span(self.labels): "labels"} if self.labels else {}
        roles |= dict.fromkeys(self.metadata.values(), "metadata")
        roles |= {span(columns): f"modality {name}" for name, columns in self.vectors.items()}
        return roles | {column: f"modality {name}, encoded" for name, (column, _) in self.contents.items()}


def infer_schema(name: str, first: pa.RecordBatch, untyped: bool, asked: ColumnOptions, context: Context) -> Schema:
    """`first` is the chunk's first batch."""
    schema = Schema(remembered=context.remembered)
    free = Columns(name, first, schema.notes)
    _take_exported(free, schema, is_new=context.id_type is None)
    old = schema.remembered
    forced = [column for choice in asked.metadata for column in free.take(choice, required=True)]

    id_columns = free.take(asked.id_column, required=True) or ([] if schema.id else free.take(old.id_column))
    schema.labels = schema.labels or free.take(asked.label_column, required=True) or free.take(old.label_column)
    # A column that was metadata stays so, even if it is called id or label.
    forced += [column for choice in ("id", "label", "labels") if choice in old.metadata for column in free.take(choice)]
    schema.id = next(iter(id_columns or ([schema.id] if schema.id else free.take("id"))), None)
    if not schema.labels:
        if free.has("label") and free.has("labels"):
            raise InputError(
                f"{name}: both 'label' and 'labels' could be the labels. Choose with ", Option("label_column"), "."
            )
        schema.labels = free.take("labels") or free.take("label")
    schema.multi_hot = asked.multi_hot or old.multi_hot

    named = {modality: free.take(column, required=True) for modality, column in asked.modalities.items()}
    earlier = [
        *old.modalities.items(),
        *((name, name) for name in context.modalities if normalize_name(name) not in old.metadata),
    ]
    for modality, column in earlier:
        if not named.get(modality) and modality not in schema.vectors:
            named[modality] = free.take(column)
    forced += [column for choice in old.metadata for column in free.take(choice)]
    chosen = asked.modalities or old.modalities
    if free.rest() and not (context.one_modality and chosen):
        has_one = bool(schema.vectors) or any(_is_vector(first, columns) for columns in named.values() if columns)
        for columns, title in free.vectors(untyped, has_one):
            named.setdefault(normalize_name(title) if normalize_name(title) in ("image", "text") else title, columns)
            free.take(title)
    _sort_modalities(first, {name: columns for name, columns in named.items() if columns}, context, schema)
    if not schema.vectors:
        for modality in ("image", "text"):
            columns = free.find(modality)
            content = content_of(first[columns[0]]) if columns and modality not in schema.contents else None
            if content == ("pictures" if modality == "image" else "text"):
                schema.contents[modality] = (free.take(modality)[0], content)

    # Words and paths are worth seeing in a result, so they are kept beside the vectors made from them.
    shown = [column for column, _ in schema.contents.values() if pa.types.is_string(first[column].type)]
    kept = {*forced, *free.rest(), *shown, *schema.metadata.values()}
    metadata = _named_metadata(name, [column for column in first.schema.names if column in kept], schema.notes)
    # DuckDB ignores the case of ASCII letters alone, so a stored column is called by its own spelling.
    spellings = {normalize_name(title): title for title in context.metadata}
    schema.metadata = {spellings.get(normalize_name(title), title): column for title, column in metadata.items()}
    settled = [column for column in kept if column not in shown and first[column].null_count < len(first)]
    recast = {
        normalize_name(column) for column in (asked.id_column, asked.label_column, *asked.modalities.values()) if column
    }
    schema.remembered = ColumnOptions(
        asked.id_column or old.id_column,
        asked.label_column or old.label_column,
        schema.multi_hot,
        {**old.modalities, **asked.modalities},
        sorted({*old.metadata, *map(normalize_name, [*asked.metadata, *settled])} - recast),
    )
    return schema


def _is_vector(first: pa.RecordBatch, columns: list[str]) -> bool:
    return len(columns) > 1 or not content_of(first[columns[0]])


def _sort_modalities(first: pa.RecordBatch, named: dict[str, list[str]], context: Context, schema: Schema) -> None:
    for modality, columns in named.items():
        if len(columns) == 1 and (content := content_of(first[columns[0]])):
            # Words may end in ".png", and a path need not. Where the store knows which its strings are, it decides.
            stored = context.modalities[modality].encoder if modality in context.modalities else None
            is_string = pa.types.is_string(first[columns[0]].type)
            schema.contents[modality] = (columns[0], stored.content if stored and is_string else content)
        else:
            schema.vectors[modality] = columns


def _take_exported(free: Columns, schema: Schema, is_new: bool) -> None:
    for column in free.first.schema:
        stated = exports.stated(column)
        if not stated or not free.take(column.name):
            continue
        if stated["role"] == "id":
            schema.id = column.name
            if is_new:
                # An older export states neither, and a later one may state more than this release knows.
                with suppress(KeyError, TypeError):
                    schema.settings = Settings(**stated["settings"])
                    schema.remembered = ColumnOptions(**stated["columns"])
        elif stated["role"] == "code":
            schema.exported = True
        elif stated["role"] == "labels":
            schema.labels = [column.name]
        elif stated["role"] == "metadata":
            schema.metadata[column.name] = column.name
        elif stated["role"] == "thumbnail":
            schema.thumbnails[stated["modality"]] = column.name
        elif stated["role"] == "modality":
            schema.vectors[stated["modality"]] = [column.name]
            if stated["encoder"]:
                schema.encoders[stated["modality"]] = Encoder(*stated["encoder"])


def _named_metadata(source: str, columns: list[str], notes: list[str]) -> dict[str, str]:
    metadata: dict[str, str] = {}
    for column in columns:
        name = column.strip()
        if normalize_name(name) in RESERVED:
            name = f"{normalize_name(name)}_"
            notes.append(f"The column {column!r} is kept as {name!r}, since results have a column of that name.")
            if name in map(normalize_name, columns):
                raise InputError(
                    f"{source}: the column {column!r} would be kept as {name!r}, which is taken. Rename one."
                )
        metadata[name] = column
    return metadata
