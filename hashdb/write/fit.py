"""Learning from a round's rows, which gives the means to encode them."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from hashdb.arrays import to_arrow
from hashdb.bits import Bits, pack
from hashdb.errors import InputError, Option
from hashdb.hashing.rows import Chunk, Reduce, Rows
from hashdb.hashing.training import Outcome, run_round
from hashdb.io.batches import THUMBNAIL, metadata_names, prefixed
from hashdb.limits import MAX_ITEMS, MAX_MODALITIES
from hashdb.report import Report
from hashdb.settings import Train
from hashdb.storage.session import word_columns
from hashdb.write.state import StoreState
from hashdb.write.stats import ChunkStats, RowMaker


@dataclass(frozen=True)
class Coder:
    """Gives a checked batch its code columns, and drops its vectors. It can be pickled."""

    rows: RowMaker
    encode: Callable[[Rows], Bits]
    bits: int

    def __call__(self, batch: pa.RecordBatch, rows: Rows | None = None) -> pa.RecordBatch:
        codes = pack(self.encode(self.rows(batch) if rows is None else rows)).view(np.int64)
        kept = ["id", "labels", *metadata_names(batch.schema), *prefixed(batch.schema, THUMBNAIL).values()]
        coded = batch.select(kept)
        for word, values in zip(word_columns(self.bits), codes.T, strict=True):
            coded = coded.append_column(word, to_arrow(values))
        return coded


@dataclass(frozen=True)
class Fitted:
    chunk: Chunk
    first_arrival: int
    classes: list[str]
    outcome: Outcome
    seconds: float
    coder: Coder

    @property
    def new_classes(self) -> list[str]:
        return self.classes[self.chunk.known :]

    def described(self, report: Report) -> Report:
        return replace(
            report,
            round=self.chunk.round,
            rows=self.chunk.size,
            new_classes=self.new_classes,
            trained=bool(self.outcome.version),
            train_seconds=self.seconds,
            score=self.outcome.score,
            notes=[*report.notes, *_doubts_about_labels(self.classes, self.new_classes), *self.outcome.notes],
        )


def fit(
    state: StoreState, source: str, stats: ChunkStats, passes: Callable[[RowMaker], Reduce], train: Train
) -> Fitted:
    number, first_arrival = (state.stored.last.round + 1, state.stored.last.end) if state.stored else (1, 0)
    classes = stats.classes_after(state.classes)
    if len(stats.widths.keys() | state.context.modalities.keys()) > MAX_MODALITIES:
        limit = f"{source}: a store takes up to {MAX_MODALITIES} modalities."
        raise InputError(f"{limit} Keep some columns as ", Option("metadata"), ".")
    if first_arrival + stats.rows > MAX_ITEMS:
        raise InputError(f"{source}: a store takes up to {MAX_ITEMS:,} items, counting deleted ones.")
    rows, start = RowMaker.of(classes, stats.widths), time.perf_counter()
    class_rows = np.array([stats.labels[label] for label in classes], np.int64)
    chunk = Chunk(number, stats.rows, rows.widths, class_rows, len(state.classes), passes(rows))
    outcome = run_round(state.settings, state.learner, state.newest, chunk, train)
    coder = Coder(rows, outcome.encode, state.settings.bits)
    return Fitted(chunk, first_arrival, classes, outcome, time.perf_counter() - start, coder)


def untrained_coder(state: StoreState, widths: Mapping[str, int], batch: pa.RecordBatch) -> Coder:
    """How any round that does not train codes rows of known classes and modalities. Only `batch`'s columns are read."""
    return fit(state, "", ChunkStats(widths=dict(widths)), lambda rows: rows(batch[:0]).reduce, "never").coder


def _doubts_about_labels(classes: list[str], new_classes: list[str]) -> Iterator[str]:
    known, new, by_case = set(classes), set(new_classes), defaultdict(list)
    for label in classes:
        by_case[label.casefold()].append(label)
    twins = [" and ".join(map(repr, group)) for group in by_case.values() if len(group) > 1 and new & set(group)]
    if twins:
        yield f"Warning: these labels differ only in case, and are separate classes: {'; '.join(twins[:10])}."
    if blanks := sorted(new & {"NA", "N/A", "#N/A", "NULL", "null", "None"}):
        yield f"Warning: {blanks[0]!r} is taken as a class. Leave the cell empty for a row that has no label."
    for label in new_classes:
        if any(mark in label and set(map(str.strip, label.split(mark))) & known for mark in ",;|"):
            yield f'Warning: {label!r} is taken as one class. For several labels, give a list, as in ["a", "b"].'
            break
