"""What a request may hold. No field is ever read as a path, a URL or SQL."""

import base64
import json
import re
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema, model_validator

from hashdb.errors import InputError
from hashdb.limits import MAX_EXAMPLES, MAX_LABELS_A_ROW, MAX_LAST_K, MAX_MODALITIES, MAX_WIDTH
from hashdb.schema import Catalog, Words, normalize_label
from hashdb.search.request import MAX_LABEL_WEIGHT
from hashdb.settings import DEFAULT_CLASSES, DEFAULT_ITEMS, DEFAULT_K, DEFAULT_RADIUS, Missing, OnConflict, Rank, Train
from hashdb.storage import filters
from hashdb.storage.transaction import literal, quoted

MAX_BODY_BYTES = 32 * 2**20
#: Of the ids, labels, metadata, vectors and pictures in any answer.
MAX_ANSWER_BYTES = 64 * 2**20
#: Also bounds `rerank`.
MAX_K = 1000
MAX_EFFORT = 100
MAX_QUERIES = 100
#: k times the number of queries.
MAX_HITS = 10_000
#: Of `duplicates`. A larger answer is refused.
MAX_PAIRS = 100_000
#: The items of an ingest, or the ids of a delete.
MAX_BATCH = 10_000
MAX_FILTERS = 16
#: The values of an `in` filter, or of a list in metadata.
MAX_VALUES = 1000
#: The columns asked of a search, or the metadata columns of an ingest.
MAX_COLUMNS = 100
MAX_CHARACTERS = 100_000


def _up_to(most: int, least: int = 0) -> Any:
    """Stops at a list's first bad element, since an error for each could outweigh the body many times."""
    return Field(min_length=least, max_length=most, fail_fast=True)


def _decoded(text: object) -> bytes:
    try:
        if isinstance(text, str):
            return base64.b64decode(text, validate=True)
    except ValueError:
        pass
    raise ValueError("a picture is its file's bytes in base64")


# DuckDB's parser would take a NUL for the end of a filter.
Text = Annotated[str, Field(max_length=MAX_CHARACTERS, pattern=r"^[^\x00]*$")]
Integer = Annotated[int, Field(ge=-(2**63), lt=2**63)]
Id = Text | Integer
Scalar = Text | bool | Integer | float
Value = Scalar | Annotated[list[Scalar], _up_to(MAX_VALUES)] | None
Vector = Annotated[list[float], _up_to(MAX_WIDTH, 1)]
Picture = Annotated[bytes, BeforeValidator(_decoded), WithJsonSchema({"type": "string", "contentEncoding": "base64"})]
Labels = Annotated[list[Text | Integer], _up_to(MAX_LABELS_A_ROW)]
Ids = Annotated[list[Id], _up_to(MAX_BATCH, 1)]
Columns = Annotated[list[Text], _up_to(MAX_COLUMNS)]


class Body(BaseModel):
    # A misspelt field is refused, or else a filter could silently not apply.
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, use_attribute_docstrings=True)


class Filter(Body):
    column: Text
    """`id`, `round` or a metadata column."""
    operator: Literal["=", "!=", "<", "<=", ">", ">=", "in", "contains", "is", "is not", "icontains"]
    """To `is` and `is not`, null also means the empty string. `is not` keeps nulls, and `icontains` ignores case."""
    value: Value
    """A list for `in`. Null goes with `=`, `!=`, `is` and `is not`."""

    @model_validator(mode="after")
    def _value_suits_operator(self) -> Self:
        if isinstance(self.value, list) != (self.operator == "in"):
            raise ValueError("'in' takes a list, and the other operators take one value")
        if self.value is None and self.operator not in ("=", "!=", "is", "is not"):
            raise ValueError("null goes only with '=', '!=', 'is' and 'is not'")
        return self

    def sql(self, stored: Catalog) -> str:
        """Its text is only ever a known column or a literal."""
        if self.column not in (known := {"id": stored.id_type, "round": "INTEGER", **stored.metadata}):
            raise InputError(f"There is no column {self.column!r}. Filters take {', '.join(known)}.")
        column, values = quoted(self.column), self.value if isinstance(self.value, list) else [self.value]
        value = ", ".join(self._literal(value, known[self.column]) for value in values) or "NULL"
        equal = f"coalesce({column}::VARCHAR, '') = ''" if self.value is None else f"{column} = {value}"
        lowered = f"cast_to_type(lower({column}::VARCHAR), {column}), lower({literal(str(self.value))})"
        tests = {"is": equal, "is not": f"({equal}) IS NOT TRUE", "in": f"{column} IN ({value})"}
        tests |= {"contains": f"contains({column}, {value})", "icontains": f"contains({lowered})"}
        if self.value is None:
            tests |= {"=": f"{column} IS NULL", "!=": f"{column} IS NOT NULL"}
        return tests.get(self.operator, f"{column} {self.operator} {value}")

    def _literal(self, value: object, kind: str) -> str:
        """DuckDB casts text, a literal or a column, to the other side's type, and rounds: '5.4' would equal 5."""
        if not isinstance(value, str):
            is_text = kind.startswith("VARCHAR") and self.operator[0] not in "<>"
            return literal(json.dumps(value)) if is_text else repr(value)
        is_exact = re.match(r"\w*INT(EGER)?\b|DECIMAL", kind) and re.fullmatch(r"-?[0-9]+\.[0-9]+", value)
        return value if is_exact else literal(value)


