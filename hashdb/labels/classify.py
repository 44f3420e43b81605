"""`classify`: a query's likeliest classes, and how strange it is beside the labelled items."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from hashdb.arrays import to_arrow
from hashdb.errors import InputError
from hashdb.hash_function import Floats
from hashdb.index.cosine.class_model import Regression
from hashdb.labels.modality_items import Items

#: Labelled items that a query's strangeness is set beside. More place it better, and delay a first call.
HELD_OUT = 500


@dataclass(frozen=True)
class Reference:
    """What the store's own labelled items look like as queries."""

    strangeness: Floats

    @classmethod
    def of(cls, items: Items) -> "Reference":
        sample = np.random.default_rng(0).permutation(items.model.arrivals(labelled=True))[:HELD_OUT]
        return cls(np.array([*map(_strangeness, items.model.of_items(sample))]))

    def novelty(self, strangeness: Floats) -> Floats:
        """The share of the store's own items that are less strange. Past the strangest it goes on rising toward 1."""
        weights = 1 / np.maximum(self.strangeness.std(axis=0), 1e-6)
        own, strangest = np.sort(self.strangeness @ weights), np.array([2, 1]) @ weights
        return np.asarray(np.interp(strangeness @ weights, [0, *own, strangest], np.linspace(0, 1, len(own) + 2)))


def classify(items: Items, reference: Reference, queries: Floats, k: int) -> pa.Table:
    if not (has_direction := queries.any(axis=1)).all():
        raise InputError(f"Query {has_direction.argmin()} is all zeros, so it has no direction to be classified by.")
    k = min(k, len(items.classes_in_use))
    classes, chances, strangeness = (
        np.empty((len(queries), k), np.intp),
        np.empty((len(queries), k)),
        np.empty((len(queries), 2)),
    )
    for row, regression in enumerate(items.model.regressions(queries)):
        (classes[row], chances[row]), strangeness[row] = items.likeliest(regression, k), _strangeness(regression)
    columns = {
        "query": to_arrow(np.repeat(np.arange(len(queries)), k)),
        "label": items.names(classes.ravel()),
        "probability": to_arrow(chances.ravel()),
        "novelty": to_arrow(np.repeat(reference.novelty(strangeness), k)),
    }
    return pa.table(columns)


def _strangeness(regression: Regression) -> tuple[float, float]:
    """The distance to the nearest labelled item, and how far the best score falls short of 1."""
    return regression.distances.min(initial=2), 1 - min(regression.scores.max(initial=0), 1)
