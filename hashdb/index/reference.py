"""The scan's twin in NumPy. It prunes nothing. Tests compare against it, and it runs where no compiler was."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hashdb.bits import pack
from hashdb.index.code_blocks import Searched
from hashdb.index.weights import Weights


def nearest(segments: tuple[Searched, ...], weights: Weights, k: int, radius: int) -> tuple[NDArray[Any], ...]:
    """The queries, arrivals and distances of the hits."""
    found = [_keys(segments, signed, base, k, radius) for signed, base in zip(*weights, strict=True)]
    keys = np.concatenate([np.empty(0, np.int64), *found])
    return np.repeat(np.arange(len(found)), list(map(len, found))), keys & 0xFFFFFFFF, (keys >> 32).astype(np.int32)


def _keys(segments: tuple[Searched, ...], signed: NDArray[np.int16], base: int, k: int, radius: int) -> NDArray[Any]:
    """One query's k lowest `distance << 32 | arrival`."""
    wanted, sizes = pack(signed > 0), np.abs(signed)
    keys = [np.empty(0, np.int64)]
    for _, allowed, blocks in segments:
        differ = blocks.words ^ wanted[:, None]
        distances = np.full(differ.shape[1], base, np.int64)
        for plane in range(int(sizes.max()).bit_length()):
            mask = pack(sizes >> plane & 1 == 1)
            distances += np.bitwise_count(differ & mask[:, None]).sum(axis=0, dtype=np.int64) << plane
        near = np.unpackbits(allowed, bitorder="little").view(np.bool_) & (distances <= radius)
        keys.append(distances[near] << 32 | blocks.arrays["arrivals"][near])
    found = np.concatenate(keys)
    return np.sort(np.partition(found, k - 1)[:k] if len(found) > k else found)
