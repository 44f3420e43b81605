"""What a cosine search is given. `kernel/cosine.h` has the same two structs."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hashdb.index.label_sets import LabelSets
from hashdb.index.sketches import Sketches


class CosineSegment(NamedTuple):
    sketches: Sketches
    #: From `Sketches.allowed`. None allows every row.
    allowed: NDArray[np.uint32] | None = None
    #: For a blend, both: each set's penalty is added to the distances of its rows.
    sets: LabelSets | None = None
    penalties: NDArray[np.float32] | None = None


class CosineQuery(NamedTuple):
    vector: NDArray[np.float32]
    k: int
    radius: float = math.inf
    #: More reads further, for higher recall.
    effort: float = 1.0
    #: Return every row that may be in the true top k, each with a lower bound for its distance.
    exact: bool = False
