"""Which items a person should look at: `duplicates`, `audit` and `suggest`."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hashdb.arrays import to_arrow
from hashdb.errors import InputError, Option
from hashdb.index.cosine.near_pairs import near_pairs
from hashdb.index.cosine.nearest import COPY_DISTANCE
from hashdb.index.cosine.partitions import Assigner, settled
from hashdb.labels.class_scores import Floats32
from hashdb.labels.clusters import survey
from hashdb.labels.live_items import Items

#: Of `duplicates`. A larger answer is refused, which bounds memory.
MOST_PAIRS = 10_000_000
#: Items that `audit` judges at a time, which bounds memory.
BATCH_ROWS = 2**14
#: `suggest` picks from this many times as many of the least sure items. More gives more variety, and surer items.
SHORTLIST = 6
#: With nothing yet to be unsure between, they come from a draw of this many times as many.
DRAW = 30
#: Past this many candidates, grouping them would take long and much memory, and so many are varied as they are.
MOST_GROUPED = 10_000


def duplicates(items: Items, radius: float, most: int) -> pa.Table:
    """Every pair of items whose vectors are within a cosine distance, whatever their labels."""
    arrivals = items.arrivals
    found, count = [(np.empty(0, np.intp), np.empty(0, np.intp), np.empty(0, np.float32))], 0
    for pairs in near_pairs(len(arrivals), lambda rows: items.vectors(arrivals[rows]), radius + COPY_DISTANCE):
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
    labelled = items.having_labels()
    labelled.require_two_classes("audit")
    held_out, _, calibration = survey(labelled, np.empty(0, np.int64), items)
    found = []
    for start in range(0, len(labelled.arrivals), BATCH_ROWS):
        places = np.arange(start, min(start + BATCH_ROWS, len(labelled.arrivals)))
        scores, labels = held_out.take(places), labelled.labels(labelled.arrivals[places])
        chances, lacks = calibration.probabilities(scores, len(labelled.classes_in_use)), ~scores.among(labels)
        # From here on there is an entry for each label of each item.
        rows, given = labels.nonzero()
        # A label that is not among the kept scores has the last column's chance.
        column = np.pad(scores.classes[rows] == given[:, None], ((0, 0), (0, 1)), constant_values=True).argmax(axis=1)
        rival = lacks.argmax(axis=1)[rows]
        own, other = chances[rows, column], chances[rows, rival]
        # With several labels an item, one can be wrong though no other is missing.
        odds = own / (1 - np.minimum(own, 0.5) if calibration.several_labels else other)
        doubted = lacks[rows, rival] & (odds < 1)
        columns = places[rows], given, scores.classes[rows, rival], other, odds
        found.append([part[doubted] for part in columns])
    places, given, suggested, chances, odds = map(np.concatenate, zip(*found, strict=True))
    worst = np.argsort(odds, kind="stable")[:k]
    return pa.table(
        {
            "id": items.ids(labelled.arrivals[places[worst]]),
            "label": items.names(given[worst]),
            "suggested": items.names(suggested[worst]),
            "probability": to_arrow(chances[worst]),
        }
    )


def suggest(items: Items, k: int) -> pa.Table:
    """The unlabelled items that the labelled ones are least sure of, spread over the data."""
    labelled, arrivals = items.having_labels(), items.having_labels(False).arrivals
    k = min(k, len(arrivals))
    if len(labelled.classes_in_use) < 2 or not k:
        drawn = np.random.default_rng(0).permutation(arrivals)[: _shortlist(k, DRAW)]
        picks = drawn[_typical(items.vectors(drawn), k)] if len(drawn) > k else drawn
        return _table(items.ids(picks), pa.nulls(k, pa.string()), pa.nulls(k, pa.float64()))

    _, scores, calibration = survey(labelled, arrivals, items)
    if calibration.several_labels:
        # Each class is a question of its own, which is open at a score of a half. A strange item scores none.
        best = scores.values[:, 0]
        margins = np.minimum(np.abs(scores.values - 0.5).min(axis=1), np.abs(best)) + np.abs(best) / 2
    else:
        margins = scores.values[:, 0] - scores.values[:, 1]
    picks = np.argsort(margins, kind="stable")[: _shortlist(k, SHORTLIST)]
    if len(picks) > k:
        picks = picks[_first_of_each(_groups(items.vectors(arrivals[picks]), k)[0], k)]
    chances = calibration.probabilities(scores.take(picks), len(labelled.classes_in_use))
    return _table(items.ids(arrivals[picks]), items.names(scores.classes[picks, 0]), to_arrow(chances[:, 0]))


def _table(ids: pa.Array, suggested: pa.Array, probability: pa.Array) -> pa.Table:
    return pa.table({"id": ids, "suggested": suggested, "probability": probability})


def _shortlist(k: int, times: int) -> int:
    return max(k, min(k * times, MOST_GROUPED))


def _groups(vectors: Floats32, count: int) -> tuple[NDArray[np.intp], Floats32]:
    """Each vector's group, of at most `count`, and its distance from that group's centre."""
    vectors = vectors - vectors.mean(axis=0)
    centres = settled(vectors, _far_apart(vectors, count))
    groups = Assigner(centres)(vectors)
    return groups, np.linalg.norm(vectors - centres[groups], axis=1)


def _far_apart(vectors: Floats32, count: int) -> Floats32:
    """Starting centres by k-means++, which never takes two copies of one vector."""
    random, squares, chosen = np.random.default_rng(0), np.vecdot(vectors, vectors), [0]
    gaps = np.full(len(vectors), np.inf)
    while len(chosen) < count:
        gaps = np.clip(squares + squares[chosen[-1]] - 2 * (vectors @ vectors[chosen[-1]]), 0, gaps)
        if not gaps.any():
            break
        chosen.append(random.choice(len(gaps), p=gaps / gaps.sum()))
    return vectors[chosen]


def _typical(vectors: Floats32, k: int) -> NDArray[np.intp]:
    """The vector nearest to the middle of each of k groups."""
    groups, distances = _groups(vectors, k)
    order = np.argsort(distances, kind="stable")
    return order[_first_of_each(groups[order], k)]


def _first_of_each(groups: NDArray[np.intp], k: int) -> NDArray[np.intp]:
    """k places: each group's first, and if those are too few, each one's second, and so on."""
    by_group = np.argsort(groups, kind="stable")
    turns = np.arange(len(groups)) - groups[by_group].searchsorted(groups[by_group])
    return by_group[np.lexsort((by_group, turns))[:k]]
