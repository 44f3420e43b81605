"""A search's options, checked."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from hashdb.checks import one_of, several, whole_number
from hashdb.errors import InputError
from hashdb.limits import MAX_LAST_K
from hashdb.schema import normalize_label
from hashdb.settings import Rank
from hashdb.storage.catalog import Catalog
from hashdb.storage.filters import Condition, Filter


@dataclass
class Request:
    modality: str | None
    vectors: Any
    id: Any
    k: int
    last_k: int | None
    where: str | None
    label: Any
    radius: float | None
    as_of: int | None
    rank: Rank
    rerank: int | None
    columns: Any
    #: In place of `where`.
    conditions: Sequence[Condition] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.modality, str | None):
            raise InputError('The first argument is the name of a modality, as in search("image", vectors).')
        if (self.vectors is None) == (self.id is None) or (self.id is None and self.modality is None):
            raise InputError("Search by a modality and a query, or by an id: give exactly one of the two.")
        self.k = whole_number("k", self.k, 1)
        for name, most in (("last_k", MAX_LAST_K), ("as_of", None), ("rerank", None)):
            if getattr(self, name) is not None:
                setattr(self, name, whole_number(name, getattr(self, name), 1, most))
        one_of("rank", self.rank, Rank)
        if self.radius is not None and not (isinstance(self.radius, Real) and self.radius >= 0):
            raise InputError(f"radius must be a number, 0 or more, not {self.radius!r}.")
        if not isinstance(self.where, str | None):
            raise InputError(f"where must be a string of SQL, not {self.where!r}.")
        if self.id is not None and (self.last_k is not None or self.rank != "hamming"):
            raise InputError("A search by id uses the item's stored code, so last_k and rank do not apply.")
        if self.label is not None:
            self.label = tuple(sorted({normalize_label(label) or "" for label in several(self.label)})) or ("",)
        self.columns = [] if self.columns is None else several(self.columns)

    def filter(self, stored: Catalog) -> Filter | None:
        where = self.where
        if self.conditions:
            where = " AND ".join(condition.sql(["id", "round", *stored.metadata]) for condition in self.conditions)
        return None if where is self.label is self.as_of is None else Filter(where, self.label, self.as_of)

    @property
    def code_radius(self) -> int | None:
        return None if self.radius is None or math.isinf(self.radius) else math.floor(self.radius)
