"""`suggest`: the unlabelled items that the labelled ones are least sure of, spread over the data."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hashdb.arrays import to_arrow
from hashdb.index.cosine.partitions import Assigner, settled
from hashdb.labels.clusters import survey
from hashdb.labels.kernel_ridge import Floats32
from hashdb.labels.labelled import Items

#: The picks come from this many times as many of the least sure items. More gives more variety, and surer items.
SHORTLIST = 6
#: With nothing yet to be unsure between, they come from a draw of this many times as many.
DRAW = 30
#: Past this many candidates, grouping them would take long and much memory, and so many are varied as they are.
MOST_GROUPED = 10_000


def suggest(items: Items, k: int) -> pa.Table:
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
