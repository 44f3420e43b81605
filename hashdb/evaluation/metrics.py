"""One query's figures, each the exact mean over every order of the items that tie."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import digamma

from hashdb.hash_function import Floats

#: The names of the means of what `figures` returns, in its order.
METRICS = ("map", "p10", "p1pct")


class Ties(NamedTuple):
    """The groups of items at one distance that hold a relevant item, nearest first."""

    ahead: NDArray[np.intp]  # items that are strictly nearer
    size: NDArray[np.intp]
    hits: NDArray[np.intp]  # relevant items in the group

    @classmethod
    def of(cls, distances: Floats, relevant: NDArray[np.bool_]) -> "Ties":
        ordered = np.sort(distances)
        levels, hits = np.unique(distances[relevant], return_counts=True)
        ahead = np.searchsorted(ordered, levels)
        return cls(ahead, np.searchsorted(ordered, levels, side="right") - ahead, hits)

    def precision(self, k: int) -> float:
        return float(self.hits @ np.clip((k - self.ahead) / self.size, 0, 1) / k)

    def average_precision(self) -> float:
        """Place j of a group is relevant with chance hits / size, and each place before it then with chance `others`.

        So its precision is (earlier + 1 + (j - 1) others) / (ahead + j), whose sum over j needs only harmonic numbers.
        """
        ahead, size, hits = self
        earlier = np.cumsum(hits) - hits
        others = (hits - 1) / np.maximum(size - 1, 1)
        harmonic = digamma(ahead + size + 1) - digamma(ahead + 1)
        precisions = others * size + (earlier + 1 - others * (ahead + 1)) * harmonic
        return float(hits / size @ precisions / hits.sum())


def figures(distances: Floats, relevant: NDArray[np.bool_]) -> tuple[float, float, float]:
    """Average precision, and precision in the top 10 and the top 1%. At least one item must be relevant."""
    ties, items = Ties.of(distances, relevant), len(distances)
    return ties.average_precision(), ties.precision(min(10, items)), ties.precision(-(-items // 100))


def true_neighbours(cosines: Floats) -> NDArray[np.intp]:
    """The top 10 by these distances, and any that tie with the tenth. An infinite distance is never among them."""
    last = min(10, len(cosines)) - 1
    return np.flatnonzero((cosines <= np.partition(cosines, last)[last]) & np.isfinite(cosines))


def recall(distances: Floats, neighbours: NDArray[np.intp]) -> float:
    """The share of the top 10 that are `true_neighbours`, or of as many as there are. NaN if there are none."""
    if not (k := min(10, len(neighbours))):
        return np.nan
    edge, own = np.partition(distances, k - 1)[k - 1], distances[neighbours]
    share_of_ties = (k - np.sum(distances < edge)) / np.sum(distances == edge)
    return float(np.sum(own < edge) + np.sum(own == edge) * share_of_ties) / k
