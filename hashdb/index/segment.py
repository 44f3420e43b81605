"""Codes laid out for the scan, in blocks, with the masks that let a search skip blocks."""

import math
import mmap
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hashdb.bits import Codes, unpack

try:
    from hashdb.index import _kernel

    COMPILED = True
except ImportError:
    COMPILED = False

#: Codes in a block, and the most blocks in a group.
BLOCK, GROUP = 16, 64
#: A value of the class bits is a centre if this many items have it. Fewer would make groups that are mostly overhead.
CENTRE_ITEMS = 64
#: Centres are found in about this many items, and must be at least this share of them, so that they are not chance.
CENTRE_SAMPLE, CENTRE_SHARE = 65_536, 1 / 8000
#: Each item that has no centre's value is compared with them all. This caps the mean, and so the time of a sort.
COMPARISONS = 500
#: The most cells a centre has, as in `kernel.h`.
BANDS = 8
#: A centre gets a cell for this many of the items that differ from it. Fewer would leave too few to sort by other bits.
BAND_ITEMS = 600
#: Items moved at a time, which keeps temporary arrays in the cache.
_STEP = 16_384

Arrivals = NDArray[np.uint32]
Order = NDArray[np.uint32]
Sizes = NDArray[np.intp]


class Segment(NamedTuple):
    """The kernel reads these in this order; `kernel.h` gives their shapes. The last four are empty unless sorted."""

    codes: Codes
    arrivals: Arrivals
    allowed: NDArray[np.uint16]
    block_masks: Codes = np.empty(0, np.uint64)
    block_firsts: Arrivals = np.empty(0, np.uint32)
    group_masks: Codes = np.empty(0, np.uint64)
    group_starts: NDArray[np.uint32] = np.empty(0, np.uint32)

    @property
    def sorted(self) -> bool:
        return len(self.group_starts) > 0

    def is_allowed(self) -> NDArray[np.bool_]:
        """(blocks, BLOCK)"""
        return np.unpackbits(self.allowed.view(np.uint8), bitorder="little").view(np.bool_).reshape(-1, BLOCK)

    def restricted(self, keep: NDArray[np.bool_]) -> "Segment":
        """Allows only the items for which `keep[arrival]` holds. The codes are shared, not copied."""
        return self._replace(allowed=self.allowed & np.packbits(keep[self.arrivals], bitorder="little").view(np.uint16))


