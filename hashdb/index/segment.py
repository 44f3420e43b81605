"""Codes laid out for the scan, in blocks, with the masks that let a search skip blocks."""

import math
import mmap
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hashdb.bits import Codes

#: Codes in a block, and blocks in a group.
BLOCK, GROUP = 16, 64
Arrivals = NDArray[np.uint32]


class Segment(NamedTuple):
    """The kernel reads these in this order; `kernel.h` gives their shapes. The last three are empty unless arranged."""

    codes: Codes
    arrivals: Arrivals
    allowed: NDArray[np.uint16]
    block_masks: Codes = np.empty(0, np.uint64)
    block_firsts: Arrivals = np.empty(0, np.uint32)
    group_masks: Codes = np.empty(0, np.uint64)

    @property
    def arranged(self) -> bool:
        return len(self.block_masks) > 0

    def is_allowed(self) -> NDArray[np.bool_]:
        """(blocks, BLOCK)"""
        return np.unpackbits(self.allowed.view(np.uint8), bitorder="little").view(np.bool_).reshape(-1, BLOCK)

    def restricted(self, keep: NDArray[np.bool_]) -> "Segment":
        """Allows only the items for which `keep[arrival]` holds. The codes are shared, not copied."""
        return self._replace(allowed=self.allowed & np.packbits(keep[self.arrivals], bitorder="little").view(np.uint16))


def plain(codes: Codes, arrivals: Arrivals) -> Segment:
    """A segment of (n, words) codes, in the order given."""
    return _laid_out(iter(codes.T), codes.shape[1], arrivals, BLOCK)


def arranged(parts: Sequence[Segment], class_bits: int, fill: int = BLOCK) -> Segment | None:
    """The parts' allowed items with like codes side by side, and the AND and the OR of each block and of each group.

    A code's first `class_bits` are the ones that many items share. Tests put only `fill` items in a block, to get
    many blocks from few items. Work goes a word at a time, so that only one more copy of the codes is ever held.
    """
    allowed = [part.is_allowed() for part in parts]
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
    """By the class bits of word 0, then by the 32 bits after the class bits.

    The top two bytes of word 0 tell most classes apart. The other six count from the lowest up, since a code that is
    not quite its class's differs in its low bits first, and codes that differ in the same way then lie together.
    """
    word, shift = divmod(class_bits or 64, 64)
    order = _sorted_by((column(word) >> shift).astype(np.uint32), None) if word < words else None
    leading = column(0)
    leading &= (1 << min(class_bits or 64, 64)) - 1
    order = _sorted_by((leading >> 16).astype(np.uint32).byteswap(inplace=True), order)
    quarters = leading.view(np.uint16).reshape(-1, 4)
    return _sorted_by(quarters[:, 3].astype(np.uint32) << np.uint32(16) | quarters[:, 0].byteswap(), order)


def _sorted_by(values: NDArray[Any], order: Arrivals | None) -> Arrivals:
    """`order`, stably sorted by 32-bit `values`. Sorting a value and a place as one integer beats `argsort`."""
    pairs = np.empty((len(values), 2), np.uint32)
    pairs[:, 0], pairs[:, 1] = np.arange(len(values), dtype=np.uint32), values if order is None else values[order]
    pairs.view(np.uint64).ravel().sort()
    return pairs[:, 0].copy() if order is None else order[pairs[:, 0]]


def _laid_out(columns: Iterator[Codes], words: int, arrivals: Arrivals, fill: int) -> Segment:
    blocks = -(-len(arrivals) // fill)
    used = np.minimum(len(arrivals) - fill * np.arange(blocks), fill)
    segment = Segment(
        _pages((words, blocks, BLOCK), np.uint64),
        _pages((blocks, BLOCK), np.uint32),
        ((1 << used) - 1).astype(np.uint16),
    )
    _spread(arrivals, segment.arrivals, fill)
    for word in range(words):
        _spread(next(columns), segment.codes[word], fill)
    return segment


def _masks(every: Codes, some: Codes) -> Codes:
    """Two of (words, n, any) -> (2, words, n / GROUP, GROUP)."""
    masks = _pages((2, len(every), -(-every.shape[1] // GROUP), GROUP), np.uint64)
    for word in range(len(every)):
        _spread(np.bitwise_and.reduce(every[word], axis=1), masks[0, word], GROUP)
        _spread(np.bitwise_or.reduce(some[word], axis=1), masks[1, word], GROUP)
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
