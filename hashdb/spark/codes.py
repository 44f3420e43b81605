"""The code column, as Spark reads it from an export: a byte an element, lowest bits first.

Spark has no unsigned types, so the bytes are 16-bit integers.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hashdb.arrays import to_lists
from hashdb.bits import Bits, Codes, words_for
from hashdb.errors import InputError

CODE = "hashdb_code"
TYPE = "array<smallint>"


def to_column(codes: Bits) -> pa.Array:
    return to_lists(np.packbits(codes, axis=1, bitorder="little").astype(np.int16))


def from_column(column: pa.Array, bits: int) -> Codes:
    size = -(-bits // 8)
    values = column.flatten().to_numpy(zero_copy_only=False)
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    if (lengths != size).any() or not ((values >= 0) & (values <= 255)).all():
        raise InputError(
            f"The column {CODE!r} must have {size} values from 0 to 255 in every row, since this store's codes have "
            f"{bits} bits. Search the codes with the store that made them."
        )
    codes = np.zeros((len(column), 8 * words_for(bits)), np.uint8)
    codes[:, :size] = values.reshape(-1, size)
    return codes.view(np.uint64)
