"""Codes laid out for the scan, in blocks of 64, with the masks that let a search skip blocks."""

import math
import mmap
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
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

    def restricted(self, keep: NDArray[np.bool_]) -> "Segment":
        """Allows only the items for which `keep[arrival]` holds. The codes are shared, not copied."""
        return self._replace(allowed=self.allowed & pack(keep[self.arrivals])[:, 0])


def plain(codes: Codes, arrivals: Arrivals) -> Segment:
    """A segment of (n, words) codes, in the order given."""
    return _laid_out(iter(codes.T), codes.shape[1], arrivals, LANES)


def arranged(parts: Sequence[Segment], class_bits: int, fill: int = LANES) -> Segment | None:
    """The parts' allowed items with like codes side by side, and the AND and the OR of each block and of each group.

    A code's first `class_bits` are the ones that many items share. Tests put only `fill` items in a block, to get
    many blocks from few items. Work goes a word at a time, so that only one more copy of the codes is ever held.
    """
    allowed = [unpack(part.allowed[:, None], LANES) for part in parts]
    if not any(mask.any() for mask in allowed):
        return None

    def column(word: int) -> Codes:
        return np.concatenate([part.codes[word][mask] for part, mask in zip(parts, allowed, strict=True)])

    words = len(parts[0].codes)
    order = _order(column, words, class_bits)
    arrivals = np.concatenate([part.arrivals[mask] for part, mask in zip(parts, allowed, strict=True)])[order]
    segment = _laid_out((column(word)[order] for word in range(words)), words, arrivals, fill)
    block_masks = _masks(segment.codes, segment.codes)
    firsts = segment.arrivals.min(axis=1)
    return segment._replace(block_masks=block_masks, block_firsts=firsts, group_masks=_masks(*block_masks))


def _order(column: Callable[[int], Codes], words: int, class_bits: int) -> Arrivals:
    """By the class bits of word 0, then by the bits after the class bits.

    The second key is as much of those as fits in one integer beside the rank of the first and the item's place.
    Sorting plain integers twice is several times faster than `np.lexsort`.
    """
    key = column(0)
    key &= np.uint64((1 << min(class_bits or 64, 64)) - 1)
    order = np.argsort(key).astype(np.uint32)
    key.sort()
    key[1:], key[0] = key[1:] != key[:-1], 0
    np.cumsum(key, out=key)
    place_bits = len(key).bit_length()
    room = 64 - place_bits - int(key[-1]).bit_length()
    word, shift = divmod(class_bits or 64, 64)
    if word >= words or room < 1:
        return order
    rest = column(word)[order]
    rest >>= shift
    rest &= (1 << room) - 1
    key <<= room
    key |= rest
    key <<= place_bits
    key |= np.arange(len(key), dtype=np.uint32)
    key.sort()
    key &= (1 << place_bits) - 1
    return order[key.view(np.int64)]


def _laid_out(columns: Iterator[Codes], words: int, arrivals: Arrivals, fill: int) -> Segment:
    blocks = -(-len(arrivals) // fill)
    used = np.minimum(len(arrivals) - fill * np.arange(blocks), fill).astype(np.uint64)
    segment = Segment(
        _pages((words, blocks, LANES), np.uint64),
        _pages((blocks, LANES), np.uint32),
        np.uint64(2**64 - 1) >> (np.uint64(LANES) - used),
    )
    _spread(arrivals, segment.arrivals, fill)
    for word in range(words):
        _spread(next(columns), segment.codes[word], fill)
    return segment


def _masks(every: Codes, some: Codes) -> Codes:
    """Two of (words, n, LANES) -> (2, words, n / LANES, LANES)."""
    masks = _pages((2, len(every), -(-every.shape[1] // LANES), LANES), np.uint64)
    for word in range(len(every)):
        _spread(np.bitwise_and.reduce(every[word], axis=1), masks[0, word], LANES)
        _spread(np.bitwise_or.reduce(some[word], axis=1), masks[1, word], LANES)
    return masks


def _spread(values: NDArray[Any], blocks: NDArray[Any], fill: int) -> None:
    """Puts `fill` values in each block. Spare lanes repeat the last real one, so they loosen no mask."""
    whole, rest = divmod(len(values), fill)
    blocks[:whole, :fill] = values[: whole * fill].reshape(whole, fill)
    blocks[:whole, fill:] = blocks[:whole, fill - 1 : fill]
    blocks[whole:, :rest] = values[whole * fill :]
    blocks[whole:, rest:] = values[-1]


def _pages(shape: tuple[int, ...], dtype: type[np.generic]) -> NDArray[Any]:
    """Straight from the system: aligned for vector loads, and really given back when a merge frees it."""
    memory = mmap.mmap(-1, math.prod(shape) * np.dtype(dtype).itemsize, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # only Linux has them, and only if they are switched on
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype).reshape(shape)