class Scope(Body):
    labels: Labels = []
    """Only items with any of these labels."""
    filters: Annotated[list[Filter], _up_to(MAX_FILTERS)] = Field([], validation_alias=AliasChoices("filters", "where"))
    """Only items that pass them all. The field may also be called `where`."""

    @property
    def is_given(self) -> bool:
        return bool(self.filters or self.labels)

    def conditions(self, stored: Catalog) -> str:
        return " AND ".join(given.sql(stored) for given in self.filters)

    def sql(self, stored: Catalog) -> str | None:
        """Of the filters and the labels."""
        labels = tuple(normalize_label(label) or "" for label in self.labels) or None
        return filters.Filter(self.conditions(stored) or None, labels).sql() or None


class Selection(Scope):
    as_of: int | None = Field(None, ge=1)


class Queries(Body):
    vectors: Annotated[list[Vector], _up_to(MAX_QUERIES, 1)] | None = None
    texts: Annotated[list[Text], _up_to(MAX_QUERIES, 1)] | None = None
    pictures: Annotated[list[Picture], _up_to(MAX_QUERIES, 1)] | None = None

    @property
    def batches(self) -> list[list[Any]]:
        return [batch for batch in (self.vectors, self.texts, self.pictures) if batch]

    @property
    def query(self) -> list[Any] | None:
        """For the library. It is always a list, since a lone string could name a .npy file."""
        return [*map(Words, self.texts)] if self.texts else self.vectors or self.pictures


class Search(Selection, Queries):
    """Give `id`, or `modality` with one of `vectors`, `texts` and `pictures`; or `keywords`, alone or with either."""

    modality: Text | None = None
    id: Id | Annotated[list[Id], _up_to(MAX_QUERIES, 1)] | None = None
    """More like this stored item, or like each of these. It is itself left out."""
    like: Annotated[list[Id], _up_to(MAX_EXAMPLES)] = []
    """Examples of what to find, alone or with a query. They are left out of the hits, as are those it is `unlike`."""
    unlike: Annotated[list[Id], _up_to(MAX_EXAMPLES)] = []
    keywords: Text | Annotated[list[Text], _up_to(MAX_QUERIES, 1)] | None = None
    """Ranks the text in the metadata by BM25. A list has one string for each query."""
    k: int = Field(DEFAULT_K, ge=1, le=MAX_K)
    offset: int = Field(0, ge=0)
    """How many of each query's hits to pass over."""
    group_by: Text | None = None
    """A column. Then `k` and `offset` count its values, each with up to `group_size` hits."""
    group_size: int = Field(1, ge=1, le=MAX_K)
    radius: float | None = None
    last_k: int | None = Field(None, ge=1, le=MAX_LAST_K)
    rank: Rank | None = None
    """The default is the store's own."""
    effort: float = Field(1.0, gt=0, le=MAX_EFFORT)
    """With a rank by the vectors: more misses fewer neighbours."""
    exact: bool = False
    """With a rank by the vectors: miss none, and give true distances."""
    label_weight: float | None = Field(None, ge=0, le=MAX_LABEL_WEIGHT)
    """With `blend`: how much the class counts."""
    rerank: int | None = Field(None, ge=1, le=MAX_K)
    columns: Columns = []
    """`labels`, `round` or metadata to return. `*` is all of those. A modality's name gives its vectors."""
    thumbnails: bool = False
    explain: bool = False
    """Answer with the search's plan and what it read, in place of its hits."""

    @property
    def queries(self) -> int:
        batch = self.vectors or self.texts or self.pictures or (self.keywords if self.id is None else self.id)
        return len(batch) if isinstance(batch, list) else 1

    @model_validator(mode="after")
    def _one_bounded_query(self) -> Self:
        if (len(self.batches) + (self.id is not None) or bool(self.like or self.keywords is not None)) != 1:
            raise ValueError("give exactly one of vectors, texts, pictures and id, or like or keywords alone")
        if self.batches and self.modality is None:
            raise ValueError("name the modality to search")
        if self.queries * (self.k + self.offset) * self.group_size > MAX_HITS:
            raise ValueError(
                f"k, with any offset and group_size, times the number of queries is limited to {MAX_HITS:,}"
            )
        return self


