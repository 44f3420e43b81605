"""BM25 over the live items of an index, so that a score does not depend on how the store came to be as it is.

A search library cannot give that: its mean length is that of one segment, deleted rows included.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hashdb.index.folder import Memory
from hashdb.index.index import Index
from hashdb.index.keywords import postings
from hashdb.index.keywords.clauses import Clause, clauses
from hashdb.index.keywords.postings import ROW_SHIFT, Occurrences
from hashdb.index.segment import NO_ROWS, Rows

#: As in Lucene and tantivy: how soon a repeated term stops counting, and how much a long text is held back.
K1, B = 1.2, 0.75
#: How many clauses' weights are remembered. Weighing a common word takes longer than a search.
REMEMBERED = 4096
#: Among fewer candidates, finding a score that they must reach takes longer than it saves.
MANY_ROWS = 8192
#: Lowers that score, so that an item which ties with it is not lost to rounding.
SLACK = 1e-9

#: Of one clause, in each block that has it, after the block's first row.
Found = list[tuple[int, Occurrences]]
Scores = NDArray[np.float64]


class _Weighed(NamedTuple):
    found: Found
    weight: float
    #: That any live item gets for it.
    most: float


class Bm25:
    """For the items of one index, and any filter's view of them."""

    def __init__(self, index: Index) -> None:
        # The tail has too few rows for its terms to be worth saving.
        parts = (part.terms or postings.build_terms(part, index.schema, Memory()) for part in index.segments)
        blocks = [block for part in parts for block in postings.blocks(part)]
        firsts = np.cumsum([0, *(len(block.lengths) for block in blocks)]).tolist()
        self._blocks = [*zip(firsts, blocks, strict=False)]
        self._arrivals, self._live = index.arrivals(), index.allowed()
        self._lengths = np.concatenate([np.empty(0, np.uint32), *(block.lengths for block in blocks)])
        self._texts = int(np.count_nonzero(live_lengths := self._lengths[self._live]))
        self._mean_length = int(live_lengths.sum()) / max(self._texts, 1)
        self._weights: dict[Clause, tuple[float, float]] = {}

    def best(self, filtered: Index, keywords: str, k: int) -> tuple[Rows, Scores]:
        """The arrivals of the k items that score highest, and their scores. Each has at least one of the clauses.

        Rare clauses come first. Once the rest could not lift a new item into the top k, they are only looked up for
        the items that they still could (Turtle and Flood's MaxScore).
        """
        asked = [own for clause in sorted(clauses(keywords)) if (own := self._weighed(clause))]
        asked.sort(key=lambda own: -own.most)
        allowed, scores, rows, floor = filtered.allowed(), np.zeros(len(self._live)), NO_ROWS, -SLACK
        left, due = sum(own.most for own in asked), max(MANY_ROWS, k)
        while asked and left >= floor:
            having, counts = _counts((own := asked.pop(0)).found, allowed)
            rows = np.concatenate([rows, having[scores[having] == 0]])
            scores[having] += self._scores(own.weight, having, counts)
            left -= own.most
            if len(rows) > due:
                leading = np.sort(rows[np.argpartition(scores[rows], -k)[-k:]])
                floor = max(floor, self._completed(leading, scores[leading], asked, 0)[1].min() - SLACK)
                due = 2 * len(rows)
        rows, scores = self._completed(rows := np.sort(rows), scores[rows], asked, floor)
        if len(rows) > k:
            kept = scores >= np.partition(scores, -k)[-k]
            rows, scores = rows[kept], scores[kept]
        order = np.lexsort((self._arrivals[rows], -scores))[:k]
        return self._arrivals[rows[order]].astype(np.int64), scores[order]

    def _completed(self, rows: Rows, scores: Scores, rest: list[_Weighed], floor: float) -> tuple[Rows, Scores]:
        """With the rest of the clauses, and without the rows that cannot reach the floor."""
        left = sum(own.most for own in rest)
        for own in rest:
            kept = np.flatnonzero(scores >= floor - left)
            rows, left = rows[kept], left - own.most
            scores = scores[kept] + self._scores(own.weight, rows, _counts_in(own.found, rows))
        return rows, scores

    def _scores(self, weight: float, rows: Rows, counts: Rows) -> Scores:
        damping: Scores = K1 * (1 - B + B * self._lengths[rows] / self._mean_length)
        return weight * counts / (counts + damping)

    def _weighed(self, clause: Clause) -> _Weighed | None:
        keys = postings.keys_of(clause)
        if not (found := [(first, own) for first, block in self._blocks if len(own := block.find(keys))]):
            return None
        if (known := self._weights.get(clause)) is None:
            rows, counts = _counts(found, self._live)
            weight = (K1 + 1) * math.log(1 + (self._texts - len(rows) + 0.5) / (len(rows) + 0.5))
            known = weight, float(self._scores(weight, rows, counts).max(initial=0))
            self._weights = self._weights if len(self._weights) < REMEMBERED else {}
            self._weights[clause] = known
        return _Weighed(found, *known) if known[1] else None


def _counts(found: Found, allowed: NDArray[np.bool_]) -> tuple[Rows, Rows]:
    """The allowed rows that have it, and how often each does."""
    rows = np.concatenate([first + (own >> ROW_SHIFT) for first, own in found])
    starts = np.flatnonzero(np.concatenate([[True], rows[1:] != rows[:-1], [True]]))
    kept = allowed[rows := rows[starts[:-1]]]
    return rows[kept], np.diff(starts)[kept]


def _counts_in(found: Found, rows: Rows) -> Rows:
    counts = np.zeros_like(rows)
    for first, own in found:
        counts += own.searchsorted(rows - first + 1 << ROW_SHIFT) - own.searchsorted(rows - first << ROW_SHIFT)
    return counts
