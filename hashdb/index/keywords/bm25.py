"""BM25 over the live items of an index, so that a score does not depend on how the store came to be as it is.

A search library cannot give that: its mean length is that of one segment, deleted rows included.
"""

import math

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
#: How many clauses' counts of items are remembered. Counting a common word takes longer than a search.
REMEMBERED = 4096

#: Of one clause, in each block that has it, after the block's first row.
Found = list[tuple[int, Occurrences]]


class Bm25:
    """For the items of one index, and any filter's view of them."""

    def __init__(self, index: Index) -> None:
        # The tail has too few rows for its terms to be worth saving.
        parts = (part.terms or postings.build_terms(part, index.schema, Memory()) for part in index.segments)
        blocks = [block for part in parts for block in postings.blocks(part)]
        firsts = np.cumsum([0, *(len(block.lengths) for block in blocks)]).tolist()
        self._blocks, self._arrivals, self._live = (
            [*zip(firsts, blocks, strict=False)],
            index.arrivals(),
            _allowed(index),
        )
        self._lengths = np.concatenate([np.empty(0, np.uint32), *(block.lengths for block in blocks)])
        self._texts = int(np.count_nonzero(live_lengths := self._lengths[self._live]))
        self._mean_length = int(live_lengths.sum()) / max(self._texts, 1)
        self._having: dict[Clause, int] = {}

    def best(self, filtered: Index, keywords: str, k: int) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """The arrivals of the k items that score highest, and their scores. Each has at least one of the clauses.

        Rare clauses come first. Once the rest could not lift a new item into the top k, they are only looked up for
        the items that they still could (Turtle and Flood's MaxScore).
        """
        found = {clause: self._find(clause) for clause in clauses(keywords)}
        weights = {clause: weight for clause, own in found.items() if own and (weight := self._weight(clause, own))}
        allowed, scores, rows, left = _allowed(filtered), np.zeros(len(self._live)), NO_ROWS, sum(weights.values())
        for clause in sorted(weights, key=lambda clause: (-weights[clause], clause)):
            if (lacking := _kth(scores[rows], k) - left) > 0:
                having = rows = np.sort(rows[scores[rows] >= lacking])
                counts = _counts_in(found[clause], rows)
            else:
                having, counts = _counts(found[clause], allowed)
                rows = np.concatenate([rows, having[scores[having] == 0]])
            damping = K1 * (1 - B + B * self._lengths[having] / self._mean_length)
            scores[having] += weights[clause] * counts / (counts + damping)
            left -= weights[clause]
        rows = rows[scores[rows] >= _kth(scores[rows], k)]
        rows = rows[np.lexsort((self._arrivals[rows], -scores[rows]))[:k]]
        return self._arrivals[rows].astype(np.int64), scores[rows]

    def _find(self, clause: Clause) -> Found:
        keys = postings.keys_of(clause)
        return [(first, own) for first, block in self._blocks if len(own := block.find(keys))]

    def _weight(self, clause: Clause, found: Found) -> float:
        """No item gets as much for the clause, however often it has it."""
        if (having := self._having.get(clause)) is None:
            having = len(_counts(found, self._live)[0])
            if len(self._having) >= REMEMBERED:
                self._having = {}
            self._having[clause] = having
        return (K1 + 1) * math.log(1 + (self._texts - having + 0.5) / (having + 0.5)) if having else 0


def _allowed(index: Index) -> NDArray[np.bool_]:
    return np.concatenate([np.empty(0, np.bool_), *(part.is_allowed() for part in index.segments)])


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


def _kth(scores: NDArray[np.float64], k: int) -> float:
    return float(np.partition(scores, -k)[-k]) if len(scores) >= k else 0
