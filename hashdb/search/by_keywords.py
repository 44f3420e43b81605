"""A search with `keywords`: by BM25 alone, or fused with another ranking by their reciprocal ranks."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from hashdb.errors import InputError, Option, missing_extra
from hashdb.index.index import Index
from hashdb.index.scan import Hits
from hashdb.search.plans import Plan
from hashdb.search.view import View

try:
    from hashdb.index.keywords.bm25 import Bm25
    from hashdb.index.keywords.texts import text_fields
except ModuleNotFoundError as error:
    raise missing_extra("keywords", "A search by keywords", error) from error

#: How many hits of each ranking are fused, unless more are asked for. Pages within it fit together.
DEPTH = 50
#: Added to each place in the query's ranking, and in the keywords'. Less makes that ranking's order count for more,
#: and having a place in it at all for less. So the keywords mostly say which items come, and the query in what order.
QUERY_OFFSET, KEYWORD_OFFSET = 10, 60


def require_text(view: View) -> None:
    if not text_fields(view.index.schema):
        raise InputError(Option("keywords"), " are looked for in text metadata, and this store has none.")


def hits(plan: Plan, near: Hits | None) -> Hits:
    """`near` has the other ranking's hits. Without it, the distance is minus the score, so that less is better."""
    view, request = plan.view, plan.request
    bm25 = view.bm25 = view.bm25 or Bm25(view.index)
    if near is None:
        found = (bm25.best(plan.filtered, words, request.k) for words in request.keywords)
        return Hits.numbered([(arrivals, -scores) for arrivals, scores in found])
    own = [query.itself for query in plan.queries for _ in range(1 if query.vectors is None else len(query.vectors))]
    return _fused(bm25, plan.filtered, request.keywords, request.k, near, own)


def _fused(bm25: Bm25, index: Index, keywords: Sequence[str], k: int, near: Hits, own: Sequence[int | None]) -> Hits:
    """`own` has each query's own item, if it is one."""
    if len(keywords) not in (1, len(own)):
        raise InputError(
            Option("keywords"), f" has {len(keywords):,} strings for {len(own):,} queries. Give one, or one for each."
        )
    depth, found = max(k, DEPTH), []
    matching = {words: bm25.best(index, words, depth + 1)[0].tolist() for words in set(keywords)}
    nearest = np.split(near.arrivals, near.queries.searchsorted(np.arange(1, len(own))))
    for number, itself in enumerate(own):
        matches = [arrival for arrival in matching[keywords[number % len(keywords)]] if arrival != itself][:depth]
        shares: dict[int, float] = defaultdict(float)
        for ranking, offset in ((nearest[number].tolist(), QUERY_OFFSET), (matches, KEYWORD_OFFSET)):
            for place, arrival in enumerate(ranking, 1):
                shares[arrival] += (offset + 1) / (offset + place) / 2
        best = sorted(shares, key=shares.__getitem__, reverse=True)[:k]  # ties stay in the query's order
        found.append((np.array(best, np.int64), 1 - np.array([shares[arrival] for arrival in best])))
    return Hits.numbered(found)
