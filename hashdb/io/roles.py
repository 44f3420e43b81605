"""Which column plays which role: by the user's choices, then by what the store already has, then by name and type."""

import re
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hashdb.errors import InputError, Message, Option
from hashdb.io import relations
from hashdb.io.hints import ColumnOptions, Context
from hashdb.io.source import ROLE, SAVED_RANGE, UNNAMED, first_few, is_index, normalize_name
from hashdb.io.types import dotted_names, is_list, is_number, is_numbers, is_spark_vector, mostly, mostly_true
from hashdb.io.vector_text import LIKE_A_NUMBER, NUMBER, VECTOR_WIDTH, is_raw_numbers, packs_numbers, prints_numbers
from hashdb.schema import PICTURE_SUFFIXES, Content, Encoder, Modality
from hashdb.settings import Settings

#: Metadata of these names is kept with `_` added.
RESERVED = ("id", "labels", "round", "distance", "query", "arrival")
#: What a tokenizer adds to a dataset. Padded, they would pass for vectors.
TOKENS = ("input_ids", "attention_mask", "token_type_ids")
#: Pixels by row and column: 1x1, r1c1, 1_1 or pixel_1_1. Other names with two numbers are a run for each first one.
_GRID = re.compile(r"(?i)(?:(\D*?)[_. ]?(?=\d+x)|r(?=\d+_?c)|(pixel|px|)_?(?=\d+_))(\d+)(?:x|_?c|_)(\d+)")
_BRACKETED = re.compile(r"(?i)^\s*[\[({]([-+\d.,e\s\N{MINUS SIGN}]|nan|inf|true|false)+[\])}]\s*$")

#: A title, and each column by its number.
Run = tuple[str, dict[int, str]]
#: The columns of a vector, and its title.
Found = tuple[list[str], str]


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
    #: From an export: what made the vectors, and the columns about its pictures, by their names in a checked batch.
    encoders: dict[str, Encoder] = field(default_factory=dict)
    pictures: dict[str, str] = field(default_factory=dict)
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
        *((name, own.column) for name, own in context.modalities.items() if own.column and own.encoder),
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
    shown = [column for column, _ in schema.contents.values() if first[column].type in (pa.string(), pa.null())]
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
        own, kind = context.modalities.get(modality), first[columns[0]].type
        # Words may end in ".png", and a path need not. Where the store knows which its strings are, it decides.
        if len(columns) == 1 and own and own.encoder and _is_for_encoder(columns[0], first[columns[0]], own):
            schema.contents[modality] = (columns[0], own.encoder.content)
        elif len(columns) == 1 and (content := content_of(first[columns[0]])):
            known = own.encoder if own and pa.types.is_string(kind) else None
            schema.contents[modality] = (columns[0], known.content if known else content)
        else:
            schema.vectors[modality] = columns


def _is_for_encoder(name: str, column: pa.Array, own: Modality) -> bool:
    """Words such as "[1]" or a hash stay words in the column that has always held them, unless they spell a vector."""

    def spells_vector(cell: str) -> bool:
        count = len(NUMBER.findall(cell))
        return (count == own.width or (count >= VECTOR_WIDTH and "." in cell)) and bool(
            _BRACKETED.search(cell) or prints_numbers(cell)
        )

    if column.type == pa.string() and normalize_name(name) == normalize_name(own.column or ""):
        return not mostly_true(column, spells_vector)
    return bool(own.column) and column.type == pa.null()


def _take_exported(free: "Columns", schema: Schema, is_new: bool) -> None:
    for column in free.first.schema:
        stated = relations.stated(column)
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
        elif stated["role"] in ("thumbnail", "original"):
            schema.pictures[f"hashdb_{stated['role']}:{stated['modality']}"] = column.name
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


