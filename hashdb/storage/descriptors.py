"""This process's descriptors of a file, and DuckDB's locks on them, found without opening the file.

DuckDB takes POSIX locks, and closing any descriptor of a file drops all those that the process has on it.
"""

import fcntl
import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def of(file: os.stat_result) -> set[int]:
    """Under whichever path or link they were opened."""
    with suppress(OSError):
        return {number for number in map(int, os.listdir("/dev/fd")) if _leads_to(number, file)}  # noqa: PTH208
    return set()


def _leads_to(descriptor: int, file: os.stat_result) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), file)
    except OSError:
        return False


def locked(descriptors: set[int]) -> tuple[int, bool] | None:
    """The one through which this process has locked the whole file, and whether for writing. Only Linux tells."""
    for descriptor in descriptors:
        with suppress(OSError):
            facts = Path(f"/proc/self/fdinfo/{descriptor}").read_text()
            if lock := re.search(r"POSIX +ADVISORY +(READ|WRITE) .* 0 EOF", facts):
                return descriptor, lock[1] == "WRITE"
    return None


@contextmanager
def lock_kept(file: os.stat_result, descriptor: int, exclusive: bool) -> Iterator[None]:
    """Lets other descriptors of the file be closed, with no moment at which another process could take the lock.

    All but its first byte becomes a lock of the open file description, which no such close drops. DuckDB asks for
    the whole file, so either part keeps it out.
    """
    mode = (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB

    def set_rest(kind: int) -> None:
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", kind, os.SEEK_SET, 1, 0, 0))

    try:
        fcntl.lockf(descriptor, fcntl.LOCK_UN, 0, 1)
        set_rest(fcntl.F_WRLCK if exclusive else fcntl.F_RDLCK)
        yield
    finally:
        if _leads_to(descriptor, file):  # unless its owner has closed it meanwhile
            fcntl.lockf(descriptor, mode, 1)
            set_rest(fcntl.F_UNLCK)
            fcntl.lockf(descriptor, mode)
