"""Tells numbers that were printed or packed into a cell from words and pictures, so that no encoder is given them."""

import re

import numpy as np

#: A list or a run of columns is a modality from this many numbers up.
VECTOR_WIDTH = 8

NUMBER = re.compile(r"(?i)[-+\N{MINUS SIGN}]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf)")
#: However it is spelled: 1,5 or (1.5) or 1.5-.
LIKE_A_NUMBER = r"^\s*[-+.(\N{MINUS SIGN}]?\d[-+\d.,eE\s)]*$"
_STARTS = re.compile(r"\s*([\w.]*[(\[{]|[-+.\N{MINUS SIGN}]{0,2}\d)")
#: What libraries print around numbers: `tensor(`, `np.float32(`, `dtype=float32`, and `...` for those left out.
_WRAPPING = re.compile(r"\b[A-Za-z_][\w.]*(?=[(\[])|\b[a-z_]+=\S+|\.\.\.")
_SEPARATORS = re.compile(r"""[\s,;|:/'"\[\](){}]+""")
#: Hexadecimal, or base64 of 32 bytes or more.
_PACKED = re.compile(r"(\\x|0x)?[\da-f]{64,}|(?=.*[a-z])(?=.*[A-Z])(?=.*[\d+/=])([A-Za-z\d+/]{4}){10,}[\w+/=]{4}")


def prints_numbers(cell: str) -> bool:
    """Nothing but numbers: enough for a vector, or three fractions, or the ends of a vector that was cut short."""
    if not _STARTS.match(cell):
        return False
    parts = list(filter(None, _SEPARATORS.split(_WRAPPING.sub(" ", cell))))
    fractions = sum("." in part for part in parts)
    return (len(parts) >= VECTOR_WIDTH or fractions >= 3) and all(map(NUMBER.fullmatch, parts))


def holds_vector(line: str) -> bool:
    """A row of a table, of which the greater part is a vector."""
    parts = list(filter(None, _SEPARATORS.split(line)))
    numbers = sum(map(bool, map(NUMBER.fullmatch, parts)))
    return numbers >= VECTOR_WIDTH and 2 * numbers > len(parts)


def packs_numbers(cell: str) -> bool:
    return bool(_PACKED.fullmatch(cell))


def is_raw_numbers(cell: bytes) -> bool:
    """A picture's first bytes, taken for floats, are of wildly different sizes."""
    if cell.startswith(b"\x93NUMPY"):
        return True
    for kind in (np.dtype("<f4"), np.dtype("<f8"), np.dtype(">f4")):
        if len(cell) >= VECTOR_WIDTH * kind.itemsize and not len(cell) % kind.itemsize:
            with np.errstate(invalid="ignore"):
                sizes = np.abs(np.frombuffer(cell, kind)[:256].astype(np.float64))
            if sizes.any() and ((sizes == 0) | ((sizes > 1e-15) & (sizes < 1e7))).all():
                return True
    return False