class Columns:
    """The columns that have no role yet. A name finds a column, or else a run of numbered ones."""

    def __init__(self, source: str, first: pa.RecordBatch, notes: list[str]) -> None:
        self.source, self.first, self._notes = source, first, notes
        self._free: dict[str, str] = {}
        for place, column in enumerate(first.schema.names):
            key, marks = normalize_name(column), first.schema[place].metadata or {}
            if SAVED_RANGE in marks:
                notes.append(
                    f"The column {column!r} is a pandas index, saved as a range. If Arrow sorted the rows before they "
                    "were written, its values are on the wrong rows. Saving with index=True makes sure."
                )
            if is_index(column, place):
                notes.append("Left out a column of row numbers that has no name. To use it as the ids, call it 'id'.")
            elif not key and first.column(place).null_count < len(first):
                raise InputError(
                    f"{source}: column {place + 1} has values but no name. The first row must be the header."
                )
            elif key in self._free:
                raise InputError(f"{source}: the columns {self._free[key]!r} and {column!r} have the same name.")
            elif key.startswith("hashdb_") and ROLE not in marks:
                notes.append(f"Left out the column {column!r}: names that start with hashdb_ are the store's own.")
            elif key:
                self._free[key] = column
        self._runs = self._find_runs()

    def _find_runs(self) -> dict[str, Run]:
        runs: dict[str, Run] = {}
        grids: dict[str, dict[tuple[int, int], str]] = {}
        for column in self._free.values():
            if numbered := re.fullmatch(r"(.*?)[_. ]?(\d+)", column.strip()):
                title = numbered[1] or UNNAMED
                runs.setdefault(normalize_name(title), (title, {}))[1][int(numbered[2])] = column
                if cell := _GRID.fullmatch(column.strip()):
                    grids.setdefault(cell[1] or cell[2] or UNNAMED, {})[int(cell[3]), int(cell[4])] = column
        # A grid comes first, so that its rows are not each taken for a vector.
        whole = {normalize_name(title): (title, _row_by_row(grid)) for title, grid in grids.items()}
        return {key: run for key, run in (whole | runs).items() if len(run[1]) > 1}

    def has(self, name: str) -> bool:
        return normalize_name(name) in self._free

    def find(self, name: str) -> list[str]:
        if self.has(name):
            return [self._free[normalize_name(name)]]
        if "," in name or "..." in name:
            return self._listed(name)
        title, run = self._runs.get(normalize_name(name), ("", {}))
        run = {number: column for number, column in run.items() if self.has(column)}
        if run and (gaps := set(range(min(min(run), 1), min(max(run), len(run) + 1))) - set(run)):
            raise InputError(
                f"{self.source}: the columns {title}_N skip number {min(gaps)}, so they are not a whole vector. "
                "Add the column, or name each of them with ",
                Option("metadata"),
                ".",
            )
        return [run[number] for number in sorted(run)]

    def _listed(self, names: str) -> list[str]:
        """As in `a,b,c`, or `a...c` for those and all between them. Empty unless each is there."""
        columns, order = [], list(self._free)
        for part in names.split(","):
            ends = list(map(normalize_name, part.split("...")))
            if not all(map(self.has, ends)):
                return []
            columns += [self._free[key] for key in order[order.index(ends[0]) : order.index(ends[-1]) + 1]]
        return list(dict.fromkeys(columns))

    def take(self, name: str | None, required: bool = False) -> list[str]:
        columns = self.find(name) if name is not None else []
        if name is not None and required and not columns:
            raise InputError(
                f"{self.source}: there is no column {name!r}, or it has two roles. "
                f"The columns are {first_few(dotted_names(self.first.schema))}."
            )
        return [self._free.pop(normalize_name(column)) for column in columns]

    def rest(self) -> list[str]:
        return list(self._free.values())

    def vectors(self, untyped: bool, has_one: bool = False) -> list[Found]:
        """Less usual forms count only where there is no other vector, since beside one they are likelier metadata."""
        lists = [column for column in self.rest() if _wide_enough(column, _widest(self.first[column], untyped))]
        runs = self._numeric_runs()
        tokens = [column for column in lists if _holds_tokens(column, self.first[column])]
        if has_one or runs or len(tokens) < len(lists) or self.has("text") or self.has("image"):
            lists = [column for column in lists if column not in tokens]
            for column in tokens:
                problem = f"The column {column!r} is kept as metadata, since its lists look like ids, not vectors."
                self._notes.append(Message(problem, " Otherwise pass ", Option("modality", {"NAME": column}), "."))
        if not (has_one or lists or runs):
            lists = [column for column in self.rest() if column not in tokens and _hides_vector(column, self.first)]
        return [([column], column.strip()) for column in lists] + runs

    def _numeric_runs(self) -> list[Found]:
        found, taken = [], set[str]()
        for title, run in self._runs.values():
            columns = [self.first[column] for column in run.values() if self.has(column) and column not in taken]
            # One bad cell makes a CSV column text. The run is still a vector, so that the cell is refused.
            numeric = sum(is_number(column.type) or mostly(column, LIKE_A_NUMBER) for column in columns)
            is_vector = _wide_enough(title, len(columns)) and 2 * numeric > len(columns)
            if is_vector and min(run) <= 1 and not self.has(title):
                found.append((self.find(title), title))
                taken.update(run.values())
        return found


