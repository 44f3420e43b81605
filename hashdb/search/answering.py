"""From a request and a snapshot to a table of hits."""

from copy import copy
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hashdb.arrays import to_arrow
from hashdb.bits import Codes, unpack
from hashdb.errors import InputError, Message, Option
from hashdb.index.cosine.sketched import LimitBlas
from hashdb.index.index import Index
from hashdb.index.layers import Functions
from hashdb.index.scan import Hits
from hashdb.index.weights import summed
from hashdb.search import fetching, kept
from hashdb.search.encoding import query_vectors
from hashdb.search.filtering import Filters
from hashdb.search.request import Request
from hashdb.search.scale_check import warn_of_scale
from hashdb.search.snapshot import NeedsFile, Snapshot
from hashdb.storage.catalog import Catalog
from hashdb.storage.filters import Filter
from hashdb.storage.transaction import Transaction

if TYPE_CHECKING:
    from hashdb.search.blending import Blend


class Query(NamedTuple):
    """A batch of vectors, or one stored item."""

    modality: str | None
    blend: "Blend | None"
    #: The item's arrival, its code, and its vector if the search compares those.
    itself: int | None = None
    code: Codes | None = None
    vector: NDArray[np.float32] | None = None


class Plan(NamedTuple):
    """All that a request may need from the file before it can scan."""

    catalog: Catalog
    #: As the request's filter sees it.
    filtered: Index
    queries: list[Query]
    #: For a search that makes codes of its vectors.
    functions: Functions | None
    columns: list[str]
    snapshot: Snapshot


def plan(filters: Filters, request: Request, db: Transaction | None, limit_blas: LimitBlas) -> Plan:
    stored, modality, functions = filters.snapshot.catalog, request.modality, None
    if modality is not None:
        stored.modality(modality)
    if (request.as_of or 0) > stored.last.round:
        raise InputError(f"There is no round {request.as_of}. The last is {stored.last.round}.")
    if request.reads_vectors:
        stored.require_features(Message(Option("rank", request.rank) if request.by_cosine else "rerank"))
    if request.exact and db is None:
        raise NeedsFile
    if request.as_of and request.as_of < stored.relabelled_in:
        filters, db = filters.as_of(request.as_of, db), _then(db, stored, request)
    snapshot, wanted = filters.snapshot, request.filter(stored)
    index = snapshot.index if wanted is None else filters.index(wanted, db)
    columns = fetching.column_names(stored, index, request.columns)
    if request.by_keywords_alone:
        return Plan(stored, index, [], None, columns, snapshot)
    queries = [Query(modality, None)] if request.id is None else _items(db, stored, index, request)
    if request.id is None and not request.by_cosine:
        functions = snapshot.versions.functions(db, str(modality), request.last_k, request.as_of)
    kept.sketch_if_needed(snapshot, request, db, limit_blas)
    if request.rank == "blend" and request.label_weight != 0:
        queries = [
            query._replace(blend=_blend(filters, str(query.modality), request.as_of, db, limit_blas))
            for query in queries
        ]
    return Plan(stored, index, queries, functions, columns, snapshot)


def _then(db: Transaction | None, stored: Catalog, request: Request) -> Transaction | None:
    return replace(db, as_of=request.as_of) if db and request.as_of and request.as_of < stored.relabelled_in else db


def _items(db: Transaction | None, stored: Catalog, index: Index, request: Request) -> list[Query]:
    items = fetching.find(stored, index, request.id)
    if request.reads_vectors:
        own = kept.own_vectors(db, stored, request, [arrival for _, arrival in items])
        pairs = zip(items, own, strict=True)
        return [Query(name, None, arrival, index.code(row), vector) for (row, arrival), (name, vector) in pairs]
    return [Query(request.modality, None, arrival, index.code(row)) for row, arrival in items]


