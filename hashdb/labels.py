"""What the kept vectors and their labels can tell: `classify`, `duplicates`, `audit` and `suggest` (`docs/labels.md`).

All four read the index's sketches and the labels as they are now, so they work under every method, without training.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hashdb.arrays import to_arrow
from hashdb.checks import whole_number
from hashdb.errors import InputError, Option
from hashdb.hash_function import Floats
from hashdb.index.cosine.class_model import SEVERAL_LABELS, Arrivals, ClassModel, Points, Regression, chances
from hashdb.index.cosine.near_pairs import near_pairs
from hashdb.index.cosine.nearest import COPY_DISTANCE
from hashdb.index.cosine.partitions import nearest_centroids, settled
from hashdb.index.index import Index
from hashdb.schema import Calibration
from hashdb.search.query_vectors import query_vectors
from hashdb.search.searcher import Searcher
from hashdb.search.view import View

_WITHOUT_FEATURES = (
    " Ingest the data into a store that keeps them. Here, a search with ",
    Option("columns", "labels"),
    " gives the labels of the nearest codes.",
)

#: Labelled items that a query's strangeness is set beside. More place it better, and delay a first call.
HELD_OUT = 500
#: They are those of the index without its tail, so that few writes change them, unless those are fewer than this.
FEWEST_HELD_OUT = 32

#: Of `duplicates`. A larger answer is refused, which bounds memory.
MOST_PAIRS = 10_000_000
#: `suggest` picks from this many times as many of the least sure items. More gives more variety, and surer items.
SHORTLIST = 6
#: Those come from a draw of this many times as many, and at least so many. More find less sure ones, and take longer.
DRAW, LEAST_DRAW = 50, 1000
#: Past this many candidates, grouping them would take long and much memory, and so many are varied as they are.
MOST_GROUPED = 10_000


@dataclass
class Items:
    """One modality's live items in one view, and what the class model says of them."""

    view: View
    modality: str

    @property
    def model(self) -> ClassModel:
        return self.view.class_models()[self.modality]

    @cached_property
    def _class_rows(self) -> tuple[NDArray[np.int64], int]:
        return self.model.class_rows()

    @cached_property
    def classes_in_use(self) -> NDArray[np.intp]:
        return np.flatnonzero(self._class_rows[0])

    @cached_property
    def calibration(self) -> Calibration:
        """The store's, for the classes as they are now."""
        (counts, rows), stored = self._class_rows, self.model.calibration
        usual = Calibration.usual(bool(counts.sum() >= SEVERAL_LABELS * rows), len(self.classes_in_use))
        return stored._replace(classes=usual.classes) if stored.several_labels == usual.several_labels else usual

    @cached_property
    def reference(self) -> Floats:
        return reference(self.model)

    def likeliest(self, regression: Regression, k: int) -> tuple[NDArray[np.integer], Floats]:
        """k classes and their chances, the likeliest first. Where the neighbours have too few, others make them up."""
        others = np.setdiff1d(self.classes_in_use[:k], regression.classes, assume_unique=True)
        own = chances(regression.scores, self.calibration)
        best = np.argsort(-np.pad(regression.scores, (0, len(others))), kind="stable")[:k]
        # A fit may turn down at the highest scores, or on labels that are noise. The best score stays the likeliest.
        return np.concatenate([regression.classes, others])[best], -np.sort(-own[np.minimum(best, len(own) - 1)])

    def ids(self, arrivals: Arrivals) -> pa.Array:
        return self.view.index.locate(np.ascontiguousarray(arrivals, np.int64))[1]

    def names(self, classes: NDArray[np.integer]) -> pa.Array:
        return pa.array([self.view.snapshot.manifest.classes[number] for number in classes.tolist()], pa.string())

    def require_two_classes(self, call: str) -> None:
        if (count := len(self.classes_in_use)) < 2:
            raise InputError(
                f"{call} needs {self.modality!r} items of two or more classes, and this store has {count}. "
                "Give some items labels with update; suggest says which."
            )


