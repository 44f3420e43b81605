"""Scores a ranking of everything stored so far. An item is relevant to a query if they share a label.

Each of a query's figures is the exact mean over every order of the items that tie.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial, reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.special import digamma

from hashdb.evaluation.rankers import Distances, exact
from hashdb.evaluation.rounds import ReplayRound
from hashdb.hash_function import Floats
from hashdb.hashing.rows import Labels, Rows

#: The names of the means of what `figures` returns, in its order.
METRICS = ("map", "p10", "p1pct")
#: Queries are taken in blocks, so that at most this many distances are held at once.
BLOCK_DISTANCES = 2**25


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


class Scorer:
    """Asks the last round's queries of one modality.

    It leaves out what it cannot judge: items without a label, and queries to which no stored item is relevant.
    """

    def __init__(self, rounds: Sequence[ReplayRound], modality: str) -> None:
        last = rounds[-1]
        classes, asked = len(last.chunk.class_rows), reduce(Rows.joined, last.queries())
        batches = [_with_classes(labels, classes) for this in rounds for labels in this.labels]
        self._labelled = [np.diff(labels.indptr) > 0 for labels in batches]
        members = sparse.vstack(batches, format="csr")[np.concatenate(self._labelled)].tocsc()
        #: Each class's items. SciPy's own indexing would take longer than a query.
        self._members = np.split(members.indices, members.indptr[1:-1])

        labels = _with_classes(asked.labels, classes)
        answerable = asked.present[modality] & (labels @ np.diff(members.indptr) > 0)
        self.modality, self._vectors, self._labels = modality, asked.vectors[modality][answerable], labels[answerable]
        self.by_cosine: Distances = partial(exact, "cosine", rounds, modality)
        self.items, self.queries = members.shape[0], len(self._vectors)
        #: Which queries have a class that first arrived in this round.
        self.new = self._labels[:, last.chunk.known :].sum(axis=1) > 0

    def scores(self, ranking: Distances) -> Floats:
        """(queries, metrics and then recall)."""
        scores, neighbours = np.empty((self.queries, len(METRICS) + 1)), self._neighbours
        classes = np.split(self._labels.indices, self._labels.indptr[1:-1])
        for query, distances in enumerate(self._each_query(ranking)):
            relevant = np.zeros(self.items, np.bool_)
            for number in classes[query]:
                relevant[self._members[number]] = True
            scores[query] = *figures(distances, relevant), recall(distances, neighbours[query])
        return scores

    @cached_property
    def _neighbours(self) -> list[NDArray[np.intp]]:
        return list(map(true_neighbours, self._each_query(self.by_cosine)))

    def _each_query(self, ranking: Distances) -> Iterator[Floats]:
        step = max(1, BLOCK_DISTANCES // max(1, self.items))
        for start in range(0, self.queries, step):
            vectors = self._vectors[start : start + step]
            distances, done = np.empty((len(vectors), self.items), np.float32), 0
            for part, labelled in zip(ranking(vectors), self._labelled, strict=True):
                distances[:, done : (done := done + labelled.sum())] = part if labelled.all() else part[:, labelled]
            yield from distances


def scorers(rounds: Sequence[ReplayRound]) -> list[Scorer]:
    """One for each modality that the last round has queries in."""
    return [Scorer(rounds, name) for name in sorted({name for rows in rounds[-1].queries() for name in rows.vectors})]


def _with_classes(labels: Labels, classes: int) -> Labels:
    cut = labels[:, :classes]
    return sparse.csr_array((cut.data, cut.indices, cut.indptr), (labels.shape[0], classes))
