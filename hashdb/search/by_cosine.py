"""A search by the vectors: `cosine`, `blend`, `l2` or `dot`."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hashdb.hash_function import Floats
from hashdb.index.cosine.blend import nearest_by_blend
from hashdb.index.cosine.nearest import METRICS, CosineQuery, Metric, nearest
from hashdb.index.scan import Hits
from hashdb.search import fetch
from hashdb.search.plans import Plan, Query
from hashdb.storage.entries import Arrivals
from hashdb.storage.transaction import Transaction

#: Starting a thread takes about as long as this many quick queries.
QUERIES_A_THREAD = 4
#: Scaling a vector in float32 turns it by at most this distance. `storage/sql/nearest.sql` has it too.
ROUNDING = 1e-14


class Found(NamedTuple):
    """One query's hits. In an exact search they are all that could be, and the distances are only their penalties.

    `l2` and `dot` have none, and give minus their number, by which `storage/sql/nearest.sql` knows them.
    """

    arrivals: Arrivals
    distances: NDArray[np.float64]


def hits(plan: Plan, query: Query, k: int, db: Transaction | None, threads: int) -> Hits:
    (modality, vectors, _, itself, _), exact = query, plan.name == "exact"
    assert modality is not None and vectors is not None
    search = partial(found_for, plan, query, k + (itself is not None))
    if (threads := min(threads, len(vectors) // (1 if exact else QUERIES_A_THREAD))) > 1:
        with ThreadPoolExecutor(threads) as pool:
            # Several slices a thread, since queries differ in cost.
            slices = pool.map(lambda some: [*map(search, some)], np.array_split(vectors, 8 * threads))
            found = [one for some in slices for one in some]
    else:
        found = [*map(search, vectors)]
    if not exact and itself is None:
        return Hits.numbered(found).within(plan.request.radius)
    if exact and db:
        for number, rows, true in fetch.true_vectors(db, modality, vectors.shape[1], [one.arrivals for one in found]):
            penalties = np.maximum(found[number].distances[rows], 0)
            found[number].distances[rows] = penalties + _distances(vectors[number], true, _metric(plan))
    best = []
    for arrivals, distances in found:
        order = np.lexsort((arrivals, distances))
        order = (order if itself is None else order[arrivals[order] != itself])[:k]
        best.append((arrivals[order], distances[order]))
    return Hits.numbered(best).within(plan.request.radius)


def found_for(plan: Plan, query: Query, k: int, vector: NDArray[np.float32]) -> Found:
    request, modality = plan.request, str(query.modality)
    radius, segments = math.inf if request.radius is None else request.radius, plan.filtered.sketches(modality)
    asked = CosineQuery(vector, k, radius, request.effort, request.exact, _metric(plan))
    if model := query.model:
        weight = model.calibration.label_weight if request.label_weight is None else request.label_weight
        arrivals, sketched = nearest_by_blend(model, segments, asked, weight)
    else:
        arrivals, sketched = nearest(segments, asked)
    if request.exact and not model:
        return Found(arrivals, np.full(len(arrivals), -METRICS[asked.metric], np.float64))
    return Found(arrivals, sketched.astype(np.float64))


def _metric(plan: Plan) -> Metric:
    return rank if (rank := plan.request.rank) in ("l2", "dot") else "cosine"


def _distances(query: Floats, vectors: Floats, metric: Metric) -> Floats:
    """Half the squared distance of unit vectors is 1 - cosine, and is exactly zero for a copy."""
    units = np.vstack([query, vectors], dtype=np.float64)
    if metric != "cosine":
        terms = np.square(units[1:] - units[0]) if metric == "l2" else units[1:] * units[0]
        return np.asarray(np.sqrt(terms.sum(axis=1)) if metric == "l2" else 0 - terms.sum(axis=1))
    lengths = np.linalg.norm(units, axis=1)
    units /= np.where(lengths > 0, lengths, 1)[:, None]
    distances = np.minimum(np.square(units[1:] - units[0]).sum(axis=1) / 2, 2)
    return np.where(lengths[0] * lengths[1:] > 0, distances * (distances > ROUNDING), 1)
