"""What the server sends back. Ids are always strings, since many JSON readers round integers past 2**53."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from hashdb.schema import Content


class Answer(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True, ser_json_bytes="base64", ser_json_inf_nan="null")


class Problem(Answer):
    detail: str


class Health(Answer):
    status: Literal["ok"]


class Modality(Answer):
    width: int
    content: Content | None = None
    """What its encoder reads, if it has one."""
    encoder: str | None = None
    revision: str | None = None
    takes_words: bool = False
    """Whether its pictures can be searched by `texts`."""
    query_prefix: str | None = None
    document_prefix: str | None = None


class Info(Answer):
    """The fields of `hashdb info`, and `writable`."""

    model_config = ConfigDict(extra="allow")

    store: str
    """The file's name, without its folder."""
    writable: bool
    items: int
    rounds: int
    classes: int
    rank: str
    """That of a search that names none."""
    label_weight: dict[str, float]
    """The blend's default, by modality."""
    id_type: str
    modalities: dict[str, Modality]
    metadata: dict[str, str]
    """Each column's SQL type."""


class Round(Answer):
    round: int
    ingested_at: datetime
    rows: int
    new_classes: int
    trained: bool
    train_seconds: float
    score: float | None
    """How well the previous version did on this round's labelled rows, from 0 to 1. A fall is drift."""


class Label(Answer):
    label: str
    items: int
    example: str
    """The id of one of them."""


class Stored(Answer):
    """The fields that may be null are there only if they were asked for."""

    id: str
    labels: list[str] | None = None
    round: int | None = None
    metadata: dict[str, Any] | None = None
    vectors: dict[str, list[float] | None] | None = None
    """By modality."""
    thumbnail: str | None = None
    """A JPEG in base64, or null for an item without a picture."""


class Items(Answer):
    items: list[Stored]


class Listing(Items):
    total: int


class Defaults(Answer):
    #: By modality, that of a search that names none; and those that the page offers.
    ranks: dict[str, str]
    offered: list[str]
    keywords: bool


class Spelling(Answer):
    #: As it would be stored. None for what a file means by no label.
    label: str | None
    items: int
    #: For a new label, one in use that it may be a slip for.
    near: str | None


class Original(Answer):
    path: str | None
    picture: str | None


class Hit(Stored):
    query: int
    distance: int | float


class Hits(Answer):
    hits: list[Hit]


class Plan(Answer):
    """The fields of `hashdb query --explain`."""

    model_config = ConfigDict(extra="allow")

    plan: str


class Prediction(Answer):
    query: int
    label: str
    probability: float
    novelty: float
    """The share of the labelled items that fit in better than the query does."""


class Predictions(Answer):
    predictions: list[Prediction]


class Pair(Answer):
    id: str
    other: str
    distance: float


class Pairs(Answer):
    pairs: list[Pair]


class Doubt(Answer):
    id: str
    label: str
    suggested: str
    probability: float
    """Of the suggested label."""


class Doubts(Answer):
    items: list[Doubt]


class Suggestion(Answer):
    id: str
    suggested: str | None
    """Null until the store has two classes."""
    probability: float | None


class Suggestions(Answer):
    items: list[Suggestion]


class Ingested(Answer):
    round: int | None
    """Null if no round was made."""
    rows: int
    skipped: int
    replaced: int
    unchanged: int
    new_classes: list[str]
    trained: bool
    score: float | None
    notes: list[str]


class Added(Answer):
    ids: list[str]
    """Of the items that were stored, in order."""
    skipped: int
    replaced: int
    new_classes: list[str]
    notes: list[str]


class Updated(Answer):
    updated: int
    skipped: int
    new_classes: list[str]
    notes: list[str]


class Synced(Answer):
    rows: int
    """That are new."""
    updated: int
    deleted: int
    unchanged: int
    examples: dict[str, list[str]]
    """The first few ids that are `added`, `updated` and `deleted`."""
    notes: list[str]


class Altered(Answer):
    rank: str | None
    notes: list[str]


class Deleted(Answer):
    deleted: int
