"""Codes laid out for the scan, in blocks, with the masks that let a search skip blocks.

`kernel/scan.h` has their shapes.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hashdb.bits import Codes
from hashdb.index import native
from hashdb.index.array_file import ArrayFile, Arrays
from hashdb.index.code_order import BLOCK, Order, Sizes, gathered, grouped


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

    def searched(self, allowed: NDArray[np.uint8] | None = None) -> "Searched":
        return Searched(self.compiled, allowed, self)


class Searched(NamedTuple):
    """Blocks, with a bit for each position that a search may return, or None for all. The core reads the first two."""

    compiled: object
    allowed: NDArray[np.uint8] | None
    blocks: CodeBlocks


def in_memory(codes: Codes, class_bits: range | None = None, fill: int = BLOCK) -> Searched:
    """For (n, words) codes that are no store's. They arrive in the order given."""
    arrays = laid_out(np.ascontiguousarray(codes.T), np.arange(len(codes), dtype=np.uint32), class_bits, fill)
    return CodeBlocks.in_memory(arrays).searched()


def laid_out(codes: Codes, arrivals: NDArray[np.uint32], class_bits: range | None, fill: int = BLOCK) -> Arrays:
    """Takes (words, n) codes. Given the bits that items of one class share, it sorts them for pruning.

    Tests put only `fill` items in a block, to get many blocks from few items.
    """
    sort = class_bits is not None and bool(native.PATHS)  # the NumPy twin prunes nothing
    order, sizes = np.arange(len(arrivals), dtype=np.uint32), np.array([len(arrivals)])
    if class_bits is not None and sort:
        order, sizes = grouped(codes, class_bits, fill)
    group_starts = np.append(0, np.cumsum(-(-sizes // fill)))
    used = np.full(group_starts[-1], fill)
    used[group_starts[1:] - 1] -= -sizes % fill
    rows, positions = _in_lanes(order, used)
    lanes = np.empty((len(codes), len(rows)), np.uint64)
    for word, out in zip(codes, lanes, strict=True):
        gathered(word, rows, out)
    arrays = {
        "codes": lanes,
        "arrivals": gathered(arrivals, rows, rows),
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
