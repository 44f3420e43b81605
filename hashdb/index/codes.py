"""Codes laid out for the scan, in blocks, with the masks that let a search skip blocks.

Like codes are put side by side, so that the masks of their blocks and groups are tight. `kernel/scan.h` has the shapes.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hashdb.bits import Codes, unpack
from hashdb.index import native
from hashdb.index.array_file import ArrayFile, Arrays

#: Codes in a block.
BLOCK = 16
#: A value of the class bits is a centre if this many items have it. Fewer would make groups that are mostly overhead.
CENTRE_ITEMS = 64
#: Centres are found in about this many items, and must be at least this share of them, so that they are not chance.
CENTRE_SAMPLE, CENTRE_SHARE = 65_536, 1 / 8000
#: Each item that has no centre's value is compared with them all. This caps the mean, and so the time of a sort.
COMPARISONS = 500
#: The most cells a centre has, as in `kernel/scan.h`.
BANDS = 8
#: A centre gets a cell for this many of the items that differ from it. Fewer would leave too few to sort by other bits.
BAND_ITEMS = 600
#: Items moved at a time, which keeps temporary arrays in the cache.
_STEP = 16_384

Order = NDArray[np.uint32]
Sizes = NDArray[np.intp]


class CodeBlocks(ArrayFile):
    KIND = "codes"

    @property
    def words(self) -> Codes:
        """(words, positions)"""
        return self["codes"].reshape(-1, self.length("arrivals"))

    def of_rows(self, rows: NDArray[np.int64]) -> Codes:
        """(rows, words)"""
        firsts = np.arange(0, self.length("codes"), self.length("arrivals"))
        return self.take("codes", (self.take("positions", rows) + firsts).ravel()).reshape(len(rows), len(firsts))


class Searched(NamedTuple):
    blocks: CodeBlocks
    #: A bit for each position that a search may return. None allows all.
    allowed: NDArray[np.uint8] | None = None


def in_memory(codes: Codes, class_bits: range | None = None, fill: int = BLOCK) -> Searched:
    """For (n, words) codes that are no store's. They arrive in the order given."""
    arrays = laid_out(np.ascontiguousarray(codes.T), np.arange(len(codes), dtype=np.uint32), class_bits, fill)
    return Searched(CodeBlocks.in_memory(arrays))


def laid_out(codes: Codes, arrivals: NDArray[np.uint32], class_bits: range | None, fill: int = BLOCK) -> Arrays:
    """Takes (words, n) codes. Given the bits that items of one class share, it sorts them for pruning.

    Tests put only `fill` items in a block, to get many blocks from few items.
    """
    sort = class_bits is not None and bool(native.PATHS)  # the NumPy twin prunes nothing
    order, sizes = np.arange(len(arrivals), dtype=np.uint32), np.array([len(arrivals)])
    if class_bits is not None and sort:
        order, sizes = _grouped(codes, class_bits, fill)
    group_starts = np.append(0, np.cumsum(-(-sizes // fill)))
    used = np.full(group_starts[-1], fill)
    used[group_starts[1:] - 1] -= -sizes % fill
    rows, positions = _in_lanes(order, used)
    lanes = np.empty((len(codes), len(rows)), np.uint64)
    for word, out in zip(codes, lanes, strict=True):
        _gathered(word, rows, out)
    arrays = {
        "codes": lanes,
        "arrivals": _gathered(arrivals, rows, rows),
        "present": ((1 << used) - 1).astype(np.uint16),
        "positions": positions,
    }
    return arrays | (_masks(lanes, arrays["arrivals"], group_starts) if sort else {})


def _in_lanes(order: Order, used: Sizes) -> tuple[Order, Order]:
    """Puts `used` rows in each block, and gives each position's row and each row's position.

    A block's spare lanes repeat its last row, so they loosen no mask.
    """
    repeats = np.ones(len(order), np.uint8)
    repeats[np.cumsum(used) - 1] = 1 + BLOCK - used
    positions = np.empty(len(order), np.uint32)
    positions[order] = np.cumsum(repeats, dtype=np.uint32) - repeats
    return order.repeat(repeats), positions


def _masks(lanes: Codes, arrivals: NDArray[Any], group_starts: Sizes) -> dict[str, NDArray[Any]]:
    block_starts = np.arange(0, len(arrivals), BLOCK)
    of_blocks = _all_and_any(np.broadcast_to(lanes, (2, *lanes.shape)), block_starts)
    return {
        "block_masks": of_blocks,
        "block_firsts": np.minimum.reduceat(arrivals, block_starts),
        "group_masks": _all_and_any(of_blocks[..., :-BLOCK], group_starts[:-1]),
        "group_starts": group_starts.astype(np.uint32),
    }


def _all_and_any(below: Codes, starts: Sizes) -> Codes:
    """(2, words, n) -> (2, words, len(starts) + BLOCK): the AND of the first and the OR of the second, by runs."""
    masks = np.zeros((2, below.shape[1], len(starts) + BLOCK), np.uint64)
    for word, (every, some) in enumerate(below.swapaxes(0, 1)):
        np.bitwise_and.reduceat(every, starts, out=masks[0, word, :-BLOCK])
        np.bitwise_or.reduceat(some, starts, out=masks[1, word, :-BLOCK])
    return masks


def _grouped(codes: Codes, class_bits: range, fill: int) -> tuple[Order, Sizes]:
    """The order of (words, n) codes, and the sizes of the groups that it falls into. It needs the C core."""
    word = min(class_bits.start // 64, len(codes) - 1)
    order, cell_sizes = _by_cell(codes[word] & np.uint64(sum(1 << bit % 64 for bit in class_bits if bit // 64 == word)))
    sizes, first, groups = np.empty(len(order), np.uint32), 0, 0
    for size in cell_sizes.tolist():
        cell, within = order[first : first + size], np.empty(size, np.uint32)
        groups += native.core.split(codes.take(cell, axis=1), fill, within, sizes[groups:])
        cell[:] = cell[within]
        first += size
    return order, sizes[:groups].astype(np.intp)


def _by_cell(values: Codes) -> tuple[Order, Sizes]:
    """Items go to the centre nearest to their class bits, and there to a cell by how they differ from it."""
    # Drawn at random, since classes may arrive in turns that a fixed step would fall in with.
    sample = values if len(values) <= CENTRE_SAMPLE else np.random.default_rng(0).choice(values, CENTRE_SAMPLE)
    centres = _centres(sample, len(values))
    cells = np.zeros(len(values), np.uint16)
    if len(centres):
        native.core.assign(values, centres, _bands(sample, centres, len(values)), cells)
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
    native.core.assign(sample, centres, bands, cells)
    differences = (sample ^ centres[cells // BANDS])[cells % BANDS > 0]
    wanted = min(count * len(differences) // (len(sample) * len(centres) * BAND_ITEMS), BANDS - 1)
    if wanted > 1:
        commonest = np.argsort(-unpack(differences[:, None], 64).sum(axis=0), kind="stable")
        masks = np.cumsum(np.uint64(1) << commonest.astype(np.uint64))
        held = [np.mean(differences & ~mask == 0) for mask in masks]
        bands[1:wanted] = masks[np.searchsorted(held, np.arange(1, wanted) / wanted)]
    return bands


def _gathered(values: NDArray[Any], order: Order, out: NDArray[Any]) -> NDArray[Any]:
    for first in range(0, len(order), _STEP):
        out[first : first + _STEP] = values.take(order[first : first + _STEP])
    return out
