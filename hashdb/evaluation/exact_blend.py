"""The blend without the index: the same penalties as a store's, added to exact cosine distances."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from hashdb.evaluation.rankers import as_given
from hashdb.evaluation.rounds import ReplayRound
from hashdb.hash_function import Floats
from hashdb.index.cosine.blend import Penalties
from hashdb.index.cosine.calibration import calibrated
from hashdb.index.cosine.class_model import ClassModel
from hashdb.index.cosine.nearest import CosineSegment
from hashdb.index.cosine.row_labels import Labels, LabelSets, build_label_sets
from hashdb.index.cosine.sketch_builder import build_sketches
from hashdb.index.cosine.sketches import Sketches
from hashdb.schema import Calibration

#: The weights that are shown, as multiples of the default, or where that is 0 of `FALLBACK`.
MULTIPLES, FALLBACK = (0.1, 0.3, 1, 3, 10), 0.03


@dataclass
class Blends:
    """After these rounds, and for one modality. Only labelled items are ranked, so none needs a guess."""

    rounds: list[ReplayRound]
    modality: str

    def __post_init__(self) -> None:
        self._labels, segments, done = [], [], 0
        for rows in (rows for this in self.rounds for rows in this.batches()):
            self._labels.append(labels := Labels(rows.labels.indptr, rows.labels.indices))
            if len(present := np.flatnonzero(rows.present.get(self.modality, False))):
                batch = (done + present).astype(np.uint32), rows.vectors[self.modality][present]
                sketches = Sketches.in_memory(build_sketches(batch[0], np.zeros(batch[1].shape[1]), [batch]))
                sets = LabelSets.in_memory(build_label_sets(sketches, labels.take(present)))
                segments.append(CosineSegment(sketches, None, sets))
            done += len(rows)
        self._model = ClassModel(segments, calibrated(ClassModel(segments, Calibration.usual(False, 0))))

    def weights(self) -> list[float]:
        chosen = self._model.calibration.label_weight
        return [float(f"{multiple * (chosen or FALLBACK):.2g}") for multiple in MULTIPLES]

    def distances(self, label_weight: float, queries: Floats) -> Iterator[Floats]:
        each = [Penalties(own, self._model.calibration) for own in self._model.regressions(queries)]
        for cosines, labels in zip(as_given(self.rounds, self.modality, queries), self._labels, strict=True):
            yield cosines + label_weight * np.array([own.of_labels(labels) for own in each])
