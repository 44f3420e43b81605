"""Packed codes. Bit b of a code is bit b % 64 of word b // 64; unused bits of the last word are zero."""

import numpy as np
from numpy.typing import NDArray

Bits = NDArray[np.bool_]
Codes = NDArray[np.uint64]


def words_for(bits: int) -> int:
    return -(-bits // 64)


def pack(bits: Bits) -> Codes:
    """(..., bits) booleans -> (..., words)."""
    padded = np.zeros((*bits.shape[:-1], 64 * words_for(bits.shape[-1])), np.bool_)
    padded[..., : bits.shape[-1]] = bits
    return np.packbits(padded, axis=-1, bitorder="little").view(np.uint64)


def unpack(codes: Codes, bits: int) -> Bits:
    """(..., words) -> (..., bits) booleans."""
    as_bytes = np.ascontiguousarray(codes).view(np.uint8)
    return np.unpackbits(as_bytes, axis=-1, count=bits, bitorder="little").view(np.bool_)
