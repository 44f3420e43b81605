import numpy as np
from numpy.typing import NDArray

from hashdb.search.segment import Segment

def paths() -> list[str]: ...
def nearest(
    path: int,
    segments: tuple[Segment, ...],
    weights: NDArray[np.int16],
    bits: int,
    limits: NDArray[np.int32],
    k: int,
    part: int,
    parts: int,
    /,
) -> tuple[list[bytes], int]: ...
