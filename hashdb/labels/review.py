"""Which items a person should look at: `duplicates`, `audit` and `suggest`."""

from itertools import islice

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hashdb.arrays import to_arrow
from hashdb.errors import InputError, Option
from hashdb.index.cosine.class_model import Points, Regression, chances
from hashdb.index.cosine.near_pairs import near_pairs
from hashdb.index.cosine.nearest import COPY_DISTANCE
from hashdb.index.cosine.partitions import nearest_centroids, settled
from hashdb.labels.modality_items import Items

#: Of `duplicates`. A larger answer is refused, which bounds memory.
MOST_PAIRS = 10_000_000
#: `suggest` picks from this many times as many of the least sure items. More gives more variety, and surer items.
SHORTLIST = 6
#: Those come from a draw of this many times as many, and at least so many. More find less sure ones, and take longer.
DRAW, LEAST_DRAW = 50, 1000
#: Past this many candidates, grouping them would take long and much memory, and so many are varied as they are.
MOST_GROUPED = 10_000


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
        others = (
            pair for pair in zip(*items.likeliest(regression, len(given) + 1), strict=True) if pair[0] not in given
        )
        for rival, chance in islice(others, 1):
            for label in given:
                # With several labels an item, one can be wrong though no other is missing.
                own_chance = own.get(label, every[-1])
                if (odds := own_chance / (1 - min(own_chance, 0.5) if calibration.several_labels else chance)) < 1:
                    doubts.append((odds, row, label, rival, chance))
    _, rows, labels, rivals, surety = np.array(sorted(doubts)[:k]).reshape(-1, 5).T
    return pa.table(
        {
            "id": items.ids(arrivals[rows.astype(int)]),
            "label": items.names(labels.astype(int)),
            "suggested": items.names(rivals.astype(int)),
            "probability": to_arrow(surety),
        }
    )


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
