"""What the kept vectors and their labels can tell: `classify`, `duplicates`, `audit` and `suggest` (`docs/labels.md`).

All four read the index's sketches and the labels as they are now, so they work under every method, without training.
"""

from collections.abc import Callable, Hashable
from numbers import Real
from typing import Any

import pyarrow as pa

from hashdb.checks import whole_number
from hashdb.errors import InputError, Option
from hashdb.labels.audit import audit
from hashdb.labels.classify import Classifier
from hashdb.labels.duplicates import MOST_PAIRS, duplicates
from hashdb.labels.items import Items
from hashdb.labels.suggest import suggest
from hashdb.search import kept
from hashdb.search.encoding import query_vectors
from hashdb.search.searcher import Searcher
from hashdb.search.snapshot import Snapshot
from hashdb.storage import catalog
from hashdb.storage.database import Database
from hashdb.storage.transaction import Transaction

_WITHOUT_FEATURES = (
    " Ingest the data into a store that keeps them. Here, a search with ",
    Option("columns", "labels"),
    " gives the labels of the nearest codes.",
)


class Questions:
    """One store's. The file is held only while the index is brought up to date, and not while an answer is found."""

    def __init__(self, database: Database, searcher: Searcher) -> None:
        self._database, self._searcher = database, searcher
        self._classes: tuple[Hashable, list[str]] = None, []
        self._classifiers: dict[str, Classifier] = {}

    def classify(self, modality: str, vectors: Any, k: int) -> pa.Table:
        k = whole_number("k", k, 1)
        queries = query_vectors(vectors, _name("classify", modality), self._searcher.catalog(), self._database.encoders)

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
        def prepare(snapshot: Snapshot, db: Transaction | None) -> Items:
            stored = snapshot.catalog
            stored.modality(_name(call, modality))
            stored.require_features(call, *_WITHOUT_FEATURES)
            kept.sketch_segments(snapshot, db, self._database.limit_blas)
            rounds = stored.last.round, stored.last.ingested_at, stored.last.new_classes
            if (classes := self._classes)[0] != rounds:
                classes = self._classes = rounds, catalog.classes(kept.opened(db))
            return Items(snapshot.index, modality, classes[1], rounds)

        def limited(items: Items) -> pa.Table:
            with self._database.limit_blas():
                return answer(items)

        return self._searcher.ask(prepare, limited)


def _name(call: str, modality: object) -> str:
    if not isinstance(modality, str):
        raise InputError(f'The first argument is the name of a modality, as in {call}("text", ...).')
    return modality
