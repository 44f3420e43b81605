"""The k best hits of a plan: by the codes, by the vectors, by keywords, or by keywords fused with either."""

import math
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hashdb.hash_function import Floats
from hashdb.index import rerank
from hashdb.index.cosine.blend import nearest_by_blend
from hashdb.index.cosine.nearest import METRICS, CosineQuery, Metric, nearest
from hashdb.index.scan import Hits
from hashdb.index.weights import Weights
from hashdb.search import examples, fetch
from hashdb.search.plans import TOLERANCE, Plan, Query
from hashdb.search.query_vectors import check_scale
from hashdb.storage import features
from hashdb.storage.entries import Arrivals
from hashdb.storage.transaction import Transaction

Vectors = NDArray[np.float32]
Distances = NDArray[np.float64]

#: Starting a thread takes about as long as this many quick queries.
QUERIES_A_THREAD = 4
#: Scaling a vector in float32 turns it by at most this distance. `storage/sql/nearest.sql` has it too.
ROUNDING = 1e-14
#: How many hits of each ranking are fused, unless more are asked for. Pages within it fit together.
FUSED_DEPTH = 50
#: Added to each place in the query's ranking, and in the keywords'. Less makes that ranking's order count for more,
#: and having a place in it at all for less. So the keywords mostly say which items come, and the query in what order.
QUERY_OFFSET, KEYWORD_OFFSET = 10, 60


def best(plan: Plan, k: int) -> Hits:
    if plan.request.keywords is None:
        return _nearest(plan, k)
    from hashdb.index.keywords.bm25 import Bm25

    plan.view.bm25 = plan.view.bm25 or Bm25(plan.view.index)
    if plan.is_fused:
        return _fused(plan, k)
    found = (plan.view.bm25.best(plan.index, words, k) for words in plan.request.keywords)
    return Hits.numbered([(arrivals, -scores) for arrivals, scores in found])  # so that less is better


def _fused(plan: Plan, k: int) -> Hits:
    """By the reciprocal of an item's place in each ranking."""
    depth, keywords, found = max(k, FUSED_DEPTH), plan.request.keywords, []
    matching = {words: plan.view.bm25.best(plan.index, words, depth + 1)[0].tolist() for words in set(keywords)}
    by_query = _by_query(_nearest(plan, depth), len(keywords))
    for query, words, near in zip(plan.each_query(), keywords, by_query, strict=False):
        matches = [arrival for arrival in matching[words] if arrival != query.itself][:depth]
        shares: dict[int, float] = defaultdict(float)
        for ranking, offset in ((near.tolist(), QUERY_OFFSET), (matches, KEYWORD_OFFSET)):
            for place, arrival in enumerate(ranking, 1):
                shares[arrival] += (offset + 1) / (offset + place) / 2
        first = sorted(shares, key=shares.__getitem__, reverse=True)[:k]  # ties stay in the query's order
        found.append((np.array(first, np.int64), 1 - np.array([shares[arrival] for arrival in first])))
    return Hits.numbered(found)


def _by_query(hits: Hits, queries: int) -> list[Arrivals]:
    return np.split(hits.arrivals, hits.queries.searchsorted(np.arange(1, queries)))


def _nearest(plan: Plan, k: int) -> Hits:
    rank = _by_codes if plan.name in ("codes", "rerank") else _by_vectors
    if len(plan.queries) == 1:
        return rank(plan, plan.queries[0], k)
    none: Any = np.empty(0, np.int64), np.empty(0, np.int32 if plan.name == "codes" else np.float64)
    return Hits.numbered([rank(plan, query, k)[1:] for query in plan.queries] or [none])


def _by_codes(plan: Plan, query: Query, k: int) -> Hits:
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
        return _reranked(plan, query, weights, vectors, k)
    found = plan.index.nearest(weights, k + (itself is not None), request.code_radius, plan.threads)
    return found if itself is None else found.take(np.flatnonzero(found.arrivals != itself)[:k])


