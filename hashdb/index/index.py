"""The codes a process holds in memory. New ones join as small segments, so a round never forces a full re-sort."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from hashdb.bits import Codes
from hashdb.index import scan, segment
from hashdb.index.segment import BLOCK, Arrivals, Segment
from hashdb.index.weights import Weights

#: A scan of fewer unsorted items than this takes microseconds, and sorting them would save next to none.
UNSORTED_ITEMS = 32_768


class Index:
    """Its items never change: each method that would change them returns a new index, which shares memory."""

    def __init__(self, segments: Sequence[Segment] = ()) -> None:
        self.segments = tuple(segments)
        #: How many blocks a query of the last search read.
        self.blocks_read = sum(len(part.allowed) for part in segments)
        self.unsorted_items = BLOCK * sum(len(part.allowed) for part in segments if not part.sorted)

    def extended(self, codes: Codes, arrivals: Arrivals) -> "Index":
        return Index([*self.segments, segment.plain(codes, arrivals)]) if len(codes) else self

    def restricted(self, keep: NDArray[np.bool_]) -> "Index":
        """Only the items for which `keep[arrival]` holds."""
        return Index([part.restricted(keep) for part in self.segments])

    def sorted(self, class_bits: range = range(64)) -> "Index":
        """With the unsorted items sorted for pruning.

        They are merged with each earlier segment that is no larger, so there are O(log n) segments and an item is
        sorted O(log n) times in a process's life.
        """
        kept = [part for part in self.segments if part.sorted]
        merged = [part for part in self.segments if not part.sorted]
        while kept and len(kept[-1].allowed) <= sum(len(part.allowed) for part in merged):
            merged.append(kept.pop())
        new = segment.sort(merged, class_bits)
        return Index([*kept, new] if new else kept)

    def nearest(self, weights: Weights, k: int, radius: int | None = None, threads: int = 1) -> scan.Hits:
        hits, blocks = scan.nearest(self.segments, weights, k, radius, threads, self.blocks_read)
        self.blocks_read = blocks // max(len(weights.base), 1)
        return hits
