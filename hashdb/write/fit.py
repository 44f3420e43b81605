"""Learning from a round's rows, which gives the means to encode them."""

import time
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from hashdb.arrays import to_arrow
from hashdb.bits import Bits, pack
from hashdb.errors import InputError, Option
from hashdb.hash_function import Version
from hashdb.hashing.base import Learner, refuse_several
from hashdb.hashing.methods import Outcome, learner_for, refit, run_round
from hashdb.hashing.rows import Chunk, Reduce, Rows
from hashdb.io.batches import ORIGINAL, THUMBNAIL, metadata_names, prefixed
from hashdb.limits import MAX_ITEMS, MAX_MODALITIES
from hashdb.report import Report
from hashdb.scale import NARROWEST, Lengths
from hashdb.settings import Train
from hashdb.storage.entries import Arrivals
from hashdb.storage.transaction import word_columns
from hashdb.write import live_rows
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
        kept += prefixed(batch.schema, ORIGINAL).values()
        coded = batch.select(kept)
        for word, values in zip(word_columns(self.bits), codes.T, strict=True):
            coded = coded.append_column(word, to_arrow(values))
        return coded


@dataclass(frozen=True)
class Lesson:
    """What a round has to do with the items that are stored."""

    #: Its rows are stored already, and it only learns from them: they waited, or their modality has a new model.
    stored: bool = False
    new_model: str | None = None
    #: Some of its rows are old items with new labels.
    relabelled: bool = False
    #: By old label, the new one that all its items move to. That takes over its class, and so what was learned of it.
    heirs: Mapping[str, str] = field(default_factory=dict)

    def numbered(self, classes: list[str]) -> list[str]:
        swaps = {**self.heirs, **{new: old for old, new in self.heirs.items()}}
        return [swaps.get(label, label) for label in classes] if swaps else classes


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
        rows = report.rows if report.examples else self.rows  # a sync counts only the new ones
        report = replace(report, round=self.round, rows=rows, new_classes=self.new_classes, notes=notes)
        if not (outcome := self.outcome):
            return report
        notes = report.notes + outcome.notes
        return replace(
            report, trained=bool(outcome.version), train_seconds=self.seconds, score=outcome.score, notes=notes
        )


def fit(
    state: StoreState,
    source: str,
    stats: ChunkStats,
    passes: Callable[[RowMaker], Reduce],
    train: Train,
    lesson: Lesson,
    leaving: Arrivals,
) -> Fitted:
    """`leaving` are the stored items that the round deletes."""
    (number, first_arrival), before = next_round(state, source, stats), state.all_learned
    numbered = lesson.numbered(classes := stats.classes_after(before.classes))
    rows, start = RowMaker.of(numbered, stats.widths, state.settings.bits * bool(lesson.new_model)), time.perf_counter()
    class_rows = np.array([stats.labels[label] for label in numbered], np.int64)
    chunk = Chunk(
        number, stats.rows, rows.widths, class_rows, len(before.classes), passes(rows), lesson.stored, lesson.relabelled
    )
    if lesson.new_model:
        outcome = refit(state.settings, before.arrays, chunk, lesson.new_model)
    else:
        chunk = chunk if train == "never" else live_rows.with_forgetting(chunk, state, numbered, leaving)
        outcome = run_round(state.settings, before.arrays, before.newest, chunk, train)
    seconds, coder = time.perf_counter() - start, Coder(rows, outcome.encode, state.settings.bits)
    warnings = check_vectors(state, source, stats, before.newest | outcome.version, lesson)
    return Fitted(number, first_arrival, stats.rows, before, classes, coder, outcome, seconds, warnings)


class AddedRows:
    """Codes rows that are trained on later. It keeps what that takes until the store's classes or functions change."""

    def __init__(self) -> None:
        self._key: object = None

    def learned(self, state: StoreState) -> Learned:
        last, method = state.require_store().last, learner_for(state.settings.method)
        if self._key != (
            key := (state.database.surprises, last.round, last.new_classes, state.require_store().altered_at)
        ):
            self._learned, self._key = state.learned(method.added_rows_read), key
            self._learners: dict[tuple[int, frozenset[str]], Learner] = {}
        return self._learned

    def fit(self, state: StoreState, source: str, stats: ChunkStats, lesson: Lesson) -> Fitted | None:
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
        coder = Coder(RowMaker.of(lesson.numbered(classes), stats.widths), learner.encode, state.settings.bits)
        number -= state.stored.last.waiting
        warnings = check_vectors(state, source, stats, before.newest, lesson)
        return Fitted(number, first_arrival, stats.rows, before, classes, coder, warnings=warnings)


def next_round(state: StoreState, source: str, stats: ChunkStats) -> tuple[int, int]:
    """Its number and its first arrival, if it is within the limits."""
    number, first_arrival = (state.stored.last.round + 1, state.stored.last.end) if state.stored else (1, 0)
    names = [*{**state.context.modalities, **stats.widths}]
    if state.context.one_modality:
        refuse_several(names)
    if len(names) > MAX_MODALITIES:
        limit = f"{source}: a store takes up to {MAX_MODALITIES} modalities."
        raise InputError(f"{limit} Keep some columns as ", Option("metadata"), ".")
    if first_arrival + stats.rows > MAX_ITEMS:
        raise InputError(f"{source}: a store takes up to {MAX_ITEMS:,} items, counting deleted ones.")
    return number, first_arrival


def untrained_coder(state: StoreState, widths: Mapping[str, int], batch: pa.RecordBatch) -> Coder:
    """How any round that does not train codes rows of known classes and modalities. Only `batch`'s columns are read."""
    stats, none = ChunkStats(widths=dict(widths)), np.empty(0, np.int64)
    return fit(state, "", stats, lambda rows: rows(batch[:0]).reduce, "never", Lesson(), none).coder


def check_vectors(state: StoreState, source: str, stats: ChunkStats, functions: Version, lesson: Lesson) -> list[str]:
    """Refuses those on another scale than a function can take, and gives warnings."""
    if lesson.stored and not lesson.new_model:
        return []
    for name, scale in stats.scales.items():
        if functions[name].feature_map.normalize or stats.widths[name] < NARROWEST:
            continue
        if name not in state.context.modalities or lesson.new_model:
            scale.refuse_outliers(name, source)
        elif usual := state.require_store().lengths.get(name):
            Lengths(*usual).refuse_others(name, scale.typical(), source)
    return [warning for name, scale in stats.scales.items() if (warning := scale.constant_warning(name))]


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
