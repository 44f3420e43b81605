"""What the kept vectors and their labels can tell: `classify`, `duplicates`, `audit` and `suggest` (`docs/labels.md`).

All four read the index's sketches and the labels as they are now, so they work under every method, without training.
"""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import pyarrow as pa

from hashdb.checks import whole_number
from hashdb.errors import InputError, Option
from hashdb.labels.classify import Reference, classify
from hashdb.labels.modality_items import Items
from hashdb.labels.review import MOST_PAIRS, audit, duplicates, suggest
from hashdb.search.query_vectors import query_vectors
from hashdb.search.searcher import Searcher
from hashdb.search.view import View

#: What is usual for a query is found again after each round, and this many times as the labelled items double.
REFITS = 8
_WITHOUT_FEATURES = (
    " Ingest the data into a store that keeps them. Here, a search with ",
    Option("columns", "labels"),
    " gives the labels of the nearest codes.",
)


class Questions:
    """One store's. They read only its index."""

    def __init__(self, searcher: Searcher) -> None:
        self._searcher = searcher
        #: By modality: those of the last view asked about, and the last reference with what it was made for.
        self._items: dict[str, Items] = {}
        self._references: dict[str, tuple[object, Reference]] = {}

    def classify(self, modality: str, vectors: Any, k: int) -> pa.Table:
        k = whole_number("k", k, 1)
        queries = query_vectors(vectors, _name("classify", modality), self._searcher.catalog(), self._searcher.encoders)

        def answer(items: Items) -> pa.Table:
            items.require_two_classes("classify")
            stored = items.view.catalog
            key = stored.last[:2], items.calibration, int(REFITS * math.log2(max(stored.counts.labelled, 1)))
            if (known := self._references.get(modality)) is None or known[0] != key:
                known = self._references[modality] = key, Reference.of(items)
            return classify(items, known[1], queries, k)

        return self._ask("classify", modality, answer)

    def duplicates(self, modality: str, radius: float, most: int = MOST_PAIRS) -> pa.Table:
        if isinstance(radius, bool) or not (isinstance(radius, Real) and 0 <= radius <= 2):
            raise InputError(Option("radius"), f" is 1 - cosine, and must be a number from 0 to 2, not {radius!r}.")
        return self._ask("duplicates", modality, lambda items: duplicates(items, float(radius), most))

    def audit(self, modality: str, k: int) -> pa.Table:
        k = whole_number("k", k, 1)
        return self._ask("audit", modality, lambda items: audit(items, k))

    def suggest(self, modality: str, k: int) -> pa.Table:
        k = whole_number("k", k, 1)
        return self._ask("suggest", modality, lambda items: suggest(items, k))

    def _ask(self, call: str, modality: str, answer: Callable[[Items], pa.Table]) -> pa.Table:
        def ask(view: View) -> pa.Table:
            view.catalog.modality(_name(call, modality))
            view.catalog.require_features(call, *_WITHOUT_FEATURES)
            if (items := self._items.get(modality)) is None or items.view is not view:
                items = self._items[modality] = Items(view, modality)
            with self._searcher.database.limit_blas():
                return answer(items)

        return self._searcher.ask(ask)


def _name(call: str, modality: object) -> str:
    if not isinstance(modality, str):
        raise InputError(f'The first argument is the name of a modality, as in {call}("text", ...).')
    return modality
