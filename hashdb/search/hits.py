"""From a plan that is complete to its table of hits."""

import numpy as np
import pyarrow as pa

from hashdb.arrays import to_arrow
from hashdb.index.scan import Hits
from hashdb.search import by_codes, by_cosine, fetch
from hashdb.search.plans import Plan
from hashdb.storage.transaction import Transaction


def run(plan: Plan, db: Transaction | None, threads: int) -> pa.Table:
    """`db` is given if the plan `keeps_file`."""
    request, index, extra = plan.request, plan.filtered, plan.columns
    if request.keywords is None:
        hits = _nearest(plan, request.k, db, threads)
    else:
        from hashdb.search import by_keywords

        near = None if plan.name == "keywords" else _nearest(plan, max(request.k, by_keywords.DEPTH), db, threads)
        hits = by_keywords.hits(plan, near)
    if request.offset:
        hits = hits.take(np.flatnonzero(hits.places() >= request.offset))
    rows, ids = index.locate(hits.arrivals)
    others = fetch.columns(db, plan.view.catalog, index, extra, rows, hits.arrivals) if extra else ()
    columns = [to_arrow(hits.queries), ids, to_arrow(hits.distances), *others]
    return pa.Table.from_arrays(columns, ["query", "id", "distance", *extra])


def _nearest(plan: Plan, k: int, db: Transaction | None, threads: int) -> Hits:
    rank = by_codes.hits if plan.name in ("codes", "rerank") else by_cosine.hits
    each = [rank(plan, query, k, db, threads) for query in plan.queries]
    if len(each) == 1:
        return each[0]
    none = np.empty(0, np.int64), np.empty(0, np.int32 if plan.name == "codes" else np.float64)
    return Hits.numbered([(hits.arrivals, hits.distances) for hits in each] or [none])