def _row_by_row(grid: dict[tuple[int, int], str]) -> dict[int, str]:
    rows, places = zip(*grid, strict=True)
    top, left, width = min(rows), min(places), max(places) - min(places) + 1
    return {(row - top) * width + place - left: column for (row, place), column in grid.items()}


def _wide_enough(name: str, width: int) -> bool:
    return width >= VECTOR_WIDTH or (width > 0 and normalize_name(name) in ("image", "text"))


def _holds_tokens(name: str, column: pa.Array) -> bool:
    """Lists of integers, of many lengths. A few of another length are damaged vectors, and will be refused."""
    if normalize_name(name) in TOKENS:
        return True
    if pa.types.is_string(column.type) and mostly(column, r"^[\s\[({][-\d,\s]*[\])}]\s*$"):
        lengths = pc.count_substring_regex(column, r"\d+")
    elif is_list(column.type) and pa.types.is_integer(column.type.value_type):
        lengths = pc.list_value_length(column)
    else:
        return False
    odd = len(lengths := lengths.drop_null()) - (pc.mode(lengths)[0]["count"].as_py() if len(lengths) else 0)
    return 4 * odd > len(lengths) and normalize_name(name) not in ("image", "text")


def _hides_vector(name: str, first: pa.RecordBatch) -> bool:
    """Numbers as text, in quotes, nested, or in Spark's struct. Hashes look like packed ones, so those need a name."""
    column, is_named = first[name], bool(re.search(r"(?i)emb|vec|feat", name))
    if pa.types.is_string(column.type):
        return mostly_true(
            column,
            lambda cell: (
                (is_named and (prints_numbers(cell) or packs_numbers(cell)))
                or (cell.count(".") >= VECTOR_WIDTH and prints_numbers(cell))
                or (normalize_name(name) in ("image", "text") and prints_numbers(cell))
            ),
        )
    if pa.types.is_binary(column.type):
        return (is_named or normalize_name(name) == "image") and mostly_true(column, is_raw_numbers)
    if is_list(column.type) and pa.types.is_string(column.type.value_type):
        return mostly_true(column, _quotes_numbers)
    if is_list(column.type) and is_list(column.type.value_type):
        return mostly_true(column, _nests_one_vector)
    return is_spark_vector(column.type)


def _quotes_numbers(cell: list[str | None]) -> bool:
    numbers = [text for text in cell if text and NUMBER.fullmatch(text)]
    return len(cell) >= VECTOR_WIDTH and 2 * len(numbers) > len(cell) and any("." in text for text in numbers)


def _nests_one_vector(cell: list[object]) -> bool:
    values = np.squeeze(np.array(cell, object))
    return values.ndim == 1 and len(values) >= VECTOR_WIDTH and isinstance(values[0], float)


def _widest(column: pa.Array, untyped: bool) -> int:
    """The most numbers in a cell. Lists of floats that are all null so far are taken to be vectors."""
    if is_numbers(column.type):
        widest = pc.max(pc.list_value_length(column)).as_py()
        if widest is None:
            return VECTOR_WIDTH if pa.types.is_floating(column.type.value_type) else 0
        return int(widest)
    if untyped and pa.types.is_string(column.type) and mostly_true(column, _BRACKETED.search):
        return int(pc.max(pc.count_substring_regex(column, r"[^\s,\[\]]+")).as_py())
    return 0


def _is_numbers(cell: str) -> bool:
    return bool(_BRACKETED.search(cell)) or prints_numbers(cell) or packs_numbers(cell)


def content_of(column: pa.Array) -> Content | None:
    """None for numbers, in whatever form."""
    if pa.types.is_binary(column.type):
        return None if mostly_true(column, is_raw_numbers) else "pictures"
    if pa.types.is_struct(column.type) and {"bytes", "path"} & set(column.type.names):
        return "pictures"
    if not pa.types.is_string(column.type) or mostly_true(column, _is_numbers):
        return None
    return "pictures" if mostly(column, rf"(?i)({'|'.join(map(re.escape, PICTURE_SUFFIXES))})$") else "text"
