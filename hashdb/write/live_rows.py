"""What a learner needs to forget the items that have left: the labelled ones that stay, read back from the store."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import reduce
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hashdb.hashing.methods import learner_for
from hashdb.hashing.rows import Chunk, Rows
from hashdb.io.batches import BATCH_ROWS
from hashdb.io.source import progress
from hashdb.schema import Catalog
from hashdb.storage import catalog, entries
from hashdb.storage.entries import Arrivals
from hashdb.storage.transaction import Transaction
from hashdb.write import items
from hashdb.write.state import StoreState
from hashdb.write.stats import RowMaker

T = TypeVar("T")

#: A round learns again from the items that stay if they are at most this many, or at most so many times those that
#: have left and that arrive. So its cost follows its own size, and less than one item in that many lingers.
FEW_ITEMS, TIMES_AS_MANY = 4096, 32


def is_due(stored: Catalog, leaving: int = 0, arriving: int = 0) -> bool:
    stale = stored.counts.departed - stored.counts.forgotten + leaving
    return (
        _forgets(stored) and stale > 0 and stored.counts.labelled <= max(FEW_ITEMS, TIMES_AS_MANY * (stale + arriving))
    )


def has_to_forget(state: StoreState) -> bool:
    stored = state.require_store()
    return _forgets(stored) and stored.counts.departed > stored.counts.forgotten and stored.counts.labelled > 0


def with_forgetting(chunk: Chunk, state: StoreState, classes: list[str], leaving: Arrivals) -> Chunk:
    """`leaving` are the stored items that the round deletes."""
    stored = state.stored
    if not (stored and _forgets(stored) and (len(leaving) or stored.counts.departed > stored.counts.forgotten)):
        return chunk
    with state.reading() as db:
        if chunk.size and not is_due(stored, len(leaving), chunk.size):
            left = Counter(catalog.label_counts(db)) - _label_counts(db, leaving)
            emptied = [number for number, label in enumerate(classes) if not (left[label] or chunk.class_rows[number])]
            return replace(chunk, emptied=emptied)
        labelled = entries.labelled(db, waiting=not chunk.stored)
        staying = np.setdiff1d(labelled, leaving, assume_unique=True)
        if len(staying) == len(labelled) and stored.counts.departed == stored.counts.forgotten:
            return chunk
        return replace(chunk, kept=_chunk(db, state, chunk, classes, staying))


def _forgets(stored: Catalog) -> bool:
    return stored.settings.keep_features and learner_for(stored.settings.method).forgets


def _label_counts(db: Transaction, arrivals: Arrivals) -> Counter[str]:
    return Counter(pc.list_flatten(entries.columns_at(db, ["labels"], arrivals)[0]).to_pylist())


def _chunk(db: Transaction, state: StoreState, like: Chunk, classes: list[str], arrivals: Arrivals) -> Chunk:
    modalities, counts = state.require_store().modalities, _label_counts(db, arrivals)
    rows = RowMaker.of(classes, {name: modality.width for name, modality in modalities.items()})

    def batches() -> Iterator[pa.RecordBatch]:
        with state.reading() as db:
            for start in range(0, len(arrivals), BATCH_ROWS):
                yield items.to_learn_from(db, modalities, arrivals[start : start + BATCH_ROWS])

    def over(summarise: Callable[[Rows], T], combine: Callable[[T, T], T]) -> T:
        return reduce(combine, (summarise(rows(batch)) for batch in progress(batches(), "Forgetting", len(arrivals))))

    class_rows = np.array([counts[label] for label in classes], np.int64)
    return Chunk(like.round, len(arrivals), rows.widths, class_rows, len(classes), over)
