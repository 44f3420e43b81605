"""A file's bytes as its reader needs them: not compressed, and for text in UTF-8."""

import bz2
import codecs
import gzip
import lzma
import re
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any, BinaryIO
from zipfile import ZipFile

import pyarrow as pa

from hashdb.errors import InputError, Option
from hashdb.limits import MAX_EXPANSION, UNCHECKED_BYTES

BLOCK = 1 << 20


class Unreadable(Exception):
    """The parts of a message about a file. Whoever knows the user's name for the file turns it into an error."""


def _only_member(file: BinaryIO) -> Any:
    archive = ZipFile(file)
    members = [name for name in archive.namelist() if not (name.endswith("/") or name.startswith("__MACOSX/"))]
    if len(members) != 1:
        raise Unreadable(f"the archive holds {len(members)} files, and only one can be read. Unpack it.")
    try:
        return archive.open(members[0])
    except RuntimeError as error:  # a password, or a method that Python lacks
        raise Unreadable(f"{error}. Unpack it.") from error


COMPRESSED: dict[str, Any] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda file: pa.CompressedInputStream(file, "zstd"),
    ".zip": _only_member,
}


def check_expansion(expanded: int, packed: int) -> None:
    if expanded > max(UNCHECKED_BYTES, MAX_EXPANSION * packed):
        raise Unreadable(
            f"it expands to more than {MAX_EXPANSION} times its size, which is the limit. "
            "If that is as it should be, save it uncompressed."
        )


def check_archive(archive: ZipFile) -> None:
    members = archive.infolist()
    check_expansion(sum(member.file_size for member in members), sum(member.compress_size for member in members))


@contextmanager
def scratch(name: str) -> Iterator[Path]:
    """For a temporary file of this name."""
    with TemporaryDirectory(prefix="hashdb-") as folder:
        yield Path(folder, name)


@contextmanager
def unpacked(path: Path, encoding: str | None) -> Iterator[Path]:
    """The file itself if it will do, or else a temporary copy, since readers make several passes.

    `encoding` is None for a file that is not text.
    """
    with ExitStack() as stack:
        if path.suffix.lower() in COMPRESSED:
            _expand(path, path := stack.enter_context(scratch(path.stem)))
        if encoding is not None:
            with path.open("rb") as file:
                if _codec(encoding) == "utf-8-sig":
                    deque(decoded(file, encoding), maxlen=0)  # checked, and not copied
                else:
                    with (path := stack.enter_context(scratch(path.name))).open("wb") as copy:
                        copy.writelines(map(str.encode, decoded(file, encoding)))
        yield path


def _expand(path: Path, target: Path) -> None:
    with path.open("rb") as file, COMPRESSED[path.suffix.lower()](file) as stream, target.open("wb") as copy:
        while block := stream.read(BLOCK):
            check_expansion(copy.tell() + len(block), file.tell())  # by what has been read, so that it stops early
            copy.write(block)


def decoded(file: IO[bytes], encoding: str) -> Iterator[str]:
    """The one place where bytes become text."""
    line = 1
    try:
        for text in codecs.iterdecode(iter(partial(file.read, BLOCK), b""), _codec(encoding)):
            # UTF-16 without a byte order mark can be valid UTF-8, with a NUL beside each delimiter and line break.
            if line == 1 and re.match(r"[^\0\n]*+\n?\0", text):
                raise _not_in(encoding, "its first line has NUL bytes", "utf-16-le")
            line += text.count("\n")
            yield text
    except UnicodeDecodeError as error:
        line += error.object.count(b"\n", 0, error.start)
        raise _not_in(encoding, f"line {line:,} has the byte {error.object[error.start]:#04x}", "utf-16") from None
    except UnicodeError as error:  # before Python 3.13, for UTF-16 that lacks its mark
        raise _not_in(encoding, str(error), "utf-16-le") from None


def _codec(encoding: str) -> str:
    try:
        "".encode(encoding)  # which, unlike a lookup, refuses codecs that are not for text
    except (LookupError, TypeError, ValueError):
        raise InputError(Option("encoding"), f" must name a text encoding, such as cp1252, not {encoding!r}.") from None
    return "utf-8-sig" if (name := codecs.lookup(encoding).name) == "utf-8" else name


def _not_in(encoding: str, sign: str, wide: str) -> Unreadable:
    return Unreadable(
        f"it is not {encoding} text: {sign}. Save it as UTF-8, or name its encoding, as in ",
        Option("encoding", "cp1252"),
        " for a Western European spreadsheet's CSV or ",
        Option("encoding", wide),
        " for Windows' Unicode text.",
    )
