"""From a plan that is complete to its table of hits."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from hashdb.arrays import to_arrow
from hashdb.index.scan import Hits
from hashdb.search import by_codes, by_cosine, fetch
from hashdb.search.plans import Plan
from hashdb.storage.transaction import Transaction


def run(plan: Plan, db: Transaction | None, threads: int) -> pa.Table:
    """`db` is given if the plan `keeps_file`."""
    index, extra, find = plan.filtered, plan.columns, partial(best, db, threads)
    if plan.request.group_by is None:
        hits = _page(plan, find)
    else:
        from hashdb.search import groups

        hits = groups.hits(plan, find)
    if most := plan.request.most_bytes:
        fetch.check_columns(plan.view.catalog, index, ["id", *extra], hits.arrivals, most)
    rows, ids = index.locate(hits.arrivals)
    others = fetch.columns(db, plan.view.catalog, index, extra, rows, hits.arrivals) if extra else ()
    columns = [to_arrow(hits.queries), ids, to_arrow(hits.distances), *others]
    return pa.Table.from_arrays(columns, ["query", "id", "distance", *extra])


def _page(plan: Plan, find: Callable[[Plan, int], Hits]) -> Hits:
    """A deeper search may order its hits otherwise, unless it is exact. So a later page repeats the search of the
    first, and then deeper ones, each of which adds only the hits that are new.
    """
    request, (k, offset) = plan.request, (plan.request.k, plan.request.offset)
    if not offset:
        return find(plan, k)
    if plan.name in ("codes", "exact") and request.keywords is None:
        depth = k + offset
    else:  # earlier pages are taken to have been as long as this one, or else to have been one
        depth = max(offset if offset % k else k, request.rerank or 0, _least_depth(plan))
    hits = more = find(plan, depth)
    while depth < k + offset and (more.places() == depth - 1).any():
        more = find(plan, depth := 2 * depth)
        new = more.take(
            np.flatnonzero(~np.isin(more.queries << 32 | more.arrivals, hits.queries << 32 | hits.arrivals))
        )
        hits = Hits._make(map(np.concatenate, zip(hits, new, strict=True)))
        hits = hits.take(np.argsort(hits.queries, kind="stable"))
        hits = hits.take(np.flatnonzero(hits.places() < depth))
    return hits.take(np.flatnonzero((hits.places() >= offset) & (hits.places() < k + offset)))


def _least_depth(plan: Plan) -> int:
    """How many hits of each ranking a search fuses, however few are asked for."""
    if plan.request.keywords is None or plan.name == "keywords":
        return 0
    from hashdb.search.by_keywords import DEPTH

    return DEPTH


def best(db: Transaction | None, threads: int, plan: Plan, k: int) -> Hits:
    if plan.request.keywords is None:
        return _nearest(plan, k, db, threads)
    from hashdb.search import by_keywords

    near = None if plan.name == "keywords" else _nearest(plan, max(k, _least_depth(plan)), db, threads)
    return by_keywords.hits(replace(plan, request=plan.request.changed(k=k)), near)


def _nearest(plan: Plan, k: int, db: Transaction | None, threads: int) -> Hits:
    rank = by_codes.hits if plan.name in ("codes", "rerank") else by_cosine.hits
    each = [rank(plan, query, k, db, threads) for query in plan.queries]
    if len(each) == 1:
        return each[0]
    none = np.empty(0, np.int64), np.empty(0, np.int32 if plan.name == "codes" else np.float64)
    return Hits.numbered([(hits.arrivals, hits.distances) for hits in each] or [none])
