import numpy as np
from numpy.typing import NDArray

from hashdb.index.segment import Segment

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
def project(
    path: int,
    weights: NDArray[np.float32],
    lengths: NDArray[np.uint32],
    inputs: NDArray[np.float64],
    outputs: NDArray[np.float64],
    /,
) -> None: ...
def assign(
    values: NDArray[np.uint64], centres: NDArray[np.uint64], bands: NDArray[np.uint64], cells: NDArray[np.uint16], /
) -> None: ...
def split(
    codes: NDArray[np.uint64],
    fill: int,
    order: NDArray[np.uint32],
    sizes: NDArray[np.uint32],
    /,
) -> int: ...