class Questions:
    """One store's. They read only its index."""

    def __init__(self, searcher: Searcher) -> None:
        self._searcher = searcher
        #: By modality: those of the last view asked about, and the last reference with its manifest's name.
        self._items: dict[str, Items] = {}
        self._references: dict[str, tuple[str, Floats]] = {}

    def classify(self, modality: str, vectors: Any, k: int) -> pa.Table:
        k = whole_number("k", k, 1)
        queries = query_vectors(vectors, _name("classify", modality), self._searcher.catalog(), self._searcher.encoders)

        def answer(items: Items) -> pa.Table:
            items.require_two_classes("classify")
            manifest = items.view.snapshot.manifest
            if (known := self._references.get(modality)) is None or known[0] != manifest.name:
                folded = Index(manifest.segments, manifest.schema).sketches(modality)
                known = self._references[modality] = manifest.name, reference(replace(items.model, segments=folded))
            return classify(items, known[1] if len(known[1]) >= FEWEST_HELD_OUT else items.reference, queries, k)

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


def reference(model: ClassModel) -> Floats:
    """How strange the store's own labelled items are as queries."""
    sample = np.random.default_rng(0).permutation(model.arrivals(labelled=True))[:HELD_OUT]
    return np.array([*map(_strangeness, model.of_items(sample))])


def novelty(strangeness: Floats, usual: Floats) -> Floats:
    """The share of the store's own items that are less strange. Past the strangest it goes on rising toward 1."""
    weights = 1 / np.maximum(usual.std(axis=0), 1e-6)
    own, strangest = np.sort(usual @ weights), np.array([2, 1]) @ weights
    return np.asarray(np.interp(strangeness @ weights, [0, *own, strangest], np.linspace(0, 1, len(own) + 2)))


def classify(items: Items, usual: Floats, queries: Floats, k: int) -> pa.Table:
    """Each query's likeliest classes, and how strange it is beside the `reference`."""
    if not (has_direction := queries.any(axis=1)).all():
        raise InputError(f"Query {has_direction.argmin()} is all zeros, so it has no direction to be classified by.")
    k = min(k, len(items.classes_in_use))
    classes, surety = np.empty((len(queries), k), np.intp), np.empty((len(queries), k))
    strangeness = np.empty((len(queries), 2))
    for row, regression in enumerate(items.model.regressions(queries)):
        (classes[row], surety[row]), strangeness[row] = items.likeliest(regression, k), _strangeness(regression)
    columns = {
        "query": to_arrow(np.repeat(np.arange(len(queries)), k)),
        "label": items.names(classes.ravel()),
        "probability": to_arrow(surety.ravel()),
        "novelty": to_arrow(np.repeat(novelty(strangeness, usual), k)),
    }
    return pa.table(columns)


def _strangeness(regression: Regression) -> tuple[float, float]:
    """The distance to the nearest labelled item, and how far the best score falls short of 1."""
    return regression.distances.min(initial=2), 1 - min(regression.scores.max(initial=0), 1)


def duplicates(items: Items, radius: float, most: int) -> pa.Table:
    """Every pair of items whose vectors are within a cosine distance, whatever their labels."""
    arrivals = items.model.arrivals()
    found, count = [(np.empty(0, np.intp), np.empty(0, np.intp), np.empty(0, np.float32))], 0
    for pairs in near_pairs(len(arrivals), lambda rows: items.model.vectors(arrivals[rows]), radius + COPY_DISTANCE):
        found.append(pairs)
        if (count := count + len(pairs[0])) > most:
            raise InputError(
                f"More than {most:,} pairs of items are within {radius} of each other. Give a smaller ",
                Option("radius"),
                ", or first delete any large group of copies.",
            )
    first, second, distances = map(np.concatenate, zip(*found, strict=True))
    distances = np.where(distances < COPY_DISTANCE, 0, np.minimum(distances.astype(np.float64), radius))
    order = np.lexsort((second, first, distances))
    ids, others = items.ids(arrivals[first[order]]), items.ids(arrivals[second[order]])
    return pa.table({"id": ids, "other": others, "distance": to_arrow(distances[order])})