def plain(codes: Codes, arrivals: Arrivals) -> Segment:
    """A segment of (n, words) codes, in the order given."""
    blocks, spare = -(-len(codes) // BLOCK), -len(codes) % BLOCK
    segment = _empty(codes.shape[1], np.append(np.full(blocks - 1, BLOCK), BLOCK - spare))
    segment.codes.reshape(codes.shape[1], -1)[:, : len(codes)] = codes.T
    segment.arrivals.reshape(-1)[: len(codes)] = arrivals
    return segment


def sort(parts: Sequence[Segment], class_bits: range, fill: int = BLOCK) -> Segment | None:
    """The parts' allowed items with like codes side by side, and the AND and the OR of each block and of each group.

    `class_bits` are the bits that items of one class share. Tests put only `fill` items in a block, to get many blocks
    from few items. Each array is freed once it is copied, so that only one more copy of the codes is ever held.
    """
    allowed = [part.is_allowed() for part in parts]
    if not any(mask.any() for mask in allowed):
        return None

    def column(word: int) -> Codes:
        return np.concatenate([part.codes[word][mask] for part, mask in zip(parts, allowed, strict=True)])

    words = len(parts[0].codes)
    word = min(class_bits.start // 64, words - 1)
    by_cell, cell_sizes = _by_cell(column(word), sum(1 << bit % 64 for bit in class_bits if bit // 64 == word))
    arrivals = np.concatenate([part.arrivals[mask] for part, mask in zip(parts, allowed, strict=True)])[by_cell]
    columns = [_gathered(column(word), by_cell, _pages((len(by_cell),), np.uint64)) for word in range(words)]
    del by_cell, allowed[:]

    order, group_sizes = _by_group(columns, cell_sizes, fill)
    starts = np.append(0, np.cumsum(-(-group_sizes // fill)))
    used = np.full(starts[-1], fill)
    used[starts[1:] - 1] -= -group_sizes % fill
    segment, order = _empty(words, used), _in_lanes(order, used)
    _gathered(arrivals, order, segment.arrivals.reshape(-1))
    del arrivals
    for word in range(words):
        _gathered(columns.pop(0), order, segment.codes[word].reshape(-1))
    return _with_masks(segment, starts)


def _by_cell(values: Codes, mask: int) -> tuple[Order, Sizes]:
    """Items go to the centre nearest to their bits under `mask`, and there to a cell by how they differ from it."""
    values &= np.uint64(mask)
    # Drawn at random, since classes may arrive in turns that a fixed step would fall in with.
    sample = values if len(values) <= CENTRE_SAMPLE else np.random.default_rng(0).choice(values, CENTRE_SAMPLE)
    centres = _centres(sample, len(values))
    cells = np.zeros(len(values), np.uint16)
    if COMPILED and len(centres):
        _kernel.assign(values, centres, _bands(sample, centres, len(values)), cells)
    del values, sample
    sizes = np.bincount(cells)
    return np.argsort(cells, kind="stable").astype(np.uint32), sizes[sizes > 0]


def _centres(sample: Codes, count: int) -> Codes:
    """The commonest values in a sample of `count` items, in ascending order."""
    distinct, counts = np.unique(sample, return_counts=True)
    commonest = np.argsort(-counts, kind="stable")
    shares = counts[commonest] / len(sample)
    affordable = np.arange(len(shares)) * (1 - np.cumsum(shares)) <= COMPARISONS
    enough = np.flatnonzero(affordable & (shares >= max(CENTRE_ITEMS / count, CENTRE_SHARE)))
    return np.sort(distinct[commonest[: enough.max(initial=-1) + 1]])


def _bands(sample: Codes, centres: Codes, count: int) -> Codes:
    """Ever wider masks, from 0 up, which share out evenly the items that differ from their centres.

    Such items differ in some bits more often than in others. Those that differ only in the commonest are kept together,
    so that their groups share the rest.
    """
    bands, cells = np.full(BANDS, 2**64 - 1, np.uint64), np.empty(len(sample), np.uint16)
    bands[0] = 0
    _kernel.assign(sample, centres, bands, cells)
    differences = (sample ^ centres[cells // BANDS])[cells % BANDS > 0]
    wanted = min(count * len(differences) // (len(sample) * len(centres) * BAND_ITEMS), BANDS - 1)
    if wanted > 1:
        commonest = np.argsort(-unpack(differences[:, None], 64).sum(axis=0), kind="stable")
        masks = np.cumsum(np.uint64(1) << commonest.astype(np.uint64))
        held = [np.mean(differences & ~mask == 0) for mask in masks]
        bands[1:wanted] = masks[np.searchsorted(held, np.arange(1, wanted) / wanted)]
    return bands


def _by_group(columns: list[Codes], cell_sizes: Sizes, fill: int) -> tuple[Order, Sizes]:
    """Splits each cell into groups. Without the kernel nothing prunes, so any valid groups will do."""
    count = len(columns[0])
    order = np.arange(count, dtype=np.uint32)
    if not COMPILED:
        return order, np.diff(np.arange(0, count, GROUP * fill), append=count)
    sizes, first, groups = np.empty(count, np.uint32), 0, 0
    for size in cell_sizes.tolist():
        cell = slice(first, first + size)
        groups += _kernel.split(np.stack([column[cell] for column in columns]), fill, order[cell], sizes[groups:])
        order[cell] += first
        first += size
    return order, sizes[:groups].astype(np.intp)


def _in_lanes(order: Order, used: Sizes) -> Order:
    """Puts `used` items in each block. Its spare lanes repeat the last, so they loosen no mask."""
    repeats = np.ones(len(order), np.uint8)
    repeats[np.cumsum(used) - 1] = 1 + BLOCK - used
    steps = (slice(first, first + _STEP) for first in range(0, len(order), _STEP))
    return np.concatenate([order[step].repeat(repeats[step]) for step in steps])


def _with_masks(segment: Segment, group_starts: Sizes) -> Segment:
    lanes, block_starts = segment.codes.reshape(len(segment.codes), -1), np.arange(len(segment.allowed)) * BLOCK
    block_masks = _masks(np.broadcast_to(lanes, (2, *lanes.shape)), block_starts)
    return segment._replace(
        block_masks=block_masks,
        block_firsts=np.minimum.reduceat(segment.arrivals.reshape(-1), block_starts),
        group_masks=_masks(block_masks[..., :-BLOCK], group_starts[:-1]),
        group_starts=group_starts.astype(np.uint32),
    )


def _empty(words: int, used: Sizes) -> Segment:
    """Blocks of zeros, in each of which the first `used` lanes are allowed."""
    return Segment(
        _pages((words, len(used), BLOCK), np.uint64),
        _pages((len(used), BLOCK), np.uint32),
        ((1 << used) - 1).astype(np.uint16),
    )


def _masks(below: Codes, starts: Sizes) -> Codes:
    """(2, words, n) -> (2, words, len(starts) + BLOCK): the AND of the first and the OR of the second, by runs."""
    masks = _pages((2, below.shape[1], len(starts) + BLOCK), np.uint64)
    for word, (every, some) in enumerate(below.swapaxes(0, 1)):
        np.bitwise_and.reduceat(every, starts, out=masks[0, word, :-BLOCK])
        np.bitwise_or.reduceat(some, starts, out=masks[1, word, :-BLOCK])
    return masks


def _gathered(values: NDArray[Any], order: Order, out: NDArray[Any]) -> NDArray[Any]:
    for first in range(0, len(order), _STEP):
        out[first : first + _STEP] = values.take(order[first : first + _STEP])
    return out


def _pages(shape: tuple[int, ...], dtype: type[np.generic]) -> NDArray[Any]:
    """Straight from the system: aligned for vector loads, and really given back when a merge frees it."""
    memory = mmap.mmap(-1, math.prod(shape) * np.dtype(dtype).itemsize, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # only Linux has them, and only if they are switched on
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype).reshape(shape)