def _blend(
    filters: Filters, modality: str, as_of: int | None, db: Transaction | None, limit_blas: LimitBlas
) -> "Blend | None":
    if (modality, as_of) not in (snapshot := filters.snapshot).blends:
        from hashdb.search.blending import prepared

        function = snapshot.versions.functions(db, modality, 1, as_of)
        then = snapshot.index if as_of is None else filters.index(Filter(None, None, as_of), db)
        snapshot.blends[modality, as_of] = prepared(snapshot, then, modality, function, limit_blas)
    return snapshot.blends[modality, as_of]


def answer(plan: Plan, request: Request, db: Transaction | None, threads: int) -> pa.Table:
    """Without `db`, it raises `NeedsFile` if a hit turns out to need its true vector."""
    index, extra, db = plan.filtered, plan.columns, _then(db, plan.catalog, request)
    hits = (_nearest if request.keywords is None else _with_keywords)(plan, request, db, threads)
    if request.offset:
        places = np.arange(len(hits.queries)) - hits.queries.searchsorted(hits.queries)
        hits = hits.take(np.flatnonzero(places >= request.offset))
    rows, ids = index.locate(hits.arrivals)
    others = fetching.columns(db, plan.catalog, index, extra, rows, hits.arrivals) if extra else ()
    columns = [to_arrow(hits.queries), ids, to_arrow(hits.distances), *others]
    return pa.Table.from_arrays(columns, ["query", "id", "distance", *extra])


def _nearest(plan: Plan, request: Request, db: Transaction | None, threads: int) -> Hits:
    each = [_hits(plan, query, request, db, threads) for query in plan.queries]
    return each[0] if len(each) == 1 else _numbered(each, request)


def _with_keywords(plan: Plan, request: Request, db: Transaction | None, threads: int) -> Hits:
    from hashdb.search import by_keywords

    bm25 = by_keywords.scorer(plan.snapshot)
    if request.by_keywords_alone:
        return by_keywords.alone(bm25, plan.filtered, request.keywords, request.k)
    deeper, own = copy(request), [query.itself for query in plan.queries]
    deeper.k = max(request.k, by_keywords.DEPTH)
    if request.id is None:
        deeper.vectors = query_vectors(request.vectors, str(request.modality), plan.catalog, {})
        own *= len(deeper.vectors)
    near = _nearest(plan, deeper, db, threads)
    return by_keywords.fused(bm25, plan.filtered, request.keywords, request.k, near, own)


def _numbered(each: list[Hits], request: Request) -> Hits:
    none = Hits(
        np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0) if request.reads_vectors else np.empty(0, np.int32)
    )
    numbered = [hits._replace(queries=hits.queries + number) for number, hits in enumerate(each)]
    return Hits(*map(np.concatenate, zip(*numbered or [none], strict=True)))


def _hits(plan: Plan, query: Query, request: Request, db: Transaction | None, threads: int) -> Hits:
    (stored, index, _, functions, _, _), (modality, blend, itself, code, vectors) = plan, query
    if code is None:
        vectors = query_vectors(request.vectors, str(modality), stored, {})
    if request.by_cosine:
        from hashdb.search.by_cosine import CosineSearch

        assert vectors is not None
        if blend and code is None and not blend.function.normalize:
            warn_of_scale(stored, str(modality), vectors)
        return CosineSearch(db, index, request, str(modality), blend, itself).hits(vectors, threads)

    if code is not None:
        weights = summed(unpack(code, stored.settings.bits)[None])
    else:
        assert functions and vectors is not None
        if request.rerank or not functions.normalize:
            warn_of_scale(stored, str(modality), vectors)
        weights = functions.weigh(vectors, request.rank == "soft")
    if request.rerank and vectors is not None and len(vectors):
        from hashdb.search.rescoring import Reranking

        return Reranking(db, stored, index, request, str(modality), itself, threads).hits(weights, vectors)
    hits = index.nearest(weights, request.k + (itself is not None), request.code_radius, threads)
    return hits if itself is None else hits.take(np.flatnonzero(hits.arrivals != itself)[: request.k])
