from typing import Any

import numpy as np
from numpy.typing import NDArray

_Int64s = NDArray[np.int64]
_Words = NDArray[np.uint64]

def fastest_path() -> int: ...
def open(file: memoryview, /) -> object: ...
def check(file: object, offsets: _Int64s, size: int, /) -> None: ...
def checksums(pages: bytes | memoryview, first: int, /) -> bytes: ...
def weigh(
    path: int,
    versions: tuple[tuple[object, object], ...],
    vectors: NDArray[np.float32],
    soft: bool,
    signed: NDArray[np.int16],
    base: _Int64s,
    /,
) -> None: ...
def nearest(
    path: int,
    segments: tuple[tuple[Any, ...], ...],
    signed: NDArray[np.int16],
    base: _Int64s,
    k: int,
    radius: int,
    first_query: int,
    part: int,
    parts: int,
    /,
) -> tuple[bytes, bytes, int]: ...
def locate(keys: tuple[object, ...], arrivals: _Int64s, rows: _Int64s, ids: _Int64s, /) -> None: ...
def find(keys: object, wanted: int | bytes, /) -> int | None: ...
def rotate(points: NDArray[np.float32], padded: int, /) -> None: ...
def route(path: int, points: Any, routes: Any, units: Any, chosen: NDArray[np.uint32], /) -> None: ...
def nearest_by_cosine(
    path: int,
    segments: tuple[tuple[Any, ...], ...],
    vector: NDArray[np.float32],
    k: int,
    radius: float,
    effort: float,
    exact: bool,
    metric: int,
    constants: NDArray[np.float64] = ...,
    /,
) -> bytes: ...
def assign(values: _Words, centres: _Words, bands: _Words, cells: NDArray[np.uint16], /) -> None: ...
def split(codes: _Words, fill: int, order: NDArray[np.uint32], sizes: NDArray[np.uint32], /) -> int: ...
