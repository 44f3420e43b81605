"""Drift, for every method: how well the current version finds the arriving rows' classes, and if that has dropped."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import astuple, dataclass

import numpy as np

from hashdb.bits import Bits
from hashdb.hash_function import Floats, HashFunction, Layer, Version
from hashdb.hashing.base import flatten, restore
from hashdb.hashing.likelihood import Anchors, PackedItems, agreement, signs, similarity
from hashdb.hashing.rows import Arrays, Chunk, Labels, Rows

#: The most arriving rows that are scored, and the most stored items that they are ranked against.
SAMPLE_ROWS = 1000  # more steady the score, at a cost that grows as the square
#: 2.5 standard deviations of one query's average precision, which is about 0.35 on data hard enough to matter.
CHANCE = 2.5 * 0.35  # less trains sooner after a drop, and more often for nothing
#: A shortfall this small is no reason to train, however sure.
TOLERANCE = 0.01
#: Whether a score is down to chance is judged on this many rows at least, and at most. Fewer raise false alarms.
CHANCE_ROWS = 100, 300
#: A score is at chance if above it by less than this share of it, and by less than this share of what it leaves.
NEAR_CHANCE = 0.25, 0.07
#: Where nearly all items share a label, chance itself scores above this, and such a score is no cause for alarm.
EASY = 0.8


class ReferenceSet(PackedItems):
    """The codes and labels of some stored items, shared evenly among the classes. It holds no features."""

    def joined(self, rows: Rows, codes: Bits) -> "ReferenceSet":
        """Each class's lowest key gets a seat, then each one's second lowest, and so on."""
        keys = np.concatenate([self.keys, rows.keys])
        items = self.unpacked(codes.shape[1], rows.labels.shape[1]).joined(Anchors(signs(codes), rows.labels))
        classes = np.maximum.reduceat(items.labels.indices, items.labels.indptr[:-1])  # a row sits for its newest class
        by_class = np.lexsort((keys, classes))
        turn = np.arange(len(keys)) - np.searchsorted(classes[by_class], classes[by_class])
        seated = by_class[np.lexsort((keys[by_class], turn))[:SAMPLE_ROWS]]
        return self.of(keys[seated], items.take(seated))

    def scores(self, queries: Bits, labels: Labels, known: int) -> Floats:
        """Each query's average precision. It is 0 with none of the `known` classes, or NaN if they have no seat."""
        items = self.unpacked(queries.shape[1], labels.shape[1])
        agreeing = agreement(signs(queries).astype(np.float32), items.codes.astype(np.float32))
        order = np.argsort(-agreeing, axis=1, kind="stable")
        relevant = np.take_along_axis(similarity(labels, items.labels), order, axis=1)
        precision = np.cumsum(relevant, axis=1) / np.arange(1, len(self.keys) + 1)
        average = np.sum(precision, axis=1, where=relevant) / np.maximum(relevant.sum(axis=1), 1)
        return np.where(relevant.any(axis=1) | (labels[:, :known].sum(axis=1) == 0), average, np.nan)


@dataclass(frozen=True)
class DriftDetector:
    """The level that scores have reached, and the scores since the last verdict on them."""

    level: float = 1.0
    total: float = 0.0
    rows: int = 0

    @property
    def dropped(self) -> bool:
        return self.rows > 0 and self.level - self.total / self.rows > TOLERANCE + CHANCE / float(self.rows**0.5)

    def after(self, trained: bool) -> "DriftDetector":
        """The detector for the next round. Small rounds pool their scores until there are enough for a verdict."""
        if self.rows < SAMPLE_ROWS / 2 and not (trained and self.dropped):
            return self
        mean = self.total / self.rows
        if mean < self.level and not trained:
            return DriftDetector(self.level)
        # The level rises with the scores. It sinks only in training, which shows that it is out of reach.
        return DriftDetector(mean + (self.level - mean) * 0.5 ** (self.rows / SAMPLE_ROWS))


@dataclass(frozen=True)
class DriftState:
    references: ReferenceSet | None
    detector: Floats | None  # a `DriftDetector`'s fields
    before: dict[str, Floats]  # the projection that the last round replaced, with its bias as a last column


