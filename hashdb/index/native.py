"""The C core, if it was built, and which of its instruction sets to use. Every caller has a NumPy twin."""

import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hashdb.errors import InputError
from hashdb.index.array_file import ArrayFile, Damaged

try:
    from hashdb.index import _kernel as core

    PATHS = core.paths()
except ImportError:
    PATHS = []

__all__ = ["core"]

KERNELS = [*PATHS, "numpy"]
_NUMBERS = {name: number for number, name in enumerate(PATHS)}


def kernel() -> str:
    """The fastest path, or the one `HASHDB_KERNEL` names."""
    name = os.environ.get("HASHDB_KERNEL") or KERNELS[0]
    if name not in KERNELS:
        raise InputError(f"HASHDB_KERNEL is {name!r}, but this machine has only {', '.join(KERNELS)}.")
    return name


def path() -> int | None:
    """The core's number for that path, or None for NumPy."""
    return _NUMBERS.get(kernel())


def read(kind: str, file: ArrayFile) -> object:
    """The core's own view of a part, for which it checks every length."""
    try:
        return core.read(kind, file.buffer) if PATHS else None
    except ValueError as error:
        raise Damaged(str(error)) from error


def weigh(
    path: int, functions: tuple[tuple[object, object], ...], vectors: NDArray[np.float32], bits: int, soft: bool
) -> tuple[NDArray[np.int16], NDArray[np.int64]]:
    signed, base = np.empty((len(vectors), bits), np.int16), np.empty(len(vectors), np.int64)
    core.weigh(path, functions, vectors, soft, signed, base)
    return signed, base


def nearest(
    path: int, segments: tuple[Any, ...], signed: NDArray[np.int16], base: NDArray[np.int64], *options: int
) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int32], int]:
    queries, arrivals, distances, blocks = core.nearest(path, segments, signed, base, *options)
    return (
        np.frombuffer(queries, np.int64),
        np.frombuffer(arrivals, np.int64),
        np.frombuffer(distances, np.int32),
        blocks,
    )


def locate(keys: tuple[object, ...], arrivals: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[Any]]:
    rows, ids = np.empty(len(arrivals), np.int64), np.empty(len(arrivals), np.int64)
    if not core.locate(keys, arrivals, rows, ids):
        raise Damaged("it has no row for an item that it found")
    return rows, ids
