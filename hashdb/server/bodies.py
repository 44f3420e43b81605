"""What a request may hold. No field is ever read as a path, a URL or SQL."""

import base64
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema, model_validator

from hashdb.limits import MAX_LABELS_A_ROW, MAX_LAST_K, MAX_MODALITIES, MAX_WIDTH
from hashdb.search.request import MAX_LABEL_WEIGHT
from hashdb.server import request_limits as limits
from hashdb.settings import DEFAULT_CLASSES, DEFAULT_ITEMS, DEFAULT_K, DEFAULT_RADIUS, Missing, OnConflict, Rank, Train


def _up_to(most: int, least: int = 0, description: str | None = None) -> Any:
    """Stops at a list's first bad element, since an error for each could outweigh the body many times."""
    return Field(min_length=least, max_length=most, fail_fast=True, description=description)


def _decoded(text: object) -> bytes:
    try:
        if isinstance(text, str):
            return base64.b64decode(text, validate=True)
    except ValueError:
        pass
    raise ValueError("a picture is its file's bytes in base64")


# DuckDB's parser would take a NUL for the end of a filter.
Text = Annotated[str, Field(max_length=limits.MAX_CHARACTERS, pattern=r"^[^\x00]*$")]
Integer = Annotated[int, Field(ge=-(2**63), lt=2**63)]
Id = Text | Integer
Scalar = Text | bool | Integer | float
Value = Scalar | Annotated[list[Scalar], _up_to(limits.MAX_VALUES)] | None
Vector = Annotated[list[float], _up_to(MAX_WIDTH, 1)]
Picture = Annotated[bytes, BeforeValidator(_decoded), WithJsonSchema({"type": "string", "contentEncoding": "base64"})]
Labels = Annotated[list[Text | Integer], _up_to(MAX_LABELS_A_ROW)]
Ids = Annotated[list[Id], _up_to(limits.MAX_BATCH, 1)]
Columns = Annotated[list[Text], _up_to(limits.MAX_COLUMNS)]


class Body(BaseModel):
    # A misspelt field is refused, or else a filter could silently not apply.
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, use_attribute_docstrings=True)


class Filter(Body):
    column: Text
    """`id`, `round` or a metadata column."""
    operator: Literal["=", "!=", "<", "<=", ">", ">=", "in", "contains"]
    value: Value
    """A list for `in`. Null goes with `=` and `!=`."""

    @model_validator(mode="after")
    def _value_suits_operator(self) -> Self:
        if isinstance(self.value, list) != (self.operator == "in"):
            raise ValueError("'in' takes a list, and the other operators take one value")
        if self.value is None and self.operator not in ("=", "!="):
            raise ValueError("null goes only with '=' and '!='")
        return self


Filters = Annotated[list[Filter], _up_to(limits.MAX_FILTERS)]


class Search(Body):
    """Give `id`, or `modality` with one of `vectors`, `texts` and `pictures`; or `keywords`, alone or with either."""

    modality: Text | None = None
    vectors: Annotated[list[Vector], _up_to(limits.MAX_QUERIES, 1)] | None = None
    texts: Annotated[list[Text], _up_to(limits.MAX_QUERIES, 1)] | None = None
    pictures: Annotated[list[Picture], _up_to(limits.MAX_QUERIES, 1)] | None = None
    id: Id | Annotated[list[Id], _up_to(limits.MAX_QUERIES, 1)] | None = None
    """More like this stored item, or like each of these. It is itself left out."""
    keywords: Text | Annotated[list[Text], _up_to(limits.MAX_QUERIES, 1)] | None = None
    """Ranks the text in the metadata by BM25. A list has one string for each query."""
    k: int = Field(DEFAULT_K, ge=1, le=limits.MAX_K)
    offset: int = Field(0, ge=0)
    """How many of each query's hits to pass over."""
    labels: Labels = []
    """Only items with any of these labels."""
    filters: Filters = []
    """Only items that pass them all."""
    radius: float | None = Field(None, ge=0)
    as_of: int | None = Field(None, ge=1)
    last_k: int | None = Field(None, ge=1, le=MAX_LAST_K)
    rank: Rank = "hamming"
    effort: float = Field(1.0, gt=0, le=limits.MAX_EFFORT)
    """With `cosine` or `blend`: more misses fewer neighbours."""
    exact: bool = False
    """With `cosine` or `blend`: miss none, and give true distances."""
    label_weight: float | None = Field(None, ge=0, le=MAX_LABEL_WEIGHT)
    """With `blend`: how much the class counts."""
    rerank: int | None = Field(None, ge=1, le=limits.MAX_K)
    columns: Columns = []
    """`labels`, `round` or metadata to return. `*` is all of those. A modality's name gives its vectors."""
    thumbnails: bool = False

    @property
    def queries(self) -> int:
        batch = self.vectors or self.texts or self.pictures or (self.keywords if self.id is None else self.id)
        return len(batch) if isinstance(batch, list) else 1

    @model_validator(mode="after")
    def _one_bounded_query(self) -> Self:
        batches = [batch for batch in (self.vectors, self.texts, self.pictures) if batch]
        if (len(batches) + (self.id is not None) or self.keywords is not None) != 1:
            raise ValueError("give exactly one of vectors, texts, pictures and id, or keywords alone")
        if batches and self.modality is None:
            raise ValueError("name the modality to search")
        if self.queries * (self.k + self.offset) > limits.MAX_HITS:
            raise ValueError(f"k, with any offset, times the number of queries is limited to {limits.MAX_HITS:,}")
        return self


