"""BM25 over all the segments of an index.

tantivy knows one segment's statistics, deleted rows included. So it only picks each segment's candidates, and those
are scored by the statistics of the live items. A score then does not depend on how the store came to be as it is.
"""

import math
from collections import Counter
from functools import cached_property

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from tantivy import Query

from hashdb.index.index import Index
from hashdb.index.keywords import postings
from hashdb.index.keywords.terms import terms
from hashdb.index.segment import NO_ROWS, Rows, Segment, Terms

#: tantivy's, which cannot be changed: how soon a repeated term stops counting, and how much a long text is held back.
K1, B = 1.2, 0.75
#: A segment gives this many more candidates than are wanted, since its own mean length orders them a little otherwise.
SPARE = 20


def idf(having: int, texts: int) -> float:
    return math.log(1 + (texts - having + 0.5) / (having + 0.5))


class _Part:
    def __init__(self, segment: Segment, own: Terms) -> None:
        self.found, self._removed, lengths = postings.opened(own), segment.removed_rows, own["lengths"]
        self._lost: dict[str, int] = {}
        gone = lengths[self._removed]
        self.indexed = int(np.count_nonzero(lengths))
        self.texts = self.indexed - int(np.count_nonzero(gone))
        self.length = int(lengths.sum(dtype=np.int64) - gone.sum(dtype=np.int64))

    @cached_property
    def _gone(self) -> Query:
        return postings.of_rows(self._removed)

    def having(self, term: str) -> int:
        """The live rows with this term."""
        count = self.found.count(term)
        if not (count and len(self._removed)):
            return count
        if term not in self._lost:  # by whichever are fewer: the term's rows, or the removed ones
            if count < len(self._removed):
                self._lost[term] = int(np.isin(self.found.best({term: 1.0}, count, None), self._removed).sum())
            else:
                self._lost[term] = self.found.count(term, self._gone)
        return count - self._lost[term]

    def candidates(self, weights: dict[str, float], wanted: int, seen: Segment) -> Rows:
        """`seen` is the segment as a filter sees it."""
        counts = {term: self.found.count(term) for term in weights}
        boosts = {term: weights[term] / idf(count, self.indexed) for term, count in counts.items() if count}
        if not boosts:
            return NO_ROWS
        wanted = min(wanted, self.indexed)
        if seen.is_whole:
            return self.found.best(boosts, wanted, None)
        allowed = seen.is_allowed()
        limit = wanted * len(seen) // max(passing := int(np.count_nonzero(allowed)), 1)
        # Naming the rows that pass costs about as much for each as reading on does for each hit.
        while (limit := 2 * limit) < passing:
            rows = self.found.best(boosts, limit, None)
            if len(kept := rows[allowed[rows]]) >= wanted or len(rows) < limit:
                return kept[:wanted]
        return self.found.best(boosts, wanted, postings.of_rows(np.flatnonzero(allowed)))


class _Tail:
    """It has too few rows to be worth an index, so their text is read."""

    def __init__(self, segment: Segment, fields: list[pa.Field]) -> None:
        texts = postings.texts([pa.chunked_array(segment.columns.batches(field)) for field in fields])
        found = [*map(terms, texts)]
        self._terms, self.texts, self.length = [*map(set, found)], sum(map(bool, found)), sum(map(len, found))

    def having(self, term: str) -> int:
        return sum(term in own for own in self._terms)

    def candidates(self, weights: dict[str, float], wanted: int, seen: Segment) -> Rows:
        return np.flatnonzero(seen.is_allowed() & [not own.isdisjoint(weights) for own in self._terms])


class Bm25:
    """For the items of one index, and any filter's view of them."""

    def __init__(self, index: Index) -> None:
        fields = postings.text_fields(index.schema)
        self._names = [field.name for field in fields]
        self._parts = [_Part(part, part.terms) if part.terms else _Tail(part, fields) for part in index.segments]
        self._texts = sum(part.texts for part in self._parts)
        self._mean_length = sum(part.length for part in self._parts) / max(self._texts, 1)

    def best(self, filtered: Index, keywords: str, k: int) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """The arrivals of the k items that score highest, and their scores. Each has at least one of the terms."""
        having = {term: sum(part.having(term) for part in self._parts) for term in terms(keywords)}
        weights = {term: idf(count, self._texts) for term, count in having.items() if count}
        rows, arrivals = [NO_ROWS], [NO_ROWS]
        for part, seen, start in zip(self._parts, filtered.segments, filtered.starts, strict=False):
            own = part.candidates(weights, k + SPARE, seen)
            rows.append(start + own)
            arrivals.append(seen.keys["arrivals"][own].astype(np.int64))
        found = postings.texts(filtered.take(self._names, np.concatenate(rows)))
        scores, every = np.array([self._score(terms(text), weights) for text in found]), np.concatenate(arrivals)
        order = np.lexsort((every, -scores))[:k]
        return every[order], scores[order]

    def _score(self, found: list[str], weights: dict[str, float]) -> float:
        damping, counts = K1 * (1 - B + B * len(found) / self._mean_length), Counter(found)
        return sum(
            weight * (K1 + 1) * counts[term] / (counts[term] + damping)
            for term, weight in weights.items()
            if term in counts
        )