class Browse(Selection):
    k: int = Field(ge=1, le=MAX_K)
    name: Text | None = None
    """Only items whose id holds this."""
    label: Text | None = None
    """Only items that have this too."""


class Spell(Body):
    text: Text
    besides: Text | None = None


class ItemFile(Body):
    id: Id
    picture: bool = False


class Seen(Body):
    id: Id
    expected_labels: Labels


class Edit(Seen):
    labels: Labels
    cells: dict[Text, Text | None] = Field(max_length=MAX_COLUMNS)
    """By column, text that is read as the column's type."""


class Get(Body):
    ids: Ids
    columns: Columns = ["*"]
    """As in a search."""
    thumbnails: bool = False
    missing: Missing = "error"


class Classify(Queries):
    """Give one of `vectors`, `texts` and `pictures`."""

    modality: Text
    k: int = Field(DEFAULT_CLASSES, ge=1, le=MAX_K)

    @model_validator(mode="after")
    def _one_bounded_query(self) -> Self:
        if len(self.batches) != 1:
            raise ValueError("give exactly one of vectors, texts and pictures")
        if len(self.batches[0]) * self.k > MAX_HITS:
            raise ValueError(f"k times the number of queries is limited to {MAX_HITS:,}")
        return self


class Duplicates(Body):
    modality: Text
    radius: float = Field(DEFAULT_RADIUS, ge=0, le=2)
    """The largest 1 - cosine."""


class Review(Body):
    modality: Text
    k: int = Field(DEFAULT_ITEMS, ge=1, le=MAX_K)


class Item(Body):
    """`vectors`, `texts` and `pictures` are keyed by modality."""

    id: Id | None = None
    labels: Labels = []
    vectors: dict[Text, Vector] = Field({}, max_length=MAX_MODALITIES)
    texts: dict[Text, Text] = Field({}, max_length=MAX_MODALITIES)
    pictures: dict[Text, Picture] = Field({}, max_length=MAX_MODALITIES)
    metadata: dict[Text, Value] = Field({}, max_length=MAX_COLUMNS)


class Add(Body):
    items: Annotated[list[Item], _up_to(MAX_BATCH, 1)]
    on_conflict: OnConflict = "error"


class Ingest(Add):
    train: Train = "always"


class Change(Item):
    """What is left out stays as it is. An empty list of labels, or a null in the metadata, clears that."""

    id: Id
    expected_labels: Labels | None = None
    """Unless the item has just these, in any order, nothing is changed and the status is 409."""


class Update(Scope):
    """Give `items`, or else `set` with `filters` or `labels`."""

    items: Annotated[list[Change], _up_to(MAX_BATCH, 1)] | None = None
    set: dict[Text, Value] | None = Field(None, min_length=1, max_length=MAX_COLUMNS)
    """Values, and never expressions, for `labels` or metadata columns."""
    missing: Missing = "error"

    @model_validator(mode="after")
    def _all_change_the_same(self) -> Self:
        if (self.items is not None) == self.is_given or self.is_given != (self.set is not None):
            raise ValueError("give either items, or set with filters or labels")
        changed = [("labels" in item.model_fields_set, {*item.metadata}, {*item.texts}) for item in self.items or ()]
        if others := [row for row, own in enumerate(changed) if own != changed[0]]:
            raise ValueError(f"items.{others[0]} sets other fields than items.0. Send them apart")
        return self


class Delete(Scope):
    """Give `ids`, or else `filters` or `labels`."""

    ids: Ids | None = None
    missing: Missing = "error"

    @model_validator(mode="after")
    def _one_choice(self) -> Self:
        if (self.ids is not None) == self.is_given:
            raise ValueError("give either ids, or filters or labels")
        return self


class Sync(Scope):
    """Only items that pass the `filters` and `labels` may be deleted. What no item has a key for stays as it is."""

    items: Annotated[list[Item], _up_to(MAX_BATCH)]
    force: bool = False
    """Go on even if there are no items, they lack over half of those in scope, or they would undo most of a reembed."""
    dry_run: bool = False


class RenameLabel(Body):
    old: Text | Integer
    new: Text | Integer | None
    """Null takes the label off every item."""
    expected_items: dict[Text, int] = Field({}, max_length=2)
    """Unless these labels have just so many items, nothing is changed and the status is 409."""


class Alter(Body):
    rename: dict[Text, Text] = Field({}, max_length=MAX_COLUMNS)
    drop: Columns = []
    types: dict[Text, Text] = Field({}, max_length=MAX_COLUMNS)
    rank: Rank | None = None


class NewVector(Body):
    id: Id
    vector: Vector


class Reembed(Body):
    """A request cannot name a model, which the server would have to fetch and run."""

    modality: Text
    items: Annotated[list[NewVector], _up_to(MAX_BATCH, 1)]