def _reranked(plan: Plan, query: Query, weights: Weights, vectors: Vectors, k: int) -> Hits:
    """The codes only gather candidates. The centred cosine orders them: the true one if the plan has the file."""
    modality, wanted, found = str(query.modality), max(plan.request.rerank or 0, k), []
    for start in range(0, len(vectors), step := max(1, fetch.FETCHED_ROWS // wanted)):
        queries = vectors[start : start + step]
        copies = [plan.index.copies(modality, key) for key in rerank.fingerprints(queries).tolist()]
        candidates = _candidates(plan, weights.of(slice(start, start + step)), copies, wanted, query.itself)
        if plan.db:
            distances = _true_centred(plan.db, modality, queries, candidates)
        else:
            distances = [*map(partial(_sketched_centred, plan, modality), queries, candidates, copies)]
        for arrivals, far in zip(candidates, distances, strict=True):
            # Ties go by arrival, but candidates without a vector keep the order that their codes gave them.
            order = np.lexsort((np.where(far == rerank.NO_VECTOR, 0, arrivals), far))[:k]
            found.append((arrivals[order], far[order]))
    return Hits.numbered(found).within(plan.request.radius)


def _candidates(plan: Plan, weights: Weights, copies: list[Arrivals], most: int, itself: int | None) -> list[Arrivals]:
    """For each query, up to `most` of each kind: the nearest codes, near-duplicates, and exact copies."""
    most += itself is not None
    searches = [plan.index.nearest(weights, most, None, plan.threads)]
    if detail_bits := plan.view.catalog.settings.detail_bits:
        detail = rerank.detail_only(weights, detail_bits)
        searches.append(plan.index.nearest(detail, most, rerank.NEAR_DUPLICATE_BITS, plan.threads))
    kinds = [*(_by_query(hits, len(copies)) for hits in searches), [found[:most] for found in copies]]
    joined = (found[found != itself] for found in map(np.concatenate, zip(*kinds, strict=True)))
    return [found[np.sort(np.unique(found, return_index=True)[1])] for found in joined]


def _true_centred(db: Transaction, modality: str, queries: Vectors, candidates: list[Arrivals]) -> list[Distances]:
    centre = features.rerank_center(db, modality)
    distances = [np.full(len(arrivals), rerank.NO_VECTOR) for arrivals in candidates]
    for number, found, true in fetch.true_vectors(db, modality, len(centre), candidates):
        distances[number][found] = rerank.by_cosine(queries[number], true, centre)
    return distances


def _sketched_centred(plan: Plan, modality: str, query: Vectors, arrivals: Arrivals, copies: Arrivals) -> Distances:
    distances = np.full(len(arrivals), rerank.NO_VECTOR)
    for part in plan.index.sketches(modality):
        rows, positions = part.find(arrivals)
        if len(rows):
            distances[rows] = part.sketches.centred_distances(positions, query)
    if len(copies):  # other vectors can have the same fingerprint, but they are not also this near
        distances[np.isin(arrivals, copies) & (distances <= TOLERANCE)] = 0
    return distances


def _by_vectors(plan: Plan, query: Query, k: int) -> Hits:
    (modality, vectors, _, itself, _), exact = query, plan.name == "exact"
    assert modality is not None and vectors is not None
    search = partial(by_sketches, plan, query, k + (itself is not None))
    if (threads := min(plan.threads, len(vectors) // (1 if exact else QUERIES_A_THREAD))) > 1:
        with ThreadPoolExecutor(threads) as pool:
            # Several slices a thread, since queries differ in cost.
            slices = pool.map(lambda some: [*map(search, some)], np.array_split(vectors, 8 * threads))
            found = [one for some in slices for one in some]
    else:
        found = [*map(search, vectors)]
    if exact and plan.db:
        for number, rows, true in fetch.true_vectors(plan.db, modality, vectors.shape[1], [one[0] for one in found]):
            distances = found[number][1]
            distances[rows] = np.maximum(distances[rows], 0) + _distances(vectors[number], true, _metric(plan))
    for number, (arrivals, distances) in enumerate(found if exact or itself is not None else ()):
        order = np.lexsort((arrivals, distances))
        order = (order if itself is None else order[arrivals[order] != itself])[:k]
        found[number] = arrivals[order], distances[order]
    return Hits.numbered(found).within(plan.request.radius)


def by_sketches(plan: Plan, query: Query, k: int, vector: Vectors) -> tuple[Arrivals, Distances]:
    """One query's hits. In an exact search they are all that could be, and the distances are only their penalties.

    `l2` and `dot` have none, and give minus their number, by which `storage/sql/nearest.sql` knows them.
    """
    request, segments = plan.request, plan.index.sketches(str(query.modality))
    radius = math.inf if request.radius is None else request.radius
    asked = CosineQuery(vector, k, radius, request.effort, request.exact, _metric(plan))
    if model := query.model:
        weight = model.calibration.label_weight if request.label_weight is None else request.label_weight
        arrivals, sketched = nearest_by_blend(model, segments, asked, weight)
    else:
        arrivals, sketched = nearest(segments, asked)
    if request.exact and not model:
        return arrivals, np.full(len(arrivals), -METRICS[asked.metric], np.float64)
    return arrivals, sketched.astype(np.float64)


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
