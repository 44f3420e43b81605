"""Scores a ranking of everything stored so far. An item is relevant to a query if they share a label."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial, reduce
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from hashdb.evaluation.baselines import as_given
from hashdb.evaluation.metrics import METRICS, figures, recall, true_neighbours
from hashdb.evaluation.stream import ReplayRound
from hashdb.hash_function import Floats
from hashdb.hashing.common.label_sets import Labels
from hashdb.hashing.rows import Rows

#: Queries are taken in blocks, so that at most this many distances are held at once.
BLOCK_DISTANCES = 2**25

#: Queries -> what `Ranker.distances` gives for them.
Distances = Callable[[Floats], Iterator[Floats]]


class Ranker(Protocol):
    @property
    def seconds(self) -> float:
        """How long the last round trained for."""

    def after(self, this: ReplayRound) -> Self:
        """A copy that has stored this round too."""

    def distances(self, modality: str, queries: Floats) -> Iterator[Floats]:
        """(queries, items) for each stored batch in turn. Smaller is nearer."""


class Scorer:
    """Asks the last round's queries of one modality.

    It leaves out what it cannot judge: items without a label, and queries to which no stored item is relevant.
    """

    def __init__(self, rounds: Sequence[ReplayRound], modality: str) -> None:
        last = rounds[-1]
        classes, asked = len(last.chunk.class_rows), reduce(Rows.joined, last.queries())
        batches = [_with_classes(labels, classes) for this in rounds for labels in this.labels]
        self._labelled = [np.diff(labels.indptr) > 0 for labels in batches]
        self._members = sparse.vstack(batches, format="csr")[np.concatenate(self._labelled)].tocsc()

        labels = _with_classes(asked.labels, classes)
        answerable = asked.present[modality] & (labels @ np.diff(self._members.indptr) > 0)
        self.modality, self._vectors, self._labels = modality, asked.vectors[modality][answerable], labels[answerable]
        self.by_cosine: Distances = partial(as_given, rounds, modality)
        self.items, self.queries = self._members.shape[0], len(self._vectors)
        #: Which queries have a class that first arrived in this round.
        self.new = self._labels[:, last.chunk.known :].sum(axis=1) > 0

    def scores(self, ranking: Distances) -> Floats:
        """(queries, metrics and then recall)."""
        scores, neighbours = np.empty((self.queries, len(METRICS) + 1)), self._neighbours
        for query, distances in enumerate(self._each_query(ranking)):
            relevant = np.zeros(self.items, np.bool_)
            for number in _indices(self._labels, query):
                relevant[_indices(self._members, number)] = True
            scores[query] = *figures(distances, relevant), recall(distances, neighbours[query])
        return scores

    @cached_property
    def _neighbours(self) -> list[NDArray[np.intp]]:
        return list(map(true_neighbours, self._each_query(self.by_cosine)))

    def _each_query(self, ranking: Distances) -> Iterator[Floats]:
        step = max(1, BLOCK_DISTANCES // max(1, self.items))
        for start in range(0, self.queries, step):
            yield from self._distances(ranking, self._vectors[start : start + step])

    def _distances(self, ranking: Distances, vectors: Floats) -> Floats:
        distances, done = np.empty((len(vectors), self.items), np.float32), 0
        for part, labelled in zip(ranking(vectors), self._labelled, strict=True):
            distances[:, done : (done := done + labelled.sum())] = part if labelled.all() else part[:, labelled]
        return distances


def scorers(rounds: Sequence[ReplayRound]) -> list[Scorer]:
    """One for each modality that the last round has queries in."""
    return [Scorer(rounds, name) for name in sorted({name for rows in rounds[-1].queries() for name in rows.vectors})]


def _with_classes(labels: Labels, classes: int) -> Labels:
    cut = labels[:, :classes]
    return sparse.csr_array((cut.data, cut.indices, cut.indptr), (labels.shape[0], classes))


def _indices(matrix: "Labels | sparse.csc_array[np.float64]", line: int) -> NDArray[np.int32]:
    """Where a row of a CSR matrix, or a column of a CSC one, is set. SciPy's own indexing takes longer than a query."""
    return matrix.indices[matrix.indptr[line] : matrix.indptr[line + 1]]