class DriftMonitor:
    """One round's view of drift, from a sample of its labelled rows."""

    def __init__(self, state: Arrays, functions: Mapping[str, HashFunction], chunk: Chunk, bits: int) -> None:
        saved: DriftState = restore(DriftState, state, "drift")
        self._functions, self._known, self._before = functions, chunk.known, saved.before
        self._references = saved.references or ReferenceSet.of(np.zeros(0, np.uint64), Anchors.empty(bits, 0))
        self._sample = chunk.sample(SAMPLE_ROWS, lambda rows: rows.labelled) if chunk.class_rows.any() else None
        self._current = self._scores(functions)
        old = DriftDetector() if saved.detector is None else DriftDetector(*saved.detector.tolist())
        self._detector = DriftDetector(old.level, old.total + float(self._current.sum()), old.rows + len(self._current))
        #: Mean average precision under the version that was current when the round began.
        self.score = float(self._current.mean()) if len(self._current) else None

    def dropped(self) -> bool:
        """Whether the score is below its level, or versions now lose score within a round of being trained.

        Under steady drift every score comes from a version one round old, so the level alone looks healthy.
        What gives it away is that the version before scores worse still, on the same rows.
        """
        if self.score is None:
            return False
        if self._detector.dropped or not self._before:
            return self._detector.dropped
        replaced = dict(self._functions)
        for name, layer in self._before.items():
            replaced[name] = HashFunction(replaced[name].feature_map, Layer(layer[:, :-1], layer[:, -1]))
        lost = self._current - self._scores(replaced)
        return bool(lost.mean() > TOLERANCE + lost.std() / np.sqrt(len(lost)))

    def warnings(self) -> Iterator[str]:
        """For each modality whose queries found known classes no better than the codes of arbitrary items would."""
        if self._sample is None or not len(self._references.keys):
            return
        for name in sorted(self._functions.keys() & self._sample.present.keys()):
            known = self._sample.labels[:, self._known :].sum(axis=1) == 0
            rows = self._sample.lowest(CHANCE_ROWS[1], self._sample.present[name] & known)
            queries = self._functions[name].encode(rows.vectors[name])
            stored = self._references.unpacked(queries.shape[1], rows.labels.shape[1]).codes > 0
            arbitrary = np.random.default_rng(0).choice(stored, len(rows))
            scores = np.array([self._references.scores(own, rows.labels, self._known) for own in (queries, arbitrary)])
            if (seated := ~np.isnan(scores[0])).sum() < CHANCE_ROWS[0]:
                continue
            score, chance = scores[:, seated].mean(axis=1)
            if score < min(chance + min(NEAR_CHANCE[0] * chance, NEAR_CHANCE[1] * (1 - chance)), EASY):
                yield (
                    f"Warning: the {name} function scored {score:.2f} on this round's labelled rows, which is no "
                    f"better than chance ({chance:.2f}). Check that the vectors are made as the earlier ones were, "
                    "and that each label is on the right row."
                )

    def state_after(self, version: Version, encode: Callable[[Rows], Bits], novel: bool, auto: bool) -> Arrays:
        """Take in the round's codes and functions. Training on something `novel` makes earlier scores no guide."""
        detector = self._detector.after(trained=bool(version))
        if self._sample is not None:
            self._references = self._references.joined(self._sample, encode(self._sample))
            if novel and len(own := self._scores(version)):
                detector = DriftDetector(level=float(own.mean()))
        before: dict[str, Floats] = {}
        for name, function in self._functions.items():
            if auto and not novel and name in version and version[name].feature_map is function.feature_map:
                old = function.projection
                before[name] = np.column_stack([old.weights, old.bias]).astype(np.float32)
        return flatten(DriftState(self._references, np.array(astuple(detector), np.float64), before), "drift")

    def _scores(self, functions: Mapping[str, HashFunction]) -> Floats:
        """A score for each sampled row in each of its modalities."""
        scores: list[Floats] = [np.zeros(0)]
        if self._sample is not None and len(self._references.keys):
            for name in sorted(functions.keys() & self._sample.present.keys()):
                rows = self._sample.take(self._sample.present[name])
                queries = functions[name].encode(rows.vectors[name])
                scores.append(self._references.scores(queries, rows.labels, self._known))
        pooled = np.concatenate(scores)
        return np.compress(~np.isnan(pooled), pooled)
