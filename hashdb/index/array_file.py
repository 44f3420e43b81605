"""Named flat arrays in one buffer, which is how every part of the index is kept, in a file or in memory.

A header, a table with an entry for each array, and then the arrays, each aligned for vector loads. The header's
checksum covers the table, and the table has a checksum of each array. `kernel/array_file.c` reads the same layout.
"""

import mmap
import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np
from numpy.typing import NDArray

Arrays = Mapping[str, NDArray[Any]]

#: The last byte is the version of the whole index's layout. An index of another version is simply made again.
MAGIC = b"hashdbi\x01"
ALIGNMENT = 64
_HEADER = np.dtype([("magic", "V8"), ("checksum", "<u4"), ("count", "<u4"), ("size", "<u8")])
_ENTRY = np.dtype([("name", "S24"), ("offset", "<u8"), ("size", "<u8"), ("checksum", "<u4"), ("type", "S4")])
_CHECKED_FROM = 12  # the byte after the header's checksum


class Damaged(ValueError):
    """A part of the index is not what was written."""


def _pieces(arrays: Arrays) -> Iterator[bytes | memoryview]:
    flat = {name: np.ascontiguousarray(array).reshape(-1) for name, array in arrays.items()}
    table = np.zeros(len(flat), _ENTRY)
    end = start = _HEADER.itemsize + table.nbytes
    for place, (name, array) in enumerate(flat.items()):
        offset = -(-end // ALIGNMENT) * ALIGNMENT
        table[place] = name, offset, array.nbytes, zlib.crc32(array.data), array.dtype.str
        end = offset + array.nbytes
    checked = np.array((MAGIC, 0, len(flat), end), _HEADER).tobytes()[_CHECKED_FROM:] + table.tobytes()
    yield MAGIC + zlib.crc32(checked).to_bytes(4, "little") + checked
    for offset, array in zip(table["offset"].tolist(), flat.values(), strict=True):
        yield bytes(offset - start)
        yield array.view(np.uint8).data
        start = offset + array.nbytes


def write(file: BinaryIO, arrays: Arrays) -> None:
    file.writelines(_pieces(arrays))


class ArrayFile(dict[str, NDArray[Any]]):
    """Read-only views of a buffer's arrays. Opening checks the header and the table, and `verify` the arrays."""

    def __init__(self, buffer: mmap.mmap) -> None:
        self.buffer = memoryview(buffer).toreadonly()
        try:
            magic, self.checksum, count, size = np.frombuffer(self.buffer, _HEADER, 1)[0].item()
            self._table = np.frombuffer(self.buffer, _ENTRY, count, _HEADER.itemsize).tolist()
            checked = self.buffer[_CHECKED_FROM : _HEADER.itemsize + count * _ENTRY.itemsize]
            if (magic, size, self.checksum) != (MAGIC, len(buffer), zlib.crc32(checked)):
                raise ValueError("its header does not fit it")
            for name, offset, size, _, kind in self._table:
                self[name.decode()] = np.frombuffer(self.buffer[offset : offset + size], kind.decode())
        except (ValueError, TypeError) as error:
            raise Damaged(str(error)) from error

    def __missing__(self, name: str) -> NDArray[Any]:
        raise Damaged(f"it has no array {name!r}")

    @classmethod
    def mapped(cls, path: Path) -> Self:
        with path.open("rb") as file:
            if not os.fstat(file.fileno()).st_size:
                raise Damaged("it is empty")
            return cls(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))

    @classmethod
    def in_memory(cls, arrays: Arrays) -> Self:
        """In pages straight from the system, which are really given back when a merge frees them."""
        pieces = list(_pieces(arrays))
        memory = mmap.mmap(-1, sum(map(len, pieces)), mmap.MAP_PRIVATE)
        with suppress(AttributeError, OSError):  # only Linux has huge pages, and only if they are switched on
            memory.madvise(mmap.MADV_HUGEPAGE)
        for piece in pieces:
            memory.write(piece)
        return cls(memory)

    def verify(self) -> None:
        for name, offset, size, checksum, _ in self._table:
            if zlib.crc32(self.buffer[offset : offset + size]) != checksum:
                raise Damaged(f"its array {name.decode()!r} does not match its checksum")
