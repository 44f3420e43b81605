"""A multi-label store's concept bits: each label set's vote, moved by OH-ELS's B step toward the sets it overlaps.

Left as they are, two votes that share one class out of several are hardly nearer than chance.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from hashdb.hashing.codewords import Codewords
from hashdb.hashing.oh_els import OhElsOptions
from hashdb.hashing.oh_els_steps import Anchors, Coder, Likelihood, b_step, signs
from hashdb.hashing.rows import Arrays, Rows

#: This many of a round's labelled rows become landmarks, beside as many from the rounds before.
LANDMARKS = 200
STEPS = 3
#: The B step takes at most this share of Eq. 13's bound. A lower one gains mAP and loses precision at 10.
FIRMNESS = 0.5


class _Pairs(Likelihood):
    def curvature(self, anchors: int, bits: int) -> float:
        return min(super().curvature(anchors, bits), FIRMNESS * self.slope**2 * anchors / 4)


@dataclass(frozen=True)
class Landmarks:
    """The labelled rows that label sets are placed against: OH-ELS's anchors, a word that here means a modality."""

    keys: NDArray[np.uint64]
    items: Anchors

    @classmethod
    def unpacked(cls, state: Arrays, codewords: Codewords) -> "Landmarks":
        classes, bits = codewords.words.shape
        if "landmark_keys" not in state:
            return cls(np.zeros(0, np.uint64), Anchors(np.zeros((0, bits)), sparse.csr_array((0, classes))))
        keys, (rows, members) = state["landmark_keys"], state["landmark_labels"]
        labels = sparse.csr_array((np.ones(len(rows)), (rows, members)), (len(keys), classes))
        return cls(keys, Anchors(signs(state["landmark_codes"]), labels))

    def packed(self) -> Arrays:
        return {
            "landmark_keys": self.keys,
            "landmark_codes": (self.items.codes > 0).astype(np.int8),
            "landmark_labels": np.array(self.items.labels.nonzero(), np.int32),
        }

    def renewed(self, sample: Rows, codewords: Codewords) -> "Landmarks":
        """The sample settles among itself and the lowest old keys, which are a fair draw of all earlier rounds."""
        kept = np.argsort(self.keys, kind="stable")[:LANDMARKS]
        old = self.items.take(kept)
        items = Anchors(codewords.codes(sample.labels), sample.labels).joined(old)
        likelihood = _likelihood(items)
        for _ in range(STEPS):
            codes = b_step(items.codes[: len(sample)], sample.labels, items, likelihood)
            items = Anchors(codes, sample.labels).joined(old)
        return Landmarks(np.concatenate([sample.keys, self.keys[kept]]), items)

    def coder(self, codewords: Codewords) -> Coder:
        return Coder(codewords.codes, self.items, _likelihood(self.items), self.items.labels)


def _likelihood(items: Anchors) -> Likelihood:
    count, bits = items.codes.shape
    return _Pairs.fitted(OhElsOptions().lambda_for(bits) / bits, items.labels, np.ones(count), items)
