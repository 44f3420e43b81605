"""A search with `rank="cosine"` or `rank="blend"`."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hashdb.hash_function import Floats
from hashdb.index import rerank
from hashdb.index.cosine.arguments import CosineQuery, CosineSegment
from hashdb.index.cosine.nearest import nearest
from hashdb.index.index import Index
from hashdb.index.scan import Hits
from hashdb.search import kept
from hashdb.search.blending import Blend
from hashdb.search.request import Request
from hashdb.storage.entries import Arrivals
from hashdb.storage.transaction import Transaction

#: Starting a thread takes about as long as this many quick queries.
QUERIES_A_THREAD = 4
#: A sketch puts a copy of the query at most this far away.
COPY_DISTANCE = 1e-6
_NONE = np.empty(0, np.intp)


class Found(NamedTuple):
    """One query's hits."""

    arrivals: Arrivals
    distances: NDArray[np.float64]
    #: The hits that only their true vectors can place, and those hits' penalties.
    unsure: NDArray[np.intp]
    penalties: Floats


@dataclass
class CosineSearch:
    db: Transaction | None
    index: Index
    request: Request
    modality: str
    blend: Blend | None
    itself: int | None

    def hits(self, vectors: NDArray[np.float32], threads: int) -> Hits:
        if (threads := min(threads, len(vectors) // (1 if self.request.exact else QUERIES_A_THREAD))) > 1:
            with ThreadPoolExecutor(threads) as pool:
                # Several slices a thread, since queries differ in cost.
                slices = pool.map(lambda some: [*map(self._found, some)], np.array_split(vectors, 8 * threads))
                found = [one for some in slices for one in some]
        else:
            found = [*map(self._found, vectors)]
        unsure = [one.arrivals[one.unsure] for one in found]
        for number, rows, true in kept.true_vectors(self.db, self.modality, vectors.shape[1], unsure):
            one = found[number]
            one.distances[one.unsure[rows]] = _distances(vectors[number], true) + one.penalties[rows]
        return self._best(found).within(self.request.radius)

    def _best(self, found: list[Found]) -> Hits:
        parts = [(_NONE, _NONE, np.empty(0))]
        for number, (arrivals, distances, *_) in enumerate(found):
            order = np.lexsort((arrivals, distances))
            order = (order if self.itself is None else order[arrivals[order] != self.itself])[: self.request.k]
            parts.append((np.full(len(order), number), arrivals[order], distances[order]))
        return Hits(*(parts[1] if len(found) == 1 else map(np.concatenate, zip(*parts, strict=True))))

    def _found(self, vector: NDArray[np.float32]) -> Found:
        request, segments = self.request, self.index.sketches(self.modality)
        radius = math.inf if request.radius is None else request.radius + COPY_DISTANCE
        query = CosineQuery(vector, request.k + (self.itself is not None), radius, request.effort, request.exact)
        if self.blend:
            segments = self.blend.penalised(segments, query, request.label_weight)
        arrivals, sketched = nearest(segments, query)
        distances = sketched.astype(np.float64)
        if len(arrivals) and distances[0] < COPY_DISTANCE:
            copies = np.isin(arrivals, self.index.copies(self.modality, rerank.fingerprints(vector[None])[0]))
            distances[copies & (distances < COPY_DISTANCE)] = 0
        return Found(arrivals, distances, *_unsure(segments, arrivals, -1 if request.exact else kept.TOLERANCE))


def _unsure(segments: list[CosineSegment], arrivals: Arrivals, tolerance: float) -> tuple[NDArray[np.intp], Floats]:
    """The hits whose sketch may be more than `tolerance` off, and their penalties."""
    if not (loose := [part for part in segments if part.sketches.worst_error > tolerance]):
        return _NONE, np.empty(0)
    unsure, added = np.zeros(len(arrivals), np.bool_), np.zeros(len(arrivals))
    for part in loose:
        hits, positions = part.find(arrivals)
        unsure[hits] = part.sketches.errors[positions] > tolerance
        if part.sets is not None and part.penalties is not None:
            added[hits] = part.penalties[part.sets.of_rows[positions]]
    return np.flatnonzero(unsure), added[unsure]


def _distances(query: Floats, vectors: Floats) -> Floats:
    """Half the squared distance of unit vectors is 1 - cosine, and is exactly zero for a copy."""
    units = np.vstack([query, vectors], dtype=np.float64)
    lengths = np.linalg.norm(units, axis=1)
    units /= np.where(lengths > 0, lengths, 1)[:, None]
    return np.where(lengths[0] * lengths[1:] > 0, np.minimum(np.square(units[1:] - units[0]).sum(axis=1) / 2, 2), 1)