class Get(Body):
    ids: Ids
    columns: Columns = ["*"]
    """As in a search."""
    thumbnails: bool = False
    missing: Missing = "error"


class Classify(Body):
    """Give one of `vectors`, `texts` and `pictures`."""

    modality: Text
    vectors: Annotated[list[Vector], _up_to(limits.MAX_QUERIES, 1)] | None = None
    texts: Annotated[list[Text], _up_to(limits.MAX_QUERIES, 1)] | None = None
    pictures: Annotated[list[Picture], _up_to(limits.MAX_QUERIES, 1)] | None = None
    k: int = Field(DEFAULT_CLASSES, ge=1, le=limits.MAX_K)

    @model_validator(mode="after")
    def _one_bounded_query(self) -> Self:
        batches = [batch for batch in (self.vectors, self.texts, self.pictures) if batch]
        if len(batches) != 1:
            raise ValueError("give exactly one of vectors, texts and pictures")
        if len(batches[0]) * self.k > limits.MAX_HITS:
            raise ValueError(f"k times the number of queries is limited to {limits.MAX_HITS:,}")
        return self


class Duplicates(Body):
    modality: Text
    radius: float = Field(DEFAULT_RADIUS, ge=0, le=2)
    """The largest 1 - cosine."""


class Review(Body):
    modality: Text
    k: int = Field(DEFAULT_ITEMS, ge=1, le=limits.MAX_K)


class Item(Body):
    """`vectors`, `texts` and `pictures` are keyed by modality."""

    id: Id | None = None
    labels: Labels = []
    vectors: dict[Text, Vector] = Field({}, max_length=MAX_MODALITIES)
    texts: dict[Text, Text] = Field({}, max_length=MAX_MODALITIES)
    pictures: dict[Text, Picture] = Field({}, max_length=MAX_MODALITIES)
    metadata: dict[Text, Value] = Field({}, max_length=limits.MAX_COLUMNS)


class Add(Body):
    items: Annotated[list[Item], _up_to(limits.MAX_BATCH, 1)]
    on_conflict: OnConflict = "error"


class Ingest(Add):
    train: Train = "always"


class Change(Body):
    """What is left out stays as it is. An empty list of labels, or a null in the metadata, clears that."""

    id: Id
    labels: Labels = []
    metadata: dict[Text, Value] = Field({}, max_length=limits.MAX_COLUMNS)

    @property
    def changed(self) -> tuple[bool, set[str]]:
        return "labels" in self.model_fields_set, set(self.metadata)


class Update(Body):
    items: Annotated[list[Change], _up_to(limits.MAX_BATCH, 1)]
    missing: Missing = "error"

    @model_validator(mode="after")
    def _all_change_the_same(self) -> Self:
        if others := [row for row, item in enumerate(self.items) if item.changed != self.items[0].changed]:
            raise ValueError(f"items.{others[0]} sets other fields than items.0. Send them apart")
        return self


class Delete(Body):
    ids: Ids
    missing: Missing = "error"
