"""Where the index's immutable parts are kept: in the folder beside the store, or else in this process's memory."""

import fcntl
import io
import mmap
import os
import re
import secrets
import stat
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol
from urllib.parse import quote
from weakref import WeakValueDictionary

import numpy as np

from hashdb.index import array_file
from hashdb.index.array_file import ArrayFile, Arrays, Damaged

MANIFEST = "manifest"
_PART = re.compile(r"[a-z]+-[0-9a-f]{16}")


class Bytes(NamedTuple):
    name: str
    buffer: memoryview


class Parts(Protocol):
    def save(self, kind: str, arrays: Arrays) -> ArrayFile: ...

    def save_bytes(self, kind: str, write: Callable[[BinaryIO], None]) -> Bytes: ...


class Memory:
    def save(self, kind: str, arrays: Arrays) -> ArrayFile:
        return ArrayFile.in_memory(arrays)

    def save_bytes(self, kind: str, write: Callable[[BinaryIO], None]) -> Bytes:
        write(file := io.BytesIO())
        return Bytes("", file.getbuffer())


class Folder:
    """One collection's parts, and the manifest that names the current ones. To write, first take `locked`.

    A file is never changed, only unlinked, so a process that has it mapped is not disturbed.
    """

    def __init__(self, store: Path, collection: str) -> None:
        self._store = store
        name = quote(collection.encode().lower(), safe="").replace(".", "%2E")
        self.path = store.with_name(f"{store.name}.index") / name
        self._open: WeakValueDictionary[str, ArrayFile] = WeakValueDictionary()

    def manifest(self) -> ArrayFile:
        self._check_owner()
        return ArrayFile(_mapped(self.path / MANIFEST)).verified()

    def open(self, name: str) -> ArrayFile:
        if (file := self._open.get(name)) is None:
            file = ArrayFile(self.open_bytes(name).buffer)
            if file.name != name:
                raise Damaged(f"the file {name} is another's")
            self._open[name] = file
        return file

    def open_bytes(self, name: str) -> Bytes:
        if not _PART.fullmatch(name):
            raise Damaged(f"{name!r} is not the name of a part")
        return Bytes(name, _mapped(self.path / name))

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    def size(self) -> int:
        with suppress(OSError):
            return sum(entry.stat().st_size for entry in self.path.iterdir())
        return 0

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Raises `BlockingIOError` if another has the lock, and another `OSError` if the folder cannot be written."""
        if os.geteuid() not in (0, self._store.stat().st_uid):
            raise PermissionError("only the store's owner can make files with its owner")
        for folder in (self.path.parent, self.path):
            with suppress(FileExistsError):
                folder.mkdir(0o700)
                self._copy_access(folder)
        self._check_owner()
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough once a child has been forked
            os.close(descriptor)

    def save(self, kind: str, arrays: Arrays) -> ArrayFile:
        return self.save_as(_new_name(kind), arrays)

    def save_as(self, name: str, arrays: Arrays) -> ArrayFile:
        """In place of any file of that name."""
        (self.path / name).unlink(missing_ok=True)
        self._open.pop(name, None)
        self._write(name, lambda file: array_file.write(file, {"name": np.frombuffer(name.encode(), "u1"), **arrays}))
        return self.open(name)

    def save_bytes(self, kind: str, write: Callable[[BinaryIO], None]) -> Bytes:
        self._write(name := _new_name(kind), write)
        return self.open_bytes(name)

    def publish(self, manifest: Arrays) -> None:
        self._write(draft := _new_name("draft"), lambda file: array_file.write(file, manifest))
        (self.path / draft).replace(self.path / MANIFEST)

    def keep_only(self, names: Collection[str]) -> None:
        """Also follows any change in who may read the store."""
        for entry in self.path.iterdir():
            if entry.name in names:
                self._copy_access(entry)
            elif entry.name == MANIFEST or _PART.fullmatch(entry.name):
                entry.unlink()
        self._copy_access(self.path)
        self._copy_access(self.path.parent)

    def _write(self, name: str, write: Callable[[BinaryIO], None]) -> None:
        with os.fdopen(os.open(self.path / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            self._copy_access(self.path / name)
            write(file)
            file.flush()
            os.fsync(file.fileno())  # or a power cut could leave a manifest that names unwritten pages

    def _copy_access(self, path: Path) -> None:
        store, own = self._store.stat(), path.lstat()
        mode = store.st_mode & 0o666
        if stat.S_ISDIR(own.st_mode):
            mode |= (mode & 0o444) >> 2 | 0o700
        if (own.st_uid, own.st_gid) != (store.st_uid, store.st_gid):
            os.chown(path, store.st_uid, store.st_gid, follow_symlinks=False)
        if stat.S_IMODE(own.st_mode) != mode and not stat.S_ISLNK(own.st_mode):
            path.chmod(mode)

    def _check_owner(self) -> None:
        """In a shared directory, anyone could have made a folder of this name."""
        if {self.path.parent.stat().st_uid, self.path.stat().st_uid} != {self._store.stat().st_uid}:
            raise PermissionError(f"{self.path} does not have the store's owner")


def keywords_name(keys: str) -> str:
    """Of a segment's keyword index. It follows from the segment's, so a search can add one without a new manifest."""
    return keys.replace("keys", "keywords", 1)


def _new_name(kind: str) -> str:
    return f"{kind}-{secrets.token_hex(8)}"


def _mapped(path: Path) -> memoryview:
    with path.open("rb") as file:
        if not os.fstat(file.fileno()).st_size:
            raise Damaged(f"the file {path.name} is empty")
        return array_file.in_huge_pages(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
