"""From class scores to probabilities, by a logistic regression fitted on items scored without their labels."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import special

from hashdb.hash_function import Floats
from hashdb.hashing.rows import Labels
from hashdb.labels.kernel_ridge import Scores

#: The weights on a score, on its root, and on 1, for a store with too few labels to say. With the root, a class with a
#: little support stands far above one with none, as it does in real data.
USUAL = {False: (0.5, 9.0, 0.0), True: (2.0, 5.0, -4.5)}  # by whether items have several labels
#: How firmly the weights are held to those. More suits few labels, and fits many less closely.
FIRMNESS = 0.1
#: A step of Newton's method moves no weight further than this, so that it cannot overshoot.
STEPS, LONGEST_STEP = 25, 1.0


@dataclass(frozen=True)
class Calibration:
    weights: Floats
    #: If so, each class has its own chance. Otherwise a row's chances add up to one.
    several_labels: bool

    @classmethod
    def fitted(cls, held_out: Scores, labels: Labels, classes: int, several_labels: bool) -> "Calibration":
        features, counts = _features(held_out, classes)
        has, sizes = held_out.among(labels), np.diff(labels.indptr)[:, None]
        truth = np.hstack([has, sizes - has.sum(axis=1, keepdims=True)]) / (1 if several_labels else sizes)
        fitted = cls(usual := np.array(USUAL[several_labels]), several_labels)
        for _ in range(STEPS):
            chances = fitted._chances(features, counts)
            expected = chances * counts
            gradient = np.tensordot(expected - truth, features) + FIRMNESS * (fitted.weights - usual)
            spread = features if several_labels else features - np.sum(expected[..., None] * features, 1, keepdims=True)
            variances = expected * (1 - chances) if several_labels else expected
            hessian = np.tensordot(variances[..., None] * spread, spread, ([0, 1], [0, 1])) + FIRMNESS * np.eye(3)
            step = np.linalg.solve(hessian, gradient)
            weights = fitted.weights - step / max(1, np.abs(step).max() / LONGEST_STEP)
            fitted = cls(weights, several_labels)
            if np.abs(step).max() < 1e-3:
                break
        return fitted

    def probabilities(self, scores: Scores, classes: int) -> Floats:
        """(rows, kept + 1): of each kept class, and then of any one of the others. `classes` counts both kinds."""
        # A fit may turn down at the highest scores, or on labels that are noise. The best score stays the likeliest.
        return -np.sort(-self._chances(*_features(scores, classes)), axis=1)

    def _chances(self, features: Floats, counts: NDArray[np.int_]) -> Floats:
        logits = features @ self.weights
        if self.several_labels:
            return np.asarray(special.expit(logits))
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        return np.asarray(odds / (odds @ counts)[:, None])


def _features(scores: Scores, classes: int) -> tuple[Floats, NDArray[np.int_]]:
    """(rows, kept + 1, 3), and how many classes each column stands for."""
    values = np.pad(np.clip(scores.values, 0, 1).astype(np.float64), ((0, 0), (0, 1)))
    kept = scores.values.shape[1]
    return np.stack([values, np.sqrt(values), np.ones_like(values)], axis=-1), np.array([1] * kept + [classes - kept])
