"""What a cosine search is given. `kernel/cosine.h` has the same two structs."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hashdb.index.cosine.row_sets import LabelSets
from hashdb.index.cosine.sketches import Sketches


class CosineSegment(NamedTuple):
    sketches: Sketches
    #: A bit for each position. None allows every row.
    allowed: NDArray[np.uint32] | None = None
    #: For a blend, both: each set's penalty is added to the distances of its rows.
    sets: LabelSets | None = None
    penalties: NDArray[np.float32] | None = None

    def allows(self, positions: NDArray[np.uint32]) -> NDArray[np.bool_]:
        if self.allowed is None:
            return np.ones(len(positions), np.bool_)
        return np.asarray(self.allowed[positions >> 5] >> (positions & 31) & 1, np.bool_)

    def find(self, arrivals: NDArray[np.int64]) -> tuple[NDArray[np.intp], NDArray[np.uint32]]:
        """As `Sketches.find`, of the allowed rows. An item that was written again is in two segments."""
        found, positions = self.sketches.find(arrivals)
        if self.allowed is None or not len(found):
            return found, positions
        allowed = self.allows(positions)
        return found[allowed], positions[allowed]


class CosineQuery(NamedTuple):
    vector: NDArray[np.float32]
    k: int
    radius: float = math.inf
    #: More reads further, for higher recall.
    effort: float = 1.0
    #: Return every row that may be in the true top k, each with a lower bound for its distance.
    exact: bool = False
