"""One modality's live items in one view, and what the class model says of them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hashdb.errors import InputError
from hashdb.hash_function import Floats
from hashdb.index.cosine.class_model import SEVERAL_LABELS, Arrivals, ClassModel, Regression, chances
from hashdb.schema import Calibration
from hashdb.search.view import View


@dataclass
class Items:
    view: View
    modality: str

    @property
    def model(self) -> ClassModel:
        return self.view.class_models()[self.modality]

    @cached_property
    def _class_rows(self) -> tuple[NDArray[np.int64], int]:
        return self.model.class_rows()

    @cached_property
    def classes_in_use(self) -> NDArray[np.intp]:
        return np.flatnonzero(self._class_rows[0])

    @cached_property
    def calibration(self) -> Calibration:
        """The store's, for the classes as they are now."""
        (counts, rows), stored = self._class_rows, self.model.calibration
        usual = Calibration.usual(bool(counts.sum() >= SEVERAL_LABELS * rows), len(self.classes_in_use))
        return stored._replace(classes=usual.classes) if stored.several_labels == usual.several_labels else usual

    def likeliest(self, regression: Regression, k: int) -> tuple[NDArray[np.integer], Floats]:
        """k classes and their chances, the likeliest first. Where the neighbours have too few, others make them up."""
        others = np.setdiff1d(self.classes_in_use[:k], regression.classes, assume_unique=True)
        own = chances(regression.scores, self.calibration)
        best = np.argsort(-np.pad(regression.scores, (0, len(others))), kind="stable")[:k]
        # A fit may turn down at the highest scores, or on labels that are noise. The best score stays the likeliest.
        return np.concatenate([regression.classes, others])[best], -np.sort(-own[np.minimum(best, len(own) - 1)])

    def ids(self, arrivals: Arrivals) -> pa.Array:
        return self.view.index.locate(np.ascontiguousarray(arrivals, np.int64))[1]

    def names(self, classes: NDArray[np.integer]) -> pa.Array:
        return pa.array([self.view.snapshot.manifest.classes[number] for number in classes.tolist()], pa.string())

    def require_two_classes(self, call: str) -> None:
        if (count := len(self.classes_in_use)) < 2:
            raise InputError(
                f"{call} needs {self.modality!r} items of two or more classes, and this store has {count}. "
                "Give some items labels with update; suggest says which."
            )
