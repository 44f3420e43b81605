"""A search with `keywords`: by BM25 alone, or fused with another ranking by their reciprocal ranks."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from hashdb.errors import InputError, Option, missing_extra
from hashdb.index.index import Index
from hashdb.index.scan import Hits
from hashdb.search.snapshot import Snapshot

try:
    from hashdb.index.keywords import postings
    from hashdb.index.keywords.bm25 import Bm25
except ModuleNotFoundError as error:
    raise missing_extra("keywords", "A search by keywords", error) from error

#: How many hits of each ranking are fused, unless more are asked for. Pages within it fit together.
DEPTH = 50
#: Added to each place in the query's ranking, and in the keywords'. Less makes that ranking's order count for more,
#: and having a place in it at all for less. So the keywords mostly say which items come, and the query in what order.
QUERY_OFFSET, KEYWORD_OFFSET = 10, 60


def scorer(snapshot: Snapshot) -> Bm25:
    if not snapshot.bm25:
        if not postings.text_fields(snapshot.index.schema):
            raise InputError(Option("keywords"), " are looked for in text metadata, and this store has none.")
        snapshot.bm25.append(Bm25(snapshot.index))
    return snapshot.bm25[0]


def alone(bm25: Bm25, index: Index, keywords: Sequence[str], k: int) -> Hits:
    """The distance is minus the score, so that less is better here too."""
    found = [bm25.best(index, words, k) for words in keywords]
    return _joined([(arrivals, -scores) for arrivals, scores in found])


def fused(bm25: Bm25, index: Index, keywords: Sequence[str], k: int, near: Hits, own: Sequence[int | None]) -> Hits:
    """`near` has the other ranking's hits, and `own` each query's own item, if it is one."""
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
    return _joined(found)


def _joined(found: Sequence[tuple[NDArray[np.int64], NDArray[np.float64]]]) -> Hits:
    arrivals, distances = zip((np.empty(0, np.int64), np.empty(0)), *found, strict=True)
    queries = np.repeat(np.arange(len(found)), [*map(len, arrivals[1:])])
    return Hits(queries, np.concatenate(arrivals), np.concatenate(distances))
