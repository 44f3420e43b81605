"""A file's bytes as its reader needs them: not compressed, and for text in UTF-8."""

import bz2
import codecs
import gzip
import lzma
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO
from zipfile import ZipFile

import pyarrow as pa

from hashdb.errors import missing_extra
from hashdb.limits import MAX_EXPANSION, UNCHECKED_BYTES

BLOCK = 1 << 20
#: What Windows and its spreadsheets save. Among every encoding there is, a few accented words are mostly misjudged.
ENCODINGS = ("utf-16", "utf-32", "cp1252", "cp1250", "cp1251", "cp1253", "cp932", "gb18030", "cp949", "big5hkscs")
#: Below this, a word or two could be anything, and the commonest encoding is the better bet.
LEAST_CONFIDENCE = 0.03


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


def inner_name(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in COMPRESSED else path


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
def unpacked(path: Path, is_text: bool, notes: list[str]) -> Iterator[Path]:
    """The file itself if it will do, or else a temporary copy, since readers make several passes."""
    with ExitStack() as stack:

        def scratch() -> Path:
            return Path(stack.enter_context(TemporaryDirectory(prefix="hashdb-")), inner_name(path).name)

        plain = path
        if path.suffix.lower() in COMPRESSED:
            _expand(path, plain := scratch())
        if is_text and (foreign := _not_utf8(plain)):
            notes.append(f"{path} {_recode(plain, plain := scratch(), foreign)}")
        yield plain


def _expand(path: Path, target: Path) -> None:
    with path.open("rb") as file, COMPRESSED[path.suffix.lower()](file) as stream, target.open("wb") as copy:
        while block := stream.read(BLOCK):
            check_expansion(copy.tell() + len(block), file.tell())  # by what has been read, so that it stops early
            copy.write(block)


def _not_utf8(path: Path) -> bytes:
    """Empty if the file is UTF-8, and otherwise its first block that is not ASCII."""
    decoder, first = codecs.getincrementaldecoder("utf-8")(), b""
    with path.open("rb") as file:
        try:
            while block := file.read(BLOCK):
                first = first or (b"" if block.isascii() else block)
                decoder.decode(block)
            decoder.decode(b"", final=True)
        except UnicodeDecodeError:
            return first
    return b""


def _past_ascii(text: bytes) -> int:
    return len(text.translate(None, bytes(range(128))))


def _recode(path: Path, target: Path, block: bytes) -> str:
    """Gives the end of a note, which lets the user see whether the guess was right."""
    try:
        import chardet
    except ImportError as error:
        raise missing_extra("formats", f"{path.name} is not UTF-8. Reading it as it is", error) from error

    # Thousands of numbers would drown the few words that show the encoding.
    words = b" ".join(cell for cell in re.split(rb'[,;\t\r\n"]', block) if not cell.isascii())
    sample = block[:4096] if block.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else words
    if 2 * _past_ascii(sample.decode("utf-8", "ignore").encode()) > _past_ascii(sample):
        raise Unreadable("it is UTF-8 with some bytes that are not, as when two files are joined. Save it as UTF-8.")
    guess = chardet.detect(sample, include_encodings=ENCODINGS)
    encoding = (guess["confidence"] >= LEAST_CONFIDENCE and guess["encoding"]) or "Windows-1252"
    try:
        with path.open(encoding=encoding, newline="") as file, target.open("w", encoding="utf-8", newline="") as copy:
            shutil.copyfileobj(file, copy, BLOCK)
    except UnicodeError as error:
        raise Unreadable(f"it is neither UTF-8 nor, as it seemed, {encoding}. Save it as UTF-8.") from error
    start = sample.decode(encoding, "ignore")[:40]
    return f"is not UTF-8, and was read as {encoding}, which gives {start!r}. If that is wrong, save it as UTF-8."
