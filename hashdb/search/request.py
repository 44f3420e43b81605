"""A search's options, checked."""

import math
import sys
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass
from numbers import Real
from typing import Any, get_args

import numpy as np

from hashdb.checks import check_where, one_of, several, whole_number
from hashdb.errors import InputError, Option
from hashdb.limits import MAX_EXAMPLES, MAX_LAST_K
from hashdb.schema import Catalog, normalize_label
from hashdb.settings import DEFAULT_K, CodeRank, Rank
from hashdb.storage.filters import Filter, Parameters

#: Distances are summed in float32, where penalties much larger than this makes would drown the cosine.
MAX_LABEL_WEIGHT = 100
#: No cosine distance is greater.
FARTHEST = 2
_BY_CODES = get_args(CodeRank)
_BY_VECTORS = tuple(rank for rank in get_args(Rank) if rank not in _BY_CODES)


@dataclass(kw_only=True)
class Request:
    """Its fields are the arguments of `Store.search`."""

    modality: str | None = None
    vectors: Any = None
    id: Any = None
    like: Any = None
    unlike: Any = None
    keywords: Any = None
    k: int = DEFAULT_K
    offset: int = 0
    group_by: str | None = None
    group_size: int = 1
    columns: Any = ()
    #: A larger answer is refused.
    most_bytes: int | None = None

    where: str | None = None
    parameters: Any = None
    #: Gives the `where`, for a caller who may not write SQL.
    conditions: Callable[[Catalog], str] | None = None
    label: Any = None
    radius: float | None = None
    as_of: int | None = None

    #: Until `ranked` has settled it, None stands for the store's.
    rank: Rank | None = None
    last_k: int | None = None
    rerank: int | None = None
    effort: float = 1.0
    exact: bool = False
    label_weight: float | None = None
    #: The query was words, for a modality of pictures.
    words_for_pictures: bool = False

    def __post_init__(self) -> None:
        if not (self.modality is None or isinstance(self.modality, str)):
            raise InputError('The first argument is the name of a modality, as in search("image", vectors).')
        self._check_query()
        self.k, self.offset = whole_number("k", self.k, 1), whole_number("offset", self.offset, 0)
        self.last_k = None if self.last_k is None else whole_number("last_k", self.last_k, 1, MAX_LAST_K)
        self.as_of = None if self.as_of is None else whole_number("as_of", self.as_of, 1)
        self.rerank = None if self.rerank is None else whole_number("rerank", self.rerank, 1)
        if self.radius is not None and not (isinstance(self.radius, Real) and not math.isnan(self.radius)):
            raise InputError(f"radius must be a number, not {self.radius!r}.")
        if self.group_by is not None or self.group_size != 1:
            self.group_size = whole_number("group_size", self.group_size, 1)
            if not isinstance(self.group_by, str):
                raise InputError(Option("group_by"), f" must name the column to group by, not {self.group_by!r}.")
        check_where(self.where, self.parameters)
        self._check_tuning()
        if self.rank is not None:
            one_of("rank", self.rank, Rank)
            self._check_rank("")
        if self.keywords is not None:
            self._check_keywords()
        if self.label is not None:
            self.label = tuple(sorted({normalize_label(label) or "" for label in several(self.label)})) or ("",)
        self.columns = [] if self.columns is None else several(self.columns)

    def ranked(self, stored: Catalog, ranks: Mapping[str, Rank]) -> "Request":
        """With the rank that it names, or else the one that it gets. `ranks` has the store's, for each modality."""
        if self.modality is not None:
            stored.modality(self.modality)
        if self.rank is not None:
            return self
        settled = self.changed(rank=ranks[self.modality or next(iter(ranks))])
        if self.last_k is not None or self.rerank is not None:
            settled.rank = "hamming"
        elif self.words_for_pictures and stored.settings.keep_features:
            settled.rank = "cosine"
        settled.exact &= settled.rank not in _BY_CODES or self.rerank is not None  # which are exact as they are
        settled._check_rank(", which this search has unless it names another")
        if self.radius is not None and not math.isinf(self.radius):
            too_large = settled.rank in ("cosine", "blend") and self.radius > FARTHEST
            if too_large or (settled.rank in _BY_CODES and not self.rerank and 0 < self.radius < 1):
                cure = Option("rank", "hamming" if too_large else "cosine")
                problem = f"The radius {self.radius:g} is no distance of {settled.rank}, by which this store ranks."
                raise InputError(f"{problem} If it is meant for another rank, name that, as in ", cure, ".")
        return settled

    def changed(self, **fields: Any) -> "Request":
        """A copy, which is not checked again."""
        (copy := object.__new__(Request)).__dict__ = vars(self) | fields
        return copy

    def _check_query(self) -> None:
        self.id = None if self.id is None else several(self.id)
        self.like = [] if self.like is None else several(self.like)
        self.unlike = [] if self.unlike is None else several(self.unlike)
        has_query = self.vectors is not None or bool(self.like)
        if self.unlike and not has_query:
            raise InputError(
                Option("unlike"), " steers away from examples, and so needs a query or ", Option("like"), "."
            )
        if len(self.like) + len(self.unlike) > MAX_EXAMPLES:
            raise InputError(f"A search takes up to {MAX_EXAMPLES} examples.")
        unclear = has_query == (self.id is not None) or (self.vectors is not None and self.modality is None)
        if unclear and not self.by_keywords_alone:
            raise InputError(
                "Search by a modality and a query or examples, or by an id: give exactly one of the two, or keywords."
            )

    def _check_tuning(self) -> None:
        effort, weight = self.effort, self.label_weight
        if not (_is_number(effort) and 0 < effort <= sys.float_info.max):
            raise InputError(Option("effort"), f" must be a finite number above 0, not {effort!r}.")
        if not isinstance(self.exact, (bool, np.bool_)):
            raise InputError(Option("exact"), f" must be True or False, not {self.exact!r}.")
        if weight is not None and not (_is_number(weight) and 0 <= weight <= MAX_LABEL_WEIGHT):
            raise InputError(Option("label_weight"), f" must be a number from 0 to {MAX_LABEL_WEIGHT}, not {weight!r}.")
        self.effort, self.label_weight = float(effort), None if weight is None else float(weight)

    def _check_rank(self, why: str) -> None:
        if self.radius is not None and self.radius < 0 and self.rank != "dot":
            raise InputError(f"radius must be a number, 0 or more, not {self.radius!r}.")
        for name, given, ranks in (
            ("last_k", self.last_k is not None, _BY_CODES),
            ("rerank", self.rerank is not None, _BY_CODES),
            ("effort", self.effort != 1, _BY_VECTORS),
            ("exact", self.exact, _BY_VECTORS),
            ("label_weight", self.label_weight is not None, ("blend",)),
        ):
            if given and self.rank not in ranks:
                others = [part for rank in ranks for part in (" or ", Option("rank", rank))][1:]
                own = Option("rank", self.rank)
                raise InputError(Option(name), " does not apply to ", own, f"{why}. It goes with ", *others, ".")
        if self.id is not None and (self.last_k is not None or (self.rank == "soft" and not why)):
            both = Option("last_k"), " and ", Option("rank", "soft")
            raise InputError("A search by id uses the item's stored code, so ", *both, " do not apply.")

    def _check_keywords(self) -> None:
        given, self.keywords = self.keywords, several(self.keywords)
        if isinstance(given, Mapping | Set) or not all(isinstance(words, str) for words in self.keywords):
            raise InputError(Option("keywords"), f" must be a string, or one for each query, not {given!r:.80}.")
        if self.radius is not None:
            raise InputError(Option("radius"), " does not go with ", Option("keywords"), ". Filter the hits instead.")
        tuned = self.last_k, self.rerank, self.label_weight, self.effort, self.exact
        if self.by_keywords_alone and tuned != (None, None, None, 1, False):
            raise InputError("A ranking's options need a query or an id beside the ", Option("keywords"), ".")

    @property
    def by_keywords_alone(self) -> bool:
        return self.keywords is not None and self.vectors is None and self.id is None and not self.like

    @property
    def by_cosine(self) -> bool:
        return self.rank in _BY_VECTORS and not self.by_keywords_alone

    @property
    def reads_vectors(self) -> bool:
        """Whether it compares the items' vectors, and not only their codes."""
        return self.by_cosine or self.rerank is not None

    def filter(self, stored: Catalog) -> Filter | None:
        where = self.conditions(stored) if self.conditions else self.where
        if where is self.label is self.as_of is None:
            return None
        return Filter(where, self.label, self.as_of, Parameters.of(self.parameters))

    @property
    def code_radius(self) -> int | None:
        return None if self.radius is None or math.isinf(self.radius) else math.floor(self.radius)


def _is_number(value: object) -> bool:
    return isinstance(value, (float, int, Real)) and not isinstance(value, bool)
