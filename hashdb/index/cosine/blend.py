"""The blend: cosine distance plus `label_weight * -ln p`, where p is the chance that the query shares an item's class.

p is taken as a share of the most that any item could have, so an item of the likeliest class has no penalty. An item
without a label has its own chance of each class, by the query's regression.
"""

from collections.abc import Sequence

import numpy as np

from hashdb.hash_function import Floats
from hashdb.index import native
from hashdb.index.cosine.class_model import TUNING, ClassModel, Regression, chances
from hashdb.index.cosine.nearest import CosineQuery, CosineSegment, Found, in_core, nearest
from hashdb.index.cosine.row_labels import Labels
from hashdb.limits import MAX_ITEMS
from hashdb.schema import Calibration

#: A sketch's distance is within this of the true one.
_SKETCH_ERROR = 0.001


def nearest_by_blend(
    model: ClassModel, segments: Sequence[CosineSegment], query: CosineQuery, label_weight: float
) -> Found:
    """As `nearest`. `segments` are the model's own, as a filter sees them.

    An exact search gives every item that may be a hit, in any order, each with only its penalty.
    """
    if (path := native.path()) is None:
        return _in_numpy(model, segments, query, label_weight)
    pairs = zip(segments, model.segments, model.sets, strict=True)
    searched = [(own.sketches.compiled, part.allowed, sets.compiled, own.allowed) for part, own, sets in pairs]
    return in_core(path, tuple(searched), query, np.array([label_weight, *model.calibration[1:], *TUNING]))


class Penalties:
    """One query's, at a weight of 1."""

    def __init__(self, regression: Regression, calibration: Calibration) -> None:
        self._regression, self._calibration = regression, calibration
        distances = regression.distances
        self._same = min(TUNING.same_distance, distances.sum() / max(len(distances), 1) / TUNING.same_ratio)
        self._chances = chances(regression.scores, calibration, regression.targets[distances <= self._same].any(axis=0))
        self._best = (
            self._shared(np.ones(len(regression.classes))) if calibration.several_labels else self._chances.max()
        )

    def of_labels(self, labels: Labels) -> Floats:
        """A row without any gets the least that its own chances can give it, which is none."""
        classes = self._regression.classes
        own = np.full(max(labels.classes.max(initial=0), classes.max(initial=0)) + 1, self._chances[-1])
        own[classes] = self._chances[:-1]
        misses = np.log1p(-np.minimum(own, 1 - TUNING.least_chance))
        return np.where(labels.sizes > 0, self._of_chances(-np.expm1(labels.summed(misses))), 0)

    def of_scores(self, scores: Floats, distances: Floats) -> Floats:
        """For items without a label, at these cosine distances. A copy of the query is of its class."""
        shared = self._shared(chances(scores, self._calibration)[..., :-1])
        return np.where(distances <= self._same, 0, self._of_chances(shared))

    def _shared(self, others: Floats) -> Floats:
        both = others * self._chances[:-1]
        return np.asarray(1 - np.prod(1 - both, axis=-1) if self._calibration.several_labels else both.sum(axis=-1))

    def _of_chances(self, shared: Floats) -> Floats:
        penalties = np.log(max(self._best, TUNING.least_chance) / np.maximum(shared, TUNING.least_chance))
        return np.where(penalties > 1e-6, penalties, 0)  # less is rounding


def _in_numpy(model: ClassModel, segments: Sequence[CosineSegment], query: CosineQuery, weight: float) -> Found:
    """The twin of `kernel/blend.c`, which gives every allowed item its penalty."""
    [regression] = model.regressions(query.vector[None], exact=query.exact)
    arrivals, distances = nearest(
        segments, query._replace(k=MAX_ITEMS, radius=query.radius + _SKETCH_ERROR, exact=False)
    )
    penalties = np.zeros(len(arrivals), np.float32)
    if query.vector.any() and len(regression.distances):
        own, labels = Penalties(regression, model.calibration), model.labels(arrivals)
        penalties[:] = weight * own.of_labels(labels)
        for bare in np.array_split(np.flatnonzero(labels.sizes == 0), len(arrivals) // 4096 + 1):
            penalties[bare] = weight * own.of_scores(
                regression.scores_of(model.vectors(arrivals[bare])), distances[bare]
            )
    order = np.lexsort((arrivals, distances := distances + penalties))
    if query.exact:
        near = distances <= distances[order[: query.k]].max(initial=0) + 2 * _SKETCH_ERROR
        return arrivals[near], penalties[near]
    order = order[distances[order] <= query.radius][: query.k]
    return arrivals[order], distances[order]
