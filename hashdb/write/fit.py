"""Learning from a round's rows, which gives the means to encode them."""

import time
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from hashdb.arrays import to_arrow
from hashdb.bits import Bits, pack
from hashdb.errors import InputError, Option
from hashdb.hash_function import Version
from hashdb.hashing.base import Learner
from hashdb.hashing.methods import learner_for
from hashdb.hashing.rows import Chunk, Reduce, Rows
from hashdb.hashing.training import Outcome, run_round
from hashdb.io.batches import THUMBNAIL, metadata_names, prefixed
from hashdb.limits import MAX_ITEMS, MAX_MODALITIES
from hashdb.report import Report
from hashdb.scale import Lengths
from hashdb.settings import Train
from hashdb.storage.transaction import word_columns
from hashdb.write.state import Learned, StoreState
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
    round: int
    first_arrival: int
    rows: int
    #: What the store had learned before.
    before: Learned
    classes: list[str]
    coder: Coder
    #: None for rows that wait to be trained on.
    outcome: Outcome | None = None
    seconds: float = 0.0
    warnings: Sequence[str] = ()

    @property
    def new_classes(self) -> list[str]:
        return self.classes[len(self.before.classes) :]

    def described(self, report: Report) -> Report:
        doubts = doubts_about_labels(self.classes, self.new_classes) if self.new_classes else ()
        notes = [*report.notes, *doubts, *self.warnings]
        report = replace(report, round=self.round, rows=self.rows, new_classes=self.new_classes, notes=notes)
        if not (outcome := self.outcome):
            return report
        notes = report.notes + outcome.notes
        return replace(
            report, trained=bool(outcome.version), train_seconds=self.seconds, score=outcome.score, notes=notes
        )


def fit(
    state: StoreState, source: str, stats: ChunkStats, passes: Callable[[RowMaker], Reduce], train: Train
) -> Fitted:
    (number, first_arrival), before = next_round(state, source, stats), state.all_learned
    classes = stats.classes_after(before.classes)
    rows, start = RowMaker.of(classes, stats.widths), time.perf_counter()
    class_rows = np.array([stats.labels[label] for label in classes], np.int64)
    chunk = Chunk(number, stats.rows, rows.widths, class_rows, len(before.classes), passes(rows))
    outcome = run_round(state.settings, before.arrays, before.newest, chunk, train)
    coder = Coder(rows, outcome.encode, state.settings.bits)
    seconds, warnings = (
        time.perf_counter() - start,
        _doubts_about_vectors(state, stats, before.newest | outcome.version),
    )
    return Fitted(number, first_arrival, stats.rows, before, classes, coder, outcome, seconds, warnings)


class AddedRows:
    """Codes rows that are trained on later. It keeps what that takes until the store's classes or functions change."""

    def __init__(self) -> None:
        self._key: object = None

    def learned(self, state: StoreState) -> Learned:
        last, method = state.require_store().last, learner_for(state.settings.method)
        if self._key != (key := (state.database.surprises, last.round, last.new_classes)):
            self._learned, self._key = state.learned(method.added_rows_read), key
            self._learners: dict[tuple[int, frozenset[str]], Learner] = {}
        return self._learned

    def fit(self, state: StoreState, source: str, stats: ChunkStats) -> Fitted | None:
        """None if a modality has no function yet."""
        if not (state.stored and stats.widths.keys() <= state.stored.modalities.keys()):
            return None
        (number, first_arrival), before = next_round(state, source, stats), self.learned(state)
        classes = stats.classes_after(before.classes)
        if (learner := self._learners.get(kind := (len(classes), frozenset(stats.widths)))) is None:
            functions = {name: before.newest[name] for name in stats.widths}
            learner = self._learners[kind] = learner_for(state.settings.method)(
                state.settings, before.arrays, functions
            )
            learner.ready_to_add(len(classes))
        coder = Coder(RowMaker.of(classes, stats.widths), learner.encode, state.settings.bits)
        number, warnings = number - state.stored.last.waiting, _doubts_about_vectors(state, stats, before.newest)
        return Fitted(number, first_arrival, stats.rows, before, classes, coder, warnings=warnings)


def next_round(state: StoreState, source: str, stats: ChunkStats) -> tuple[int, int]:
    """Its number and its first arrival, if it is within the limits."""
    number, first_arrival = (state.stored.last.round + 1, state.stored.last.end) if state.stored else (1, 0)
    if len(stats.widths.keys() | state.context.modalities.keys()) > MAX_MODALITIES:
        limit = f"{source}: a store takes up to {MAX_MODALITIES} modalities."
        raise InputError(f"{limit} Keep some columns as ", Option("metadata"), ".")
    if first_arrival + stats.rows > MAX_ITEMS:
        raise InputError(f"{source}: a store takes up to {MAX_ITEMS:,} items, counting deleted ones.")
    return number, first_arrival


def untrained_coder(state: StoreState, widths: Mapping[str, int], batch: pa.RecordBatch) -> Coder:
    """How any round that does not train codes rows of known classes and modalities. Only `batch`'s columns are read."""
    return fit(state, "", ChunkStats(widths=dict(widths)), lambda rows: rows(batch[:0]).reduce, "never").coder


def _doubts_about_vectors(state: StoreState, stats: ChunkStats, functions: Version) -> list[str]:
    warnings, lengths = [], state.stored.lengths if state.stored else {}
    for name, scale in stats.scales.items():
        warnings.append(scale.constant_warning(name))
        if not functions[name].feature_map.normalize:
            warnings.append(scale.length_warning(name, Lengths(*lengths[name]) if name in lengths else None))
    return [warning for warning in warnings if warning]


def doubts_about_labels(classes: list[str], new_classes: list[str]) -> Iterator[str]:
    known, new, by_case = set(classes), set(new_classes), defaultdict(list)
    for label in classes:
        by_case[unicodedata.normalize("NFKC", label).casefold().rstrip(".")].append(label)
    twins = [" and ".join(map(repr, group)) for group in by_case.values() if len(group) > 1 and new & set(group)]
    if twins:
        yield f"Warning: these labels are nearly the same, and are separate classes: {'; '.join(twins[:10])}."
    if blanks := sorted(new & {"NA", "N/A", "#N/A", "NULL", "null", "None"}):
        yield f"Warning: {blanks[0]!r} is taken as a class. Leave the cell empty for a row that has no label."
    for label in new_classes:
        if any(mark in label and set(map(str.strip, label.split(mark))) & known for mark in ",;|"):
            yield f'Warning: {label!r} is taken as one class. For several labels, give a list, as in ["a", "b"].'
            break
