"""The kernel's twin in NumPy. It prunes nothing. Tests compare against it, and it runs where no compiler was."""

import numpy as np
from numpy.typing import NDArray

from hashdb.bits import pack
from hashdb.index.segment import Segment


def nearest(segments: tuple[Segment, ...], signed: NDArray[np.int16], limit: int, k: int) -> NDArray[np.uint64]:
    """One query's k lowest keys, `distance << 32 | arrival`, in no order, among distances up to `limit`."""
    wanted, sizes = pack(signed > 0), np.abs(signed)
    keys = [np.empty(0, np.uint64)]
    for segment in segments:
        differ = segment.codes ^ wanted[:, None, None]
        distances = np.zeros(segment.arrivals.shape, np.int64)
        for plane in range(int(sizes.max()).bit_length()):
            mask = pack(sizes >> plane & 1 == 1)
            distances += np.bitwise_count(differ & mask[:, None, None]).sum(axis=0, dtype=np.int64) << plane
        near = segment.is_allowed() & (distances <= limit)
        keys.append((distances[near] << 32 | segment.arrivals[near]).astype(np.uint64))
    found = np.concatenate(keys)
    return np.partition(found, k - 1)[:k].copy() if len(found) > k else found
