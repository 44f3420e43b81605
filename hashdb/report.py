"""What a write did."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Report:
    source: str
    #: None if nothing was left to make a round of.
    round: int | None = None
    rows: int = 0
    new_classes: list[str] = field(default_factory=list)
    trained: bool = False
    train_seconds: float = 0.0
    #: How well the previous version did on this round's labelled rows, from 0 to 1.
    score: float | None = None
    skipped: int = 0
    replaced: int = 0
    #: Rows of an update that were applied, or items that a sync changed.
    updated: int = 0
    deleted: int = 0
    #: Rows that were just as their items are, in a sync or an ingest that replaces.
    unchanged: int = 0
    #: The store's, after a write.
    rank: str | None = None
    #: Of the rows that `add` stored, in order. It is how to learn those that the store gave out.
    ids: list[int | str] = field(default_factory=list)
    #: Each of the chunk's columns, and the role it was given.
    roles: dict[str, str] = field(default_factory=dict)
    #: What the user should know. Each is also logged to the `hashdb` logger.
    notes: list[str] = field(default_factory=list)
    #: From a dry run: each column's type in the store, and its first value.
    preview: dict[str, tuple[str, Any]] = field(default_factory=dict)
    #: From a sync: the first few ids that are `added`, `updated` and `deleted`.
    examples: dict[str, list[int | str]] = field(default_factory=dict)


def log_notes(notes: Iterable[str]) -> None:
    """Each is its record's `msg`, as it is, so that a front end can spell the options in it."""
    for note in notes:
        logging.getLogger("hashdb").warning(note)
