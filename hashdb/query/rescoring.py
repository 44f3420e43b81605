"""A search with `rerank`: gathers candidates, fetches their kept features, and orders them by cosine."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hashdb.errors import InputError
from hashdb.index import rerank
from hashdb.index.index import Index
from hashdb.index.scan import Hits
from hashdb.index.weights import Weights
from hashdb.query.request import Request
from hashdb.storage import catalog, features
from hashdb.storage.entries import Arrivals
from hashdb.storage.session import Session

#: The features of about this many candidates are in memory at once.
CANDIDATES = 20_000


@dataclass
class Reranking:
    db: Session
    stored: catalog.Catalog
    index: Index
    request: Request
    itself: int | None
    threads: int

    def hits(self, weights: Weights, vectors: NDArray[np.float32] | None) -> Hits:
        request = self.request
        modality, vectors = (str(request.modality), vectors) if vectors is not None else self._own_vector()
        mean = features.rerank_center(self.db, modality)
        wanted = max(request.rerank or 0, request.k)
        step, parts = max(1, CANDIDATES // wanted), []
        for start in range(0, len(vectors), step):
            some = slice(start, start + step)
            candidates = self._candidates(weights.of(some), modality, vectors[some], wanted)
            kept = features.vectors(self.db, modality, len(mean), np.unique(np.concatenate(candidates)))
            hits = rerank.by_cosine(vectors[some], candidates, *kept, mean, request.k)
            parts.append(hits._replace(queries=hits.queries + start))
        hits = Hits(*map(np.concatenate, zip(*parts, strict=True)))
        return hits if request.radius is None else hits.take(np.flatnonzero(hits.distances <= request.radius))

    def _own_vector(self) -> tuple[str, NDArray[np.float32]]:
        """For a search by id: the item's vector of the modality asked for, or else of the first it has."""
        for name in [self.request.modality] if self.request.modality else self.stored.modalities:
            _, vectors = features.vectors(self.db, name, self.stored.modalities[name].width, np.array([self.itself]))
            if len(vectors):
                return name, vectors
        raise InputError(
            f"The item {self.request.id!r} has no vector of the modality {self.request.modality!r} to re-rank by."
        )

    def _candidates(self, weights: Weights, modality: str, vectors: NDArray[np.float32], wanted: int) -> list[Arrivals]:
        """For each query, up to `wanted` of each kind: the nearest codes, near-duplicates, and exact copies."""
        wanted += self.itself is not None
        searches = [self.index.nearest(weights, wanted, None, self.threads)]
        if detail_bits := self.stored.settings.detail_bits:
            detail = rerank.detail_only(weights, detail_bits)
            searches.append(self.index.nearest(detail, wanted, rerank.NEAR_DUPLICATE_BITS, self.threads))
        kinds = [
            np.split(hits.arrivals, np.searchsorted(hits.queries, np.arange(1, len(vectors)))) for hits in searches
        ]

        prints = rerank.fingerprints(vectors).tolist()
        copies = features.with_fingerprints(self.db, modality, prints)
        copies = {key: found[self.index.allows(found)] for key, found in copies.items()}
        kinds.append([copies.get(key, np.empty(0, np.int64))[:wanted] for key in prints])
        return [found[found != self.itself] for found in map(np.concatenate, zip(*kinds, strict=True))]
