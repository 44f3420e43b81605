"""Which column plays which role: by the user's choices, then by what the store already has, then by name and type."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from hashdb.chunks.folders import PICTURE_SUFFIXES
from hashdb.chunks.source import folded
from hashdb.chunks.types import is_number, is_numbers, mostly
from hashdb.errors import InputError
from hashdb.modality import Content, Encoder, Modality

#: A list or a run of columns is a modality from this many numbers up.
VECTOR_WIDTH = 8
#: Metadata of these names is kept with `_` added.
RESERVED = ("id", "labels", "round", "distance", "query", "arrival")
#: An export states each column's role, as JSON under this key of its field, so that nothing is guessed again.
ROLE = b"hashdb"


@dataclass(frozen=True)
class Choices:
    """What the user said about columns. A store remembers it for later chunks."""

    id_column: str | None = None
    label_column: str | None = None
    multi_hot: bool = False
    modalities: Mapping[str, str] = field(default_factory=dict)  # name -> column
    metadata: Sequence[str] = ()


@dataclass(frozen=True)
class Context:
    """What the store brings to the reading of a chunk."""

    remembered: Choices = Choices()
    modalities: Mapping[str, Modality] = field(default_factory=dict)
    id_type: pa.DataType | None = None
    next_id: int = 0
    #: The method takes one modality, so once the user has named it other vectors are metadata.
    one_modality: bool = False


@dataclass
class Layout:
    """The values are the chunk's own column names. A run of columns is several."""

    id: str | None = None
    labels: list[str] = field(default_factory=list)
    multi_hot: bool = False
    vectors: dict[str, list[str]] = field(default_factory=dict)
    #: Modalities that an encoder must make from pictures or words.
    contents: dict[str, tuple[str, Content]] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)
    #: From an export: what made the vectors, and the pictures' thumbnails.
    encoders: dict[str, Encoder] = field(default_factory=dict)
    thumbnails: dict[str, str] = field(default_factory=dict)
    #: What the store remembers once this chunk is in.
    choices: Choices = Choices()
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


def choose(name: str, first: pa.RecordBatch, untyped: bool, asked: Choices, context: Context) -> Layout:
    """`first` is the chunk's first batch."""
    layout, old = Layout(), context.remembered
    free = _Columns(name, first, layout.notes)
    _take_exported(free, layout)
    forced = [column for choice in asked.metadata for column in free.take(choice, required=True)]

    id_columns = free.take(asked.id_column, required=True) or free.take(old.id_column) or free.take("id")
    layout.id = id_columns[0] if id_columns else None
    layout.labels = layout.labels or free.take(asked.label_column, required=True) or free.take(old.label_column)
    if not layout.labels:
        if free.has("label") and free.has("labels"):
            raise InputError(f"{name}: both 'label' and 'labels' could be the labels. Choose with --label-column.")
        layout.labels = free.take("labels") or free.take("label")
    layout.multi_hot = asked.multi_hot or old.multi_hot

    named = {modality: free.take(column, required=True) for modality, column in asked.modalities.items()}
    earlier = [
        *old.modalities.items(),
        *((name, name) for name in context.modalities if folded(name) not in old.metadata),
    ]
    for modality, column in earlier:
        if not named.get(modality) and modality not in layout.vectors:
            named[modality] = free.take(column)
    forced += [column for choice in old.metadata for column in free.take(choice)]
    chosen = asked.modalities or old.modalities
    if not (context.one_modality and chosen):
        for columns, title in free.vector_like(untyped):
            named.setdefault(folded(title) if folded(title) in ("image", "text") else title, columns)
            free.take(title)
    _sort_modalities(first, {name: columns for name, columns in named.items() if columns}, context, layout)
    if not layout.vectors:
        for modality in ("image", "text"):
            columns = free.find(modality)
            content = _content(first[columns[0]]) if columns and modality not in layout.contents else None
            if content == ("pictures" if modality == "image" else "text"):
                layout.contents[modality] = (free.take(modality)[0], content)

    # Words and paths are worth seeing in a result, so they are kept beside the vectors made from them.
    shown = [column for column, _ in layout.contents.values() if pa.types.is_string(first[column].type)]
    kept = {*forced, *free.rest(), *shown, *layout.metadata.values()}
    layout.metadata = _named_metadata(name, [column for column in first.schema.names if column in kept], layout.notes)
    settled = [column for column in kept if column not in shown and first[column].null_count < len(first)]
    layout.choices = Choices(
        asked.id_column or old.id_column,
        asked.label_column or old.label_column,
        layout.multi_hot,
        {**old.modalities, **asked.modalities},
        sorted(
            {*old.metadata, *map(folded, [*asked.metadata, *settled])} - set(map(folded, asked.modalities.values()))
        ),
    )
    return layout


