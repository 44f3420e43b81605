"""`classify`: a query's likeliest classes, from a regression on its nearest labelled items."""

import math
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from hashdb.arrays import to_arrow
from hashdb.errors import InputError
from hashdb.hash_function import Floats
from hashdb.index.cosine.nearest import CosineQuery, nearest
from hashdb.index.cosine.rotation import rotate, unrotate
from hashdb.index.cosine.sketches import unit_vectors
from hashdb.labels.class_scores import (
    KEPT_SCORES,
    Calibration,
    Floats32,
    Scores,
    factor,
    kernel,
    solve,
    squared_distances,
)
from hashdb.labels.live_items import Items
from hashdb.storage.entries import Arrivals

NEIGHBOURS = 100  # more are a little more accurate, at a cost that grows as the square
#: The kernel's reach, in mean squared distances of the neighbours. Less trusts the very nearest more.
REACH = 2.0
RIDGE = 0.1  # more suits noisy labels
#: Stored items classified without their own labels, to calibrate on. More do it better, and delay a first call.
HELD_OUT = 1000
#: The calibration is fitted again after each round, and this many times as the number of labelled items doubles.
REFITS = 8
#: Queries are scored together until their scores would have this many columns or rows.
BATCH_VALUES, BATCH_ROWS = 2**18, 256


class Evidence(NamedTuple):
    scores: Scores
    #: (queries, 2): the distance to the nearest labelled item, and how far the best score falls short of 1.
    strangeness: Floats


class Reference(NamedTuple):
    """What the store's own labelled items look like as queries."""

    key: object
    calibration: Calibration
    strangeness: Floats

    def novelty(self, strangeness: Floats) -> Floats:
        """The share of the store's own items that are less strange. Past the strangest it goes on rising toward 1."""
        weights = 1 / np.maximum(self.strangeness.std(axis=0), 1e-6)
        own, strangest = np.sort(self.strangeness @ weights), np.array([2, 1]) @ weights
        return np.asarray(np.interp(strangeness @ weights, [0, *own, strangest], np.linspace(0, 1, len(own) + 2)))


class Classifier:
    """For one snapshot."""

    def __init__(self, items: Items, earlier: "Classifier | None") -> None:
        self.items, self._labelled = items, items.having_labels()
        self._labelled.require_two_classes("classify")
        key = items.rounds, int(REFITS * math.log2(len(self._labelled.arrivals))), self._labelled.several_labels
        self._reference: Reference = earlier._reference if earlier and earlier._reference.key == key else self._fit(key)

    def classify(self, queries: Floats32, k: int) -> pa.Table:
        units, lengths = unit_vectors(queries)
        if not lengths.all():
            raise InputError(f"Query {lengths.argmin()} is all zeros, so it has no direction to be classified by.")
        classes, reference = len(self._labelled.classes_in_use), self._reference
        k = min(k, classes)
        scores, strangeness = self._evidence(units, max(k, KEPT_SCORES))
        columns = {
            "query": to_arrow(np.repeat(np.arange(len(queries)), k)),
            "label": self.items.names(scores.classes[:, :k].ravel()),
            "probability": to_arrow(reference.calibration.probabilities(scores, classes)[:, :k].ravel()),
            "novelty": to_arrow(np.repeat(reference.novelty(strangeness), k)),
        }
        return pa.table(columns)

    def _fit(self, key: object) -> Reference:
        items = self._labelled
        sample = np.random.default_rng(0).choice(items.arrivals, min(HELD_OUT, len(items.arrivals)), replace=False)
        width = len(items.index.sketches(items.modality)[0].sketches["mean"])
        scores, strangeness = self._evidence(unrotate(items.vectors(sample), width), KEPT_SCORES, sample)
        calibration = Calibration.fitted(scores, items.labels(sample), len(items.classes_in_use), items.several_labels)
        return Reference(key, calibration, strangeness)

    def _evidence(self, units: Floats32, kept: int, own: Arrivals | None = None) -> Evidence:
        """`own` has, for each query, the stored item that must not vouch for it."""
        items = self._labelled
        step = min(BATCH_ROWS, max(1, BATCH_VALUES // len(items.classes)))
        none = np.empty((0, min(kept, len(items.classes_in_use))), np.float32)
        scores = [Scores(none.astype(np.int32), none)]
        gaps: list[float] = []
        for start in range(0, len(units), step):
            some = units[start : start + step]
            left_out = np.full(len(some), -1) if own is None else own[start : start + step]
            neighbours, weights, nearest_ones = zip(*map(self._weigh, some, rotate(some), left_out), strict=True)
            labels = items.labels(np.concatenate(neighbours)).tocoo()
            asker = np.repeat(np.arange(len(some)), [*map(len, neighbours)])
            classes, columns = np.unique(labels.col, return_inverse=True)
            values = np.zeros((len(some), len(classes)), np.float32)
            np.add.at(values, (asker[labels.row], columns), np.concatenate(weights)[labels.row])
            scores.append(Scores.of(values, classes.astype(np.intp), items.classes_in_use, kept))
            gaps += nearest_ones
        found = Scores.joined(scores)
        return Evidence(found, np.column_stack([gaps, 1 - np.clip(found.values[:, 0], 0, 1)]))

    def _weigh(self, unit: Floats32, rotated: Floats32, own: int) -> tuple[Arrivals, Floats32, float]:
        """The query's neighbours, the weight of each one's labels, and the distance to the nearest."""
        items = self._labelled
        found = nearest(items.index.sketches(items.modality), CosineQuery(unit, NEIGHBOURS + 1))[0]
        found = found[found != own][:NEIGHBOURS]
        if not len(found):
            return found, np.empty(0, np.float32), 2.0
        offsets = items.vectors(found) - rotated
        squares = np.vecdot(offsets, offsets)
        reach = REACH * float(squares.mean())
        lower = factor(kernel(squared_distances(offsets, offsets), reach), RIDGE)
        return found, solve(lower, kernel(squares, reach)), float(squares.min() / 2)
