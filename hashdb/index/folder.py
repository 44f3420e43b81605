"""Where the index's parts are kept: in the folder beside the store, or else in this process's memory."""

import mmap
import os
import re
import secrets
import shutil
import stat
import struct
from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote
from weakref import WeakValueDictionary

from hashdb.errors import Damaged
from hashdb.index import array_file
from hashdb.index.array_file import ArrayFile, Contents, as_array

Part = TypeVar("Part", bound=ArrayFile)
#: Of the store's file, as `Database.stamp` gives it.
Stamp = tuple[int, ...]

MANIFEST, TAIL = "manifest", "tail"
_PART = re.compile(r"[a-z]+-[0-9a-f]{16}")
_STAMP = struct.Struct("<QQqqQQqq")


class Memory:
    def save(self, kind: type[Part], contents: Contents) -> Part:
        return kind.in_memory(contents)


class Folder:
    """One collection's parts, the manifest that names them, and the tail. To write, first `make` it and lock it.

    A part is never changed, only unlinked, so a process that has it mapped is not disturbed. Nothing is synced to the
    disk: what a power cut leaves unwritten fails its checksums.
    """

    def __init__(self, store: Path, collection: str) -> None:
        self._store = store
        name = quote(collection.encode().lower(), safe="").replace(".", "%2E")
        self.path = store.with_name(f"{store.name}.index") / name
        self.tail = self.path / TAIL
        self._open: WeakValueDictionary[str, Any] = WeakValueDictionary()

    def size(self) -> int:
        with suppress(OSError):
            return sum(entry.stat().st_size for entry in self.path.rglob("*") if entry.is_file())
        return 0

    def manifest(self) -> ArrayFile:
        self._check_owner()
        return ArrayFile(_mapped(self.path / MANIFEST))

    def open(self, kind: type[Part], name: str) -> Part:
        if not isinstance(file := self._open.get(name), kind):
            if not _PART.fullmatch(name):
                raise Damaged(f"{name!r} is not the name of a part")
            file = kind(_mapped(self.path / name), name)
            if file.text("name") != name:
                raise Damaged(f"the file {name} is another's")
            self._open[name] = file
        return file

    def read_tail(self) -> tuple[Stamp, memoryview]:
        """The stamp of the file that it was last known to be of, and its arrays. They may be half written."""
        with open(self.tail, "rb", 0) as file:  # noqa: PTH123 - `Path.open` is slower
            content = memoryview(file.read())
        if len(content) < _STAMP.size:
            raise Damaged("its tail is empty")
        return _STAMP.unpack_from(content), content[_STAMP.size :]

    def make(self) -> None:
        """Raises `OSError` if this process may not write it."""
        if os.geteuid() not in (0, self._store.stat().st_uid):
            raise PermissionError("only the store's owner can make files with its owner")
        if not self.path.is_dir():
            for folder in (self.path.parent, self.path):
                with suppress(FileExistsError):
                    folder.mkdir(0o700)
                    self._copy_access(folder)
        self._check_owner()

    def save(self, kind: type[Part], contents: Contents) -> Part:
        """It holds its own name, so that one file cannot pass for another."""
        name, arrays = new_name(kind.KIND), contents.items() if isinstance(contents, Mapping) else contents
        self._write(name, chain([("name", as_array(name))], arrays))
        return self.open(kind, name)

    def write_manifest(self, contents: Contents) -> None:
        self._write(draft := new_name("draft"), contents)
        (self.path / draft).replace(self.path / MANIFEST)

    def write_tail(self, stamp: Stamp | None, arrays: memoryview | None = None) -> None:
        """In place, which is quicker than a rename. The stamp goes last, so that it never vouches for an older tail."""
        is_new = not self.tail.exists()
        with os.fdopen(os.open(self.tail, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600), "wb") as file:
            if is_new:
                self._copy_access(self.tail)
            if arrays is not None:
                file.write(bytes(_STAMP.size))
                file.write(arrays)
                file.truncate()
                file.seek(0)
            file.write(_STAMP.pack(*stamp) if stamp else bytes(_STAMP.size))

    def withdraw(self) -> bool:
        """Without its tail, no reader takes the folder for current. Says whether it is gone, as on a full disk too."""
        with suppress(OSError):
            self.tail.unlink()
        return not os.path.lexists(self.tail)

    def keep_only(self, names: Collection[str]) -> None:
        """It also follows any change in who may read the store."""
        for entry in self.path.iterdir():
            if entry.name in names:
                self._copy_access(entry)
            elif entry.name in (MANIFEST, TAIL) or _PART.fullmatch(entry.stem):
                (shutil.rmtree if entry.suffix else os.unlink)(entry)  # 0.2 kept keywords in folders
        self._copy_access(self.path)
        self._copy_access(self.path.parent)

    def _write(self, name: str, contents: Contents) -> None:
        with os.fdopen(os.open(self.path / name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), "r+b") as file:
            self._copy_access(self.path / name)
            array_file.write(file, contents)

    def _copy_access(self, path: Path) -> None:
        store, own = self._store.stat(), path.lstat()
        mode = store.st_mode & 0o666
        if stat.S_ISDIR(own.st_mode):
            mode |= (mode & 0o444) >> 2 | 0o700
        if (own.st_uid, own.st_gid) != (store.st_uid, store.st_gid):
            try:
                os.chown(path, store.st_uid, store.st_gid, follow_symlinks=False)
            except PermissionError:
                if own.st_uid != store.st_uid:
                    raise
                mode &= ~stat.S_IRWXG  # the owner is not in the store's group, and its own must not get those rights
        if stat.S_IMODE(own.st_mode) != mode and not stat.S_ISLNK(own.st_mode):
            path.chmod(mode)

    def _check_owner(self) -> None:
        """In a shared directory, anyone could have made a folder of this name."""
        if {self.path.parent.stat().st_uid, self.path.stat().st_uid} != {self._store.stat().st_uid}:
            raise PermissionError(f"{self.path} does not have the store's owner")


Parts = Folder | Memory


def new_name(kind: str) -> str:
    return f"{kind}-{secrets.token_hex(8)}"


def _mapped(path: Path) -> memoryview:
    with path.open("rb") as file:
        if not os.fstat(file.fileno()).st_size:
            raise Damaged(f"the file {path.name} is empty")
        return array_file.in_huge_pages(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
