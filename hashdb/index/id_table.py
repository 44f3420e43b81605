"""Ids by arrival, in memory, so that a warm search need not open the file."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hashdb.arrays import to_arrow, to_numpy

Arrivals = NDArray[np.int64]
#: Ids, each batch beside its arrivals.
Parts = Iterator[tuple[Arrivals, pa.Array]]


class Integers:
    """Four bytes an item while the ids fit. Later tables write only past this one's end, so they share its array."""

    def __init__(self) -> None:
        self._ids: NDArray[Any] = np.empty(0, np.int32)

    def extended(self, end: int, parts: Parts) -> "Integers":
        new = Integers()
        new._ids = self._ids
        if end > len(self._ids):
            # Pages that are never written take no memory.
            new._ids = np.zeros(end + end // 2, self._ids.dtype)
            new._ids[: len(self._ids)] = self._ids
        for arrivals, given in parts:
            ids = to_numpy(given, np.int64)
            if new._ids.dtype == np.int32 and (ids.astype(np.int32) != ids).any():
                wide = np.zeros(len(new._ids), np.int64)
                wide[:end] = new._ids[:end]
                new._ids = wide
            new._ids[arrivals] = ids
        return new

    def at(self, arrivals: Arrivals) -> pa.Array:
        return to_arrow(self._ids[arrivals].astype(np.int64))


class Strings:
    def __init__(self) -> None:
        self._ids = pa.nulls(0, pa.large_string())
        self._places = Integers()

    def extended(self, end: int, parts: Parts) -> "Strings":
        arrays = [self._ids]

        def places() -> Parts:
            done = len(self._ids)
            for arrivals, ids in parts:
                arrays.append(ids.cast(pa.large_string()))
                yield arrivals, to_arrow(np.arange(done, done := done + len(ids)))

        new = Strings()
        new._places = self._places.extended(end, places())
        new._ids = pa.concat_arrays(arrays) if len(arrays) > 1 else self._ids
        return new

    def at(self, arrivals: Arrivals) -> pa.Array:
        return self._ids.take(self._places.at(arrivals)).cast(pa.string())
