"""Codes laid out for the scan, in blocks of 64, with the masks that let a search skip blocks."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hashdb.bits import Codes, pack, unpack

LANES = 64
Arrivals = NDArray[np.uint32]


class Segment(NamedTuple):
    """The kernel reads these in this order; `kernel.h` gives their shapes. The last three are empty unless arranged."""

    codes: Codes
    arrivals: Arrivals
    allowed: NDArray[np.uint64]
    block_masks: Codes = np.empty(0, np.uint64)
    block_firsts: Arrivals = np.empty(0, np.uint32)
    group_masks: Codes = np.empty(0, np.uint64)

    @property
    def arranged(self) -> bool:
        return len(self.block_masks) > 0

    def items(self) -> tuple[Codes, Arrivals]:
        """The allowed items: (n, words) and (n,)."""
        allowed = unpack(self.allowed[:, None], LANES)
        return self.codes.transpose(0, 2, 1)[allowed], self.arrivals[allowed]

    def restricted(self, keep: NDArray[np.bool_]) -> "Segment":
        """Allows only the items for which `keep[arrival]` holds. The codes are shared, not copied."""
        return self._replace(allowed=self.allowed & pack(keep[self.arrivals])[:, 0])


def plain(codes: Codes, arrivals: Arrivals, fill: int = LANES) -> Segment:
    """A segment in the given order, with `fill` items a block. Tests use a small `fill` to get many blocks."""
    blocks = -(-len(codes) // fill)
    used = np.minimum(len(codes) - fill * np.arange(blocks), fill).astype(np.uint64)
    allowed = np.uint64(2**64 - 1) >> (np.uint64(LANES) - used)
    return Segment(_in_lanes(codes, fill), _in_lanes(arrivals[:, None], fill)[:, 0], allowed)


def arranged(codes: Codes, arrivals: Arrivals, fill: int = LANES) -> Segment:
    """A segment with like codes side by side, and the AND and the OR of each block and of each 64 blocks."""
    order = np.lexsort(codes.T[::-1])
    segment = plain(codes[order], arrivals[order], fill)
    block_masks = _masks(segment.codes, segment.codes)
    return segment._replace(
        block_masks=block_masks,
        block_firsts=segment.arrivals.min(axis=1),
        group_masks=_masks(block_masks[:, 0], block_masks[:, 1]),
    )


def _masks(every: Codes, some: Codes) -> Codes:
    """Two of (n, words, LANES) -> (n / LANES, 2, words, LANES)."""
    masks = np.bitwise_and.reduce(every, axis=2), np.bitwise_or.reduce(some, axis=2)
    return np.stack([_in_lanes(mask, LANES) for mask in masks], axis=1)


def _in_lanes(rows: NDArray[Any], fill: int) -> NDArray[Any]:
    """(n, columns) -> (blocks, columns, LANES). Spare lanes repeat the last real one, so they loosen no mask."""
    whole, rest = divmod(len(rows), fill)
    blocks = _aligned((whole + (rest > 0), rows.shape[1], LANES), rows.dtype)
    blocks[:whole, :, :fill] = rows[: whole * fill].reshape(whole, fill, rows.shape[1]).transpose(0, 2, 1)
    blocks[:whole, :, fill:] = blocks[:whole, :, fill - 1 : fill]
    blocks[whole:, :, :rest] = rows[whole * fill :].T
    blocks[whole:, :, rest:] = rows[-1][:, None]
    return blocks


def _aligned(shape: tuple[int, int, int], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Starts on a cache line, so that no vector load straddles two."""
    size = shape[0] * shape[1] * shape[2] * dtype.itemsize
    room = np.empty(size + 64, np.uint8)
    start = -room.ctypes.data % 64
    return room[start : start + size].view(dtype).reshape(shape)
