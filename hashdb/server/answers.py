"""What the server sends back. Ids are always strings, since many JSON readers round integers past 2**53."""

import json
import re
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict

from hashdb.errors import Option, spelled
from hashdb.schema import Content
from hashdb.server.bodies import Alter, Ingest, Search, Sync, Update

_WRITING = Ingest.model_fields | Update.model_fields | Sync.model_fields | Alter.model_fields


def in_json_terms(text: str) -> str:
    """A request has only some of the options. A later sentence that advises another is left out."""

    def spell(option: Option) -> str:
        if option.name in _WRITING or (option.name in Search.model_fields and option.value is None):
            return f'"{option.name}"' + ("" if option.value is None else f": {json.dumps(option.value)}")
        return f"\0{option}"

    first, *later = re.split(r"(?<=[^.]\.) ", spelled(text, spell))
    return " ".join([first.replace("\0", ""), *(sentence for sentence in later if "\0" not in sentence)])


Notes = list[Annotated[str, BeforeValidator(in_json_terms)]]


class Answer(BaseModel):
    model_config = ConfigDict(
        use_attribute_docstrings=True, coerce_numbers_to_str=True, ser_json_bytes="base64", ser_json_inf_nan="null"
    )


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
    notes: Notes


class Added(Answer):
    ids: list[str]
    """Of the items that were stored, in order."""
    skipped: int
    replaced: int
    new_classes: list[str]
    notes: Notes


class Updated(Answer):
    updated: int
    skipped: int
    new_classes: list[str]
    notes: Notes


class Synced(Answer):
    rows: int
    """That are new."""
    updated: int
    deleted: int
    unchanged: int
    examples: dict[str, list[str]]
    """The first few ids that are `added`, `updated` and `deleted`."""
    notes: Notes


class Altered(Answer):
    rank: str | None
    notes: Notes


class Deleted(Answer):
    deleted: int
