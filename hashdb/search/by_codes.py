"""A search by the codes. With `rerank` they only gather candidates, which the centred cosine then orders."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hashdb.index import rerank
from hashdb.index.scan import Hits
from hashdb.index.weights import Weights
from hashdb.search import examples, fetch
from hashdb.search.plans import TOLERANCE, Plan, Query
from hashdb.search.query_vectors import check_scale
from hashdb.storage import features
from hashdb.storage.entries import Arrivals
from hashdb.storage.transaction import Transaction

Distances = NDArray[np.float64]


def hits(plan: Plan, query: Query, k: int, db: Transaction | None, threads: int) -> Hits:
    (modality, vectors, _, itself, votes), request = query, plan.request
    if votes is not None and (vectors is None or itself is not None):
        weights = votes
    else:
        assert plan.functions and vectors is not None
        if request.rerank or not plan.functions.normalize:
            check_scale(plan.view.catalog, str(modality), vectors)
        weights = plan.functions.weigh(vectors, request.rank == "soft")
        weights = weights if votes is None else examples.with_queries(votes, weights, request)
    if request.rerank and vectors is not None:
        return _Reranking(plan, str(modality), itself, k, db, threads).hits(weights, vectors)
    found = plan.filtered.nearest(weights, k + (itself is not None), request.code_radius, threads)
    return found if itself is None else found.take(np.flatnonzero(found.arrivals != itself)[:k])


@dataclass
class _Reranking:
    plan: Plan
    modality: str
    itself: int | None
    k: int
    #: If there is one, the distances are those of the true vectors, and otherwise of their sketches.
    db: Transaction | None
    threads: int

    def hits(self, weights: Weights, vectors: NDArray[np.float32]) -> Hits:
        wanted, found = max(self.plan.request.rerank or 0, self.k), []
        for start in range(0, len(vectors), step := max(1, fetch.FETCHED_ROWS // wanted)):
            queries = vectors[start : start + step]
            copies = [self.plan.filtered.copies(self.modality, key) for key in rerank.fingerprints(queries).tolist()]
            candidates = self._candidates(weights.of(slice(start, start + step)), copies, wanted)
            distances = (
                self._true(self.db, queries, candidates)
                if self.db
                else [*map(self._estimates, queries, candidates, copies)]
            )
            for arrivals, far in zip(candidates, distances, strict=True):
                # Ties go by arrival, but candidates without a vector keep the order that their codes gave them.
                order = np.lexsort((np.where(far == rerank.NO_VECTOR, 0, arrivals), far))[: self.k]
                found.append((arrivals[order], far[order]))
        return Hits.numbered(found).within(self.plan.request.radius)

    def _candidates(self, weights: Weights, copies: list[Arrivals], wanted: int) -> list[Arrivals]:
        """For each query, up to `wanted` of each kind: the nearest codes, near-duplicates, and exact copies."""
        wanted += self.itself is not None
        searches = [self.plan.filtered.nearest(weights, wanted, None, self.threads)]
        if detail_bits := self.plan.view.catalog.settings.detail_bits:
            detail = rerank.detail_only(weights, detail_bits)
            searches.append(self.plan.filtered.nearest(detail, wanted, rerank.NEAR_DUPLICATE_BITS, self.threads))
        kinds = [np.split(hits.arrivals, np.searchsorted(hits.queries, np.arange(1, len(copies)))) for hits in searches]
        kinds.append([found[:wanted] for found in copies])
        joined = (found[found != self.itself] for found in map(np.concatenate, zip(*kinds, strict=True)))
        return [found[np.sort(np.unique(found, return_index=True)[1])] for found in joined]

    def _true(self, db: Transaction, queries: NDArray[np.float32], candidates: list[Arrivals]) -> list[Distances]:
        centre = features.rerank_center(db, self.modality)
        distances = [np.full(len(arrivals), rerank.NO_VECTOR) for arrivals in candidates]
        for number, found, true in fetch.true_vectors(db, self.modality, len(centre), candidates):
            distances[number][found] = rerank.by_cosine(queries[number], true, centre)
        return distances

    def _estimates(self, query: NDArray[np.float32], arrivals: Arrivals, copies: Arrivals) -> Distances:
        distances = np.full(len(arrivals), rerank.NO_VECTOR)
        for part in self.plan.filtered.sketches(self.modality):
            rows, positions = part.find(arrivals)
            if len(rows):
                distances[rows] = part.sketches.centred_distances(positions, query)
        if len(copies):  # other vectors can have the same fingerprint, but they are not also this near
            distances[np.isin(arrivals, copies) & (distances <= TOLERANCE)] = 0
        return distances
