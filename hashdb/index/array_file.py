"""Named flat arrays in one buffer, which is how every part of the index is kept, in a file or in memory.

A header, a table with an entry for each array, and then the arrays, each aligned for vector loads. The header's
checksum covers the table, and the table has a checksum of each array. `kernel/array_file.c` reads the same layout.
"""

import mmap
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, BinaryIO, Self

import numpy as np
from numpy.typing import NDArray

Arrays = Mapping[str, NDArray[Any]]

#: The last byte is the version of the whole index's layout. An index of another version is simply made again.
MAGIC = b"hashdbi\x02"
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
    """Read-only views of a buffer's arrays. Opening checks the header and the table, and `verified` the arrays."""

    def __init__(self, buffer: memoryview) -> None:
        self.buffer = buffer.toreadonly()
        try:
            magic, checksum, count, size = np.frombuffer(self.buffer, _HEADER, 1)[0].item()
            self._table = np.frombuffer(self.buffer, _ENTRY, count, _HEADER.itemsize).tolist()
            checked = self.buffer[_CHECKED_FROM : _HEADER.itemsize + count * _ENTRY.itemsize]
            if (magic, size, checksum) != (MAGIC, len(buffer), zlib.crc32(checked)):
                raise ValueError("its header does not fit it")
            for name, offset, size, _, kind in self._table:
                self[name.decode()] = np.frombuffer(self.buffer[offset : offset + size], kind.decode())
        except (ValueError, TypeError) as error:
            raise Damaged(str(error)) from error
        #: Its file's, which it holds so that one file cannot pass for another. Empty in memory.
        self.name = self.verified("name")["name"].tobytes().decode() if "name" in self else ""

    def __missing__(self, name: str) -> NDArray[Any]:
        raise Damaged(f"it has no array {name!r}")

    @classmethod
    def in_memory(cls, arrays: Arrays) -> Self:
        """In pages straight from the system, which are really given back when a merge frees them."""
        pieces = list(_pieces(arrays))
        buffer = in_huge_pages(memory := mmap.mmap(-1, sum(map(len, pieces)), mmap.MAP_PRIVATE))
        for piece in pieces:
            memory.write(piece)
        return cls(buffer)

    def verified(self, *names: str) -> Self:
        """Reads these arrays in full, or all of them."""
        for name, offset, size, checksum, _ in self._table:
            if (not names or name.decode() in names) and zlib.crc32(self.buffer[offset : offset + size]) != checksum:
                raise Damaged(f"its array {name.decode()!r} does not match its checksum")
        return self


def in_huge_pages(memory: mmap.mmap) -> memoryview:
    """A scan's reads are scattered, and in small pages most would also miss the TLB."""
    with suppress(AttributeError, OSError):  # only Linux has them, and only if they are switched on
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)
