"""The blend without the index: the same penalties as a store's, added to exact cosine distances."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from hashdb.evaluation.rankers import Replay, as_given
from hashdb.evaluation.rounds import ReplayRound
from hashdb.hash_function import Floats
from hashdb.index.cosine import blend
from hashdb.index.cosine.class_codes import TUNING, ClassCodes, class_bits
from hashdb.index.cosine.row_labels import Labels

#: The weights that are shown, as multiples of the default.
MULTIPLES = (0.1, 0.3, 1, 3, 10)


@dataclass
class Blends:
    """One method's, after these rounds and for one modality."""

    replay: Replay
    rounds: list[ReplayRound]
    modality: str

    def __post_init__(self) -> None:
        told = [labels for this in self.rounds for labels in this.labels]
        self._told = [Labels(labels.indptr.astype(np.intp), labels.indices.astype(np.intp)) for labels in told]
        count, settings = len(self.rounds[-1].chunk.class_rows), self.replay.settings
        bits = class_bits(settings.bits, settings.detail_bits)
        sums = (ClassCodes.of(*batch, count, bits) for batch in zip(self.replay.codes, self._told, strict=True))
        self._classes = reduce(ClassCodes.plus, sums)
        newest = max(number for number, version in enumerate(self.replay.versions) if self.modality in version)
        self._function = self.replay.versions[newest][self.modality]
        self._guide = self._classes.first(len(self.rounds[newest].chunk.class_rows))

    def weights(self) -> list[float]:
        return [round(multiple * blend.default_label_weight(self._classes), 3) for multiple in MULTIPLES]

    def distances(self, label_weight: float, queries: Floats) -> Iterator[Floats]:
        cosines = as_given(self.rounds, self.modality, queries)
        if not self._guide.counts.any():
            return cosines
        misses = self._log_misses(queries)
        penalties = (blend.penalties(labels, misses, label_weight) for labels in self._completed)
        return map(np.add, cosines, penalties)

    @cached_property
    def _completed(self) -> list[Labels]:
        return [self._guide.completed(*batch) for batch in zip(self.replay.codes, self._told, strict=True)]

    def _log_misses(self, queries: Floats) -> Floats:
        outputs, scored = self._function.class_outputs(queries)
        logits = [blend.class_logits(row, scored, self._classes) for row in outputs]
        each = zip(logits, self._votes(queries), strict=True)
        return np.array([blend.log_misses(*query, self._classes.several_labels) for query in each])

    def _votes(self, queries: Floats) -> list[Floats]:
        nearest, rows, done = np.empty((len(queries), 0)), np.empty((len(queries), 0), np.intp), 0
        for part in as_given(self.rounds, self.modality, queries):
            more = np.argpartition(part, min(TUNING.voters, part.shape[1]) - 1, axis=1)[:, : TUNING.voters]
            nearest, rows = np.hstack([nearest, np.take_along_axis(part, more, 1)]), np.hstack([rows, done + more])
            done += part.shape[1]
        sizes = np.concatenate([[0], *(np.diff(labels.starts) for labels in self._completed)])
        every = Labels(np.cumsum(sizes), np.concatenate([labels.classes for labels in self._completed]))
        tallies, radius, count = [], blend.voting_radius(self._classes.several_labels), len(self._classes.counts)
        for distances, found in zip(nearest, rows, strict=True):
            voting = np.lexsort((found, distances))[: min(TUNING.voters, np.sum(distances < radius))]
            tallies.append(blend.tallied(every.take(found[voting]), np.arange(len(voting)), distances[voting], count))
        return tallies
