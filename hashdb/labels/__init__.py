"""What the kept vectors and their labels can tell: `classify`, `duplicates`, `audit` and `suggest` (`docs/labels.md`).

All four read the index's sketches and the labels as they are now, so they work under every method, without training.
"""

from collections.abc import Callable
from numbers import Real
from typing import Any

import pyarrow as pa

from hashdb.checks import whole_number
from hashdb.errors import InputError, Option
from hashdb.labels.classify import Classifier
from hashdb.labels.live_items import Items
from hashdb.labels.review import MOST_PAIRS, audit, duplicates, suggest
from hashdb.search.query_vectors import query_vectors
from hashdb.search.searcher import Searcher
from hashdb.search.view import View

_WITHOUT_FEATURES = (
    " Ingest the data into a store that keeps them. Here, a search with ",
    Option("columns", "labels"),
    " gives the labels of the nearest codes.",
)


class Questions:
    """One store's. They read only its index."""

    def __init__(self, searcher: Searcher) -> None:
        self._searcher = searcher
        self._classifiers: dict[str, Classifier] = {}

    def classify(self, modality: str, vectors: Any, k: int) -> pa.Table:
        k = whole_number("k", k, 1)
        queries = query_vectors(vectors, _name("classify", modality), self._searcher.catalog(), self._searcher.encoders)

        def answer(items: Items) -> pa.Table:
            earlier = self._classifiers.get(modality)
            classifier = earlier if earlier and earlier.items.index is items.index else Classifier(items, earlier)
            self._classifiers[modality] = classifier
            return classifier.classify(queries, k)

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
            stored, last = view.catalog, view.catalog.last
            stored.modality(_name(call, modality))
            stored.require_features(call, *_WITHOUT_FEATURES)
            rounds = last.round, last.ingested_at, last.new_classes
            with self._searcher.database.limit_blas():
                return answer(Items(view.index, modality, view.snapshot.manifest.classes, rounds))

        return self._searcher.ask(ask)


def _name(call: str, modality: object) -> str:
    if not isinstance(modality, str):
        raise InputError(f'The first argument is the name of a modality, as in {call}("text", ...).')
    return modality
