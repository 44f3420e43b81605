"""A search with `rerank`: gathers candidates by their codes, and orders them by the centred cosine of their vectors."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hashdb.index import rerank
from hashdb.index.index import Index
from hashdb.index.scan import Hits
from hashdb.index.weights import Weights
from hashdb.search import kept
from hashdb.search.request import Request
from hashdb.storage import catalog, features
from hashdb.storage.entries import Arrivals
from hashdb.storage.transaction import Transaction

Distances = NDArray[np.float64]


@dataclass
class Reranking:
    db: Transaction | None
    stored: catalog.Catalog
    index: Index
    request: Request
    modality: str
    itself: int | None
    threads: int

    def __post_init__(self) -> None:
        #: If not, every vector comes from the file.
        self._sketched = all(part.slot.sketched for part in self.index.segments)

    def hits(self, weights: Weights, vectors: NDArray[np.float32]) -> Hits:
        wanted, centre = max(self.request.rerank or 0, self.request.k), self._centre()
        step, parts = max(1, kept.FETCHED_ROWS // wanted), []
        for start in range(0, len(vectors), step):
            queries = vectors[start : start + step]
            copies = self._copies(queries)
            candidates = self._candidates(weights.of(slice(start, start + step)), copies, wanted)
            estimates = [self._estimates(*each, centre) for each in zip(queries, candidates, copies, strict=True)]
            unsure = [arrivals[rows] for arrivals, (_, rows) in zip(candidates, estimates, strict=True)]
            for number, found, true in kept.true_vectors(self.db, self.modality, len(centre), unsure):
                distances, rows = estimates[number]
                distances[rows[found]] = rerank.by_cosine(queries[number], true, centre)
            hits = rerank.ordered(candidates, [distances for distances, _ in estimates], self.request.k)
            parts.append(hits._replace(queries=hits.queries + start))
        return Hits(*map(np.concatenate, zip(*parts, strict=True))).within(self.request.radius)

    def _centre(self) -> NDArray[np.float64]:
        for part in self.index.segments if self._sketched else ():
            if own := part.sketched.vectors.get(self.modality):
                return own.centre
        return features.rerank_center(kept.opened(self.db), self.modality)

    def _copies(self, queries: NDArray[np.float32]) -> list[Arrivals]:
        """For each query, the items that pass the filter and have its fingerprint."""
        prints = rerank.fingerprints(queries).tolist()
        if self._sketched:
            return [self.index.copies(self.modality, key) for key in prints]
        copies = features.with_fingerprints(kept.opened(self.db), self.modality, prints)
        copies = {key: found[self.index.allows(found)] for key, found in copies.items()}
        return [copies.get(key, np.empty(0, np.int64)) for key in prints]

    def _candidates(self, weights: Weights, copies: list[Arrivals], wanted: int) -> list[Arrivals]:
        """For each query, up to `wanted` of each kind: the nearest codes, near-duplicates, and exact copies."""
        wanted += self.itself is not None
        searches = [self.index.nearest(weights, wanted, None, self.threads)]
        if detail_bits := self.stored.settings.detail_bits:
            detail = rerank.detail_only(weights, detail_bits)
            searches.append(self.index.nearest(detail, wanted, rerank.NEAR_DUPLICATE_BITS, self.threads))
        kinds = [np.split(hits.arrivals, np.searchsorted(hits.queries, np.arange(1, len(copies)))) for hits in searches]
        kinds.append([found[:wanted] for found in copies])
        joined = (found[found != self.itself] for found in map(np.concatenate, zip(*kinds, strict=True)))
        return [found[np.sort(np.unique(found, return_index=True)[1])] for found in joined]

    def _estimates(
        self, query: NDArray[np.float32], arrivals: Arrivals, copies: Arrivals, centre: NDArray[np.float64]
    ) -> tuple[Distances, NDArray[np.intp]]:
        """The distances by the sketches, and which of them only the true vectors can give."""
        distances, errors = np.full(len(arrivals), rerank.NO_VECTOR), np.zeros(len(arrivals))
        if not self._sketched or rerank.is_at(query, centre):
            return distances, np.arange(len(arrivals))
        for part in self.index.sketches(self.modality):
            rows, positions = part.find(arrivals)
            if len(rows):
                distances[rows], errors[rows] = part.sketches.centred_distances(positions, query, centre)
        if len(copies):
            # Other vectors can have the same fingerprint, but they are not also this near.
            same = np.isin(arrivals, copies) & (distances <= errors) & (errors <= kept.TOLERANCE)
            distances[same] = errors[same] = 0
        radius = np.inf if self.request.radius is None else self.request.radius
        return distances, np.flatnonzero((errors > kept.TOLERANCE) | (np.abs(distances - radius) < errors))