class _Columns:
    """The columns that have no role yet. A name finds a column, or else a run of numbered ones."""

    def __init__(self, source: str, first: pa.RecordBatch, notes: list[str]) -> None:
        self.source, self.first = source, first
        self._free: dict[str, str] = {}
        for place, column in enumerate(first.schema.names):
            key = folded(column)
            if re.fullmatch(r"__index_level_\d+__|unnamed: 0", key) or (not key and place == 0):
                notes.append("Left out an index column that has no name. To use it as the ids, call it 'id'.")
            elif not key and first.column(place).null_count < len(first):
                raise InputError(
                    f"{source}: column {place + 1} has values but no name. The first row must be the header."
                )
            elif key in self._free:
                raise InputError(f"{source}: the columns {self._free[key]!r} and {column!r} have the same name.")
            elif key.startswith("hashdb_") and not first.schema[place].metadata:
                notes.append(f"Left out the column {column!r}: names that start with hashdb_ are the store's own.")
            elif key:
                self._free[key] = column
        self._runs = self._find_runs()

    def _find_runs(self) -> dict[str, tuple[str, dict[int, str]]]:
        runs: dict[str, tuple[str, dict[int, str]]] = {}
        for column in self._free.values():
            if numbered := re.fullmatch(r"(.*?)[_. ]?(\d+)", column.strip()):
                title = numbered[1] or "vector"
                runs.setdefault(folded(title), (title, {}))[1][int(numbered[2])] = column
        return {key: run for key, run in runs.items() if len(run[1]) > 1}

    def has(self, name: str) -> bool:
        return folded(name) in self._free

    def find(self, name: str) -> list[str]:
        if self.has(name):
            return [self._free[folded(name)]]
        title, run = self._runs.get(folded(name), ("", {}))
        run = {number: column for number, column in run.items() if self.has(column)}
        if run and (gaps := set(range(min(min(run), 1), min(max(run), len(run) + 1))) - set(run)):
            raise InputError(
                f"{self.source}: the columns {title}_N skip number {min(gaps)}, so they are not a whole vector. "
                "Add the column, or name each of them with --metadata."
            )
        return [run[number] for number in sorted(run)]

    def take(self, name: str | None, required: bool = False) -> list[str]:
        columns = self.find(name) if name is not None else []
        if name is not None and required and not columns:
            names = self.first.schema.names
            listing = ", ".join(names[:12]) + (", ..." if len(names) > 12 else "")
            raise InputError(
                f"{self.source}: there is no column {name!r}, or it has two roles. The columns are {listing}."
            )
        return [self._free.pop(folded(column)) for column in columns]

    def rest(self) -> list[str]:
        return list(self._free.values())

    def vector_like(self, untyped: bool) -> list[tuple[list[str], str]]:
        def wide_enough(name: str, width: int) -> bool:
            return width >= VECTOR_WIDTH or (width > 0 and folded(name) in ("image", "text"))

        found = [
            ([column], column.strip())
            for column in self.rest()
            if wide_enough(column, _widest(self.first[column], untyped))
        ]
        for title, run in self._runs.values():
            columns = [self.first[column] for column in run.values() if self.has(column)]
            # One bad cell makes a CSV column text. The run is still a vector, so that the cell is refused.
            numeric = sum(is_number(column.type) or mostly(column, r"^\s*[-+.]?\d[-+\d.,eE\s]*$") for column in columns)
            if (
                wide_enough(title, len(columns))
                and 2 * numeric > len(columns)
                and min(run) <= 1
                and not self.has(title)
            ):
                found.append((self.find(title), title))
        return found


def _widest(column: pa.Array, untyped: bool) -> int:
    """The most numbers in a cell. Lists of floats that are all null so far are taken to be vectors."""
    if is_numbers(column.type):
        widest = pc.max(pc.list_value_length(column)).as_py()
        if widest is None:
            return VECTOR_WIDTH if pa.types.is_floating(column.type.value_type) else 0
        return int(widest)
    if untyped and _spells_vectors(column):
        return int(pc.max(pc.count_substring_regex(column, r"[^\s,\[\]]+")).as_py())
    return 0


def _spells_vectors(column: pa.Array) -> bool:
    return mostly(column, r"(?i)^\s*[\[({]([-+\d.,e\s]|nan|inf|true|false)+[\])}]\s*$")


def _content(column: pa.Array) -> Content | None:
    if pa.types.is_binary(column.type) or (
        pa.types.is_struct(column.type) and {"bytes", "path"} & set(column.type.names)
    ):
        return "pictures"
    if not pa.types.is_string(column.type) or _spells_vectors(column):
        return None
    return "pictures" if mostly(column, rf"(?i)({'|'.join(map(re.escape, PICTURE_SUFFIXES))})$") else "text"


def _sort_modalities(first: pa.RecordBatch, named: dict[str, list[str]], context: Context, layout: Layout) -> None:
    for modality, columns in named.items():
        if len(columns) == 1 and (content := _content(first[columns[0]])):
            # Words may end in ".png", and a path need not. Where the store knows which its strings are, it decides.
            stored = context.modalities[modality].encoder if modality in context.modalities else None
            is_string = pa.types.is_string(first[columns[0]].type)
            layout.contents[modality] = (columns[0], stored.content if stored and is_string else content)
        else:
            layout.vectors[modality] = columns


def _take_exported(free: _Columns, layout: Layout) -> None:
    for column in free.first.schema:
        stated = json.loads((column.metadata or {}).get(ROLE, "{}"))
        if not stated or not free.take(column.name):
            continue
        if stated["role"] == "labels":
            layout.labels = [column.name]
        elif stated["role"] == "metadata":
            layout.metadata[column.name] = column.name
        elif stated["role"] == "thumbnail":
            layout.thumbnails[stated["modality"]] = column.name
        elif stated["role"] == "modality":
            layout.vectors[stated["modality"]] = [column.name]
            if stated["encoder"]:
                layout.encoders[stated["modality"]] = Encoder(*stated["encoder"])


def _named_metadata(source: str, columns: list[str], notes: list[str]) -> dict[str, str]:
    metadata: dict[str, str] = {}
    for column in columns:
        name = column.strip()
        if folded(name) in RESERVED:
            name = f"{folded(name)}_"
            notes.append(f"The column {column!r} is kept as {name!r}, since results have a column of that name.")
            if name in map(folded, columns):
                raise InputError(
                    f"{source}: the column {column!r} would be kept as {name!r}, which is taken. Rename one."
                )
        metadata[name] = column
    return metadata
