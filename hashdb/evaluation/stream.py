"""A round as an evaluation sees it: rows to store, and the queries to ask once they are in."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from typing import TypeVar

import numpy as np

from hashdb.hashing.common.label_sets import Labels
from hashdb.hashing.rows import Chunk, Rows

T = TypeVar("T")
#: Reads some rows from the start, in the same order every time.
Batches = Callable[[], Iterable[Rows]]


@dataclass(frozen=True)
class ReplayRound:
    """Classes are numbered in order of arrival, so a label matrix is widened or cut to fit another round's."""

    chunk: Chunk
    batches: Batches
    labels: list[Labels]  # of each batch
    queries: Batches

    @classmethod
    def of(cls, number: int, known: int, batches: Batches, queries: Batches) -> "ReplayRound":
        """`known` is the number of classes in earlier rounds."""

        def over(summarise: Callable[[Rows], T], combine: Callable[[T, T], T]) -> T:
            return reduce(combine, map(summarise, batches()))

        labels: list[Labels] = []
        widths: dict[str, int] = {}
        for rows in batches():
            labels.append(rows.labels)
            widths |= {name: vectors.shape[1] for name, vectors in rows.vectors.items()}
        class_rows = np.sum([part.sum(axis=0) for part in labels], axis=0).astype(np.int64)
        size = sum(part.shape[0] for part in labels)
        return cls(Chunk(number, size, widths, class_rows, known, over), batches, labels, queries)