def audit(items: Items, k: int) -> pa.Table:
    """The labels that the other items most disagree with."""
    items.require_two_classes("audit")
    arrivals, calibration, doubts = items.model.arrivals(labelled=True), items.calibration, []
    starts, classes = items.model.labels(arrivals)
    for row, regression in enumerate(items.model.of_items(arrivals)):
        given = classes[starts[row] : starts[row + 1]].tolist()
        every = chances(regression.scores, calibration)
        own = dict(zip(regression.classes.tolist(), every.tolist(), strict=False))
        likeliest = zip(*items.likeliest(regression, len(given) + 1), strict=True)
        for rival, chance in islice((pair for pair in likeliest if pair[0] not in given), 1):
            for label in given:
                # With several labels an item, one can be wrong though no other is missing.
                own_chance = own.get(label, every[-1])
                if (odds := own_chance / (1 - min(own_chance, 0.5) if calibration.several_labels else chance)) < 1:
                    doubts.append((odds, row, label, rival, chance))
    _, rows, labels, rivals, surety = np.array(sorted(doubts)[:k]).reshape(-1, 5).T
    table = _table(items.ids(arrivals[rows.astype(int)]), items.names(rivals.astype(int)), to_arrow(surety))
    return table.add_column(1, "label", items.names(labels.astype(int)))


def suggest(items: Items, k: int) -> pa.Table:
    """The unlabelled items that the labelled ones are least sure of, spread over the data."""
    model, arrivals = items.model, items.model.arrivals(labelled=False)
    k = min(k, len(arrivals))
    drawn = np.random.default_rng(len(arrivals)).permutation(arrivals)[: max(_shortlist(k, DRAW), LEAST_DRAW)]
    if len(items.classes_in_use) < 2 or not k:
        picks = drawn[_typical(model.vectors(drawn), k)] if len(drawn) > k else drawn
        return _table(items.ids(picks), pa.nulls(k, pa.string()), pa.nulls(k, pa.float64()))

    several = items.calibration.several_labels
    guesses = [(_margin(own, several), *items.likeliest(own, 1)) for own in model.regressions(model.as_queries(drawn))]
    margins, classes, surety = (np.ravel(column) for column in zip(*guesses, strict=True))
    picks = np.argsort(margins, kind="stable")[: _shortlist(k, SHORTLIST)]
    if len(picks) > k:
        picks = picks[_first_of_each(_groups(model.vectors(drawn[picks]), k)[0], k)]
    return _table(items.ids(drawn[picks]), items.names(classes[picks]), to_arrow(surety[picks]))


def _margin(regression: Regression, several_labels: bool) -> float:
    second, best = np.sort(np.append(regression.scores, 0))[-2:]
    if not several_labels:
        return float(best - second)
    # Each class is a question of its own, which is open at a score of a half. A strange item scores none.
    return float(min(np.abs(regression.scores - 0.5).min(), best) + best / 2)


def _table(ids: pa.Array, suggested: pa.Array, probability: pa.Array) -> pa.Table:
    return pa.table({"id": ids, "suggested": suggested, "probability": probability})


def _shortlist(k: int, times: int) -> int:
    return max(k, min(k * times, MOST_GROUPED))


def _groups(vectors: Points, count: int) -> tuple[NDArray[np.intp], Points]:
    """Each vector's group, of at most `count`, and its distance from that group's centre."""
    vectors = vectors - vectors.mean(axis=0)
    centres = settled(vectors, _far_apart(vectors, count), nearest_centroids)
    groups = nearest_centroids(vectors, centres)
    return groups, np.linalg.norm(vectors - centres[groups], axis=1)


def _far_apart(vectors: Points, count: int) -> Points:
    """Starting centres by k-means++, which never takes two copies of one vector."""
    random, squares, chosen = np.random.default_rng(0), np.vecdot(vectors, vectors), [0]
    gaps = np.full(len(vectors), np.inf)
    while len(chosen) < count:
        gaps = np.clip(squares + squares[chosen[-1]] - 2 * (vectors @ vectors[chosen[-1]]), 0, gaps)
        if not gaps.any():
            break
        chosen.append(random.choice(len(gaps), p=gaps / gaps.sum()))
    return vectors[chosen]


def _typical(vectors: Points, k: int) -> NDArray[np.intp]:
    """The vector nearest to the middle of each of k groups."""
    groups, distances = _groups(vectors, k)
    order = np.argsort(distances, kind="stable")
    return order[_first_of_each(groups[order], k)]


def _first_of_each(groups: NDArray[np.intp], k: int) -> NDArray[np.intp]:
    """k places: each group's first, and if those are too few, each one's second, and so on."""
    by_group = np.argsort(groups, kind="stable")
    turns = np.arange(len(groups)) - groups[by_group].searchsorted(groups[by_group])
    return by_group[np.lexsort((by_group, turns))[:k]]
