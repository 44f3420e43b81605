"""Named flat arrays in one buffer, which is how every part of the index is kept, in a file or in memory.

The magic, the arrays, a table of them and its length fill a whole number of pages. A checksum of each page follows,
which is compared when the page is first used. `kernel/array_file.c` reads the same layout.
"""

import io
import mmap
import struct
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, BinaryIO, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from hashdb.errors import Damaged
from hashdb.index import native

Arrays = Mapping[str, NDArray[Any]]
#: As pairs, they may be made one at a time while the file is written.
Contents = Arrays | Iterable[tuple[str, NDArray[Any]]]

#: The last byte is the version of the whole index's layout. An index of another version is simply made again.
MAGIC = b"hashdbi\x03"
#: As in `kernel/array_file.h`.
PAGE, ALIGNMENT = 1024, 64
#: Checksums are taken of this many bytes at a time. A file in memory that is larger gets pages of its own.
CHUNK = 2**22
_ENTRY = struct.Struct("<24sQQ8s")  # name, offset, size, type
_START = np.zeros(1, np.int64)


def write(file: BinaryIO, contents: Contents) -> None:
    """The file must be readable too."""
    table, end = [], file.write(MAGIC)
    for name, array in contents.items() if isinstance(contents, Mapping) else contents:
        end += file.write(bytes(-end % ALIGNMENT))
        table.append(_ENTRY.pack(name.encode(), end, array.nbytes, array.dtype.str.encode()))
        end += file.write(np.ascontiguousarray(array).reshape(-1).data)
    ending = b"".join(table) + len(table).to_bytes(8, "little")
    end += file.write(bytes(-(end + len(ending)) % PAGE) + ending)
    file.seek(0)
    file.write(b"".join([checksums(file.read(CHUNK), start // PAGE) for start in range(0, end, CHUNK)]))


def checksums(pages: bytes | memoryview, first: int) -> bytes:
    return native.core.checksums(pages, first) if native.PATHS else checksums_in_numpy(pages, first)


def checksums_in_numpy(pages: bytes | memoryview, first: int) -> bytes:
    """A multilinear hash of each page's words and its number, which takes a tenth of the time of a CRC."""
    mixed = np.arange(1, PAGE // 4 + 1, dtype=np.uint32) * np.uint32(0x9E3779B1)
    keys = (mixed ^ mixed >> 15) * np.uint32(0x85EBCA6B) | 1
    words = np.frombuffer(pages, np.uint32).reshape(-1, len(keys))
    sums: Any = words @ keys.astype(np.uint64) + np.arange(first + 1, first + 1 + len(words), dtype=np.uint64)
    return bytes((sums * np.uint64(0x9E3779B97F4A7C15) >> 32).astype(np.uint32))


def as_array(content: bytes | memoryview | str) -> NDArray[np.uint8]:
    return np.frombuffer(content.encode() if isinstance(content, str) else content, np.uint8)


class ArrayFile:
    """Read-only views of a buffer's arrays. Any use of it may raise `Damaged`."""

    #: The start of its file's name.
    KIND: ClassVar[str] = "arrays"

    def __init__(self, buffer: memoryview, name: str = "") -> None:
        #: Its name in the folder. Empty in memory.
        self.buffer, self.name = buffer, name
        self._arrays: dict[str, NDArray[Any]] = {}
        self._entries: dict[bytes, tuple[int, int, bytes]] = {}
        #: The C core's view of it, which knows the pages that have been checked. Without the core, all are at once.
        self.compiled = native.core.open(buffer) if native.PATHS else None
        if self.compiled is None:
            self._check_in_numpy()

    @classmethod
    def in_memory(cls, contents: Contents) -> Self:
        write(file := io.BytesIO(), contents)
        if file.tell() < CHUNK:
            return cls(memoryview(file.getvalue()))
        # These pages come straight from the system, and are really given back when a merge frees them.
        buffer = in_huge_pages(mmap.mmap(-1, file.tell(), mmap.MAP_PRIVATE))
        buffer[:] = file.getbuffer()
        return cls(buffer.toreadonly())

    def __contains__(self, name: str) -> bool:
        return name.encode() in self._table()

    def __getitem__(self, name: str) -> NDArray[Any]:
        """Checks the whole array. For a few items of a large one, use `take`."""
        if (array := self._arrays.get(name)) is None:
            offset, array = self._unchecked(name)
            self._check(np.array([offset]), array.nbytes)
            self._arrays[name] = array
        return array

    def take(self, name: str, rows: NDArray[np.integer], width: int = 1) -> NDArray[Any]:
        """(rows, width), of an array that has `width` items a row."""
        offset, array = self._unchecked(name)
        self._check(offset + rows.astype(np.int64) * width * array.itemsize, width * array.itemsize)
        return array.reshape(-1, width).take(rows, axis=0)

    def length(self, name: str) -> int:
        _, size, kind = self._entry(name)
        return size // int(kind[2:3])

    def text(self, name: str) -> str:
        return self[name].tobytes().decode()

    def verify(self) -> None:
        self._check(_START, self._body)

    def unpacked(self) -> dict[str, memoryview]:
        """The bytes of every array."""
        self.verify()
        return {name.decode(): self.buffer[at : at + size] for name, (at, size, _) in self._table().items()}

    @property
    def _body(self) -> int:
        return len(self.buffer) // (PAGE + 4) * PAGE

    def _table(self) -> dict[bytes, tuple[int, int, bytes]]:
        if not self._entries:
            end = self._body - 8
            start = end - _ENTRY.size * int.from_bytes(self.buffer[end : end + 8], "little")
            entries = _ENTRY.iter_unpack(self.buffer[start:end])
            self._entries = {name.rstrip(b"\0"): (offset, size, kind) for name, offset, size, kind in entries}
        return self._entries

    def _entry(self, name: str) -> tuple[int, int, bytes]:
        """Its offset, its size and its type, such as `<u4`."""
        if (entry := self._table().get(name.encode())) is None:
            raise Damaged(f"a file has no array {name!r}")
        return entry

    def _unchecked(self, name: str) -> tuple[int, NDArray[Any]]:
        offset, size, kind = self._entry(name)
        return offset, np.frombuffer(self.buffer[offset : offset + size], kind.rstrip(b"\0").decode())

    def _check(self, offsets: NDArray[np.int64], size: int) -> None:
        if self.compiled:
            native.core.check(self.compiled, np.ascontiguousarray(offsets), size)

    def _check_in_numpy(self) -> None:
        body = self.buffer[: self._body]
        found = (checksums_in_numpy(body[start : start + CHUNK], start // PAGE) for start in range(0, len(body), CHUNK))
        if body[:8] != MAGIC or b"".join(found) != self.buffer[len(body) :]:
            raise Damaged("a file does not match its checksums")


def in_huge_pages(memory: mmap.mmap) -> memoryview:
    """A scan's reads are scattered, and in small pages most would also miss the TLB."""
    with suppress(AttributeError, OSError):  # only Linux has them, and only if they are switched on
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)
