"""The locks hashdb adds to DuckDB's, which never waits.

Writers queue on the folder `STORE.staging`, and prepare their change in it. One that is ready to commit closes the
gate in that folder, so that a stream of readers cannot keep it out. Both die with the process that holds them.
"""

import fcntl
import logging
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from hashdb.errors import BusyError

T = TypeVar("T")
log = logging.getLogger("hashdb")

POLL_SECONDS = 0.005
#: Waits shorter than this are routine, and pass without a word.
QUIET_SECONDS = 0.5


class Held(Exception):
    """A lock is taken. The message says by whom."""


def retry(attempt: Callable[[], T], store: Path | str, timeout: float) -> T:
    """Repeats `attempt` while it raises `Held`."""
    start, noted = time.monotonic(), False
    while True:
        try:
            return attempt()
        except Held as holder:
            waited = time.monotonic() - start
            if waited >= timeout:
                raise BusyError(
                    f"Gave up after {timeout:g} s: {store} is in use by {holder}. Try again, or raise the timeout."
                ) from None
            if waited >= QUIET_SECONDS and not noted:
                log.warning("Waiting up to %g s for %s, which is in use by %s.", timeout, store, holder)
                noted = True
            time.sleep(POLL_SECONDS + min(waited, 1) / 20)


_descriptors: set[int] = set()


@contextmanager
def flocked(path: Path, how: int, flags: int = os.O_RDONLY) -> Iterator[int]:
    _descriptors.add(descriptor := os.open(path, flags, 0o666))
    try:
        fcntl.flock(descriptor, how)
        yield descriptor
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough while a child has a copy
        _descriptors.discard(descriptor)
        os.close(descriptor)


@contextmanager
def try_lock(path: Path, holder: str = "another process") -> Iterator[None]:
    """An exclusive lock on a folder or a file that exists. Raises `Held` with `holder`, and does not wait."""
    with ExitStack() as held:
        try:
            held.enter_context(flocked(path, fcntl.LOCK_EX | fcntl.LOCK_NB))
        except BlockingIOError:
            raise Held(holder) from None
        yield


def is_locked(path: Path) -> bool:
    """Whether there is an exclusive lock. Asking takes a shared one for an instant, which can refuse a `try_lock`."""
    try:
        with flocked(path, fcntl.LOCK_SH | fcntl.LOCK_NB):
            return False
    except OSError as error:
        return isinstance(error, BlockingIOError)


def _leave_to_parent() -> None:
    """A child's copies would keep the locks of a parent that was killed. Their numbers stay valid, to be closed."""
    while _descriptors:
        os.dup2(nothing := os.open(os.devnull, os.O_RDONLY), _descriptors.pop(), inheritable=False)
        os.close(nothing)


os.register_at_fork(after_in_child=_leave_to_parent)


class Locks:
    def __init__(self, store: Path) -> None:
        self.store = store
        # A new store is drafted in here, and DuckDB cannot write a file whose folder has a ? in its name.
        self.folder = store.with_name(store.name.replace("?", "%3F") + ".staging")
        self._gate = self.folder / "gate"

    @contextmanager
    def staging(self, patiently: Callable[[Callable[[], ExitStack]], ExitStack]) -> Iterator[Path]:
        """Waits for this writer's turn, and gives it an empty folder."""
        work, owner = self.folder / "work", os.getpid()
        with patiently(self._take_folder):
            try:
                shutil.rmtree(work, ignore_errors=True)  # left by a writer that was killed
                work.mkdir()
                (self.folder / "owner").write_text(f"{Path(sys.argv[0]).name or 'python'} (PID {owner})")
                yield work
            finally:
                if os.getpid() == owner:
                    shutil.rmtree(self.folder, ignore_errors=True)

    @contextmanager
    def gate_closed(self) -> Iterator[None]:
        """Only for the writer that holds `staging`."""
        with flocked(self._gate, fcntl.LOCK_EX, os.O_WRONLY | os.O_CREAT):
            yield

    def pass_gate(self) -> None:
        try:
            with suppress(FileNotFoundError, PermissionError), flocked(self._gate, fcntl.LOCK_SH | fcntl.LOCK_NB):
                pass
        except BlockingIOError:
            raise Held(self._owner()) from None

    def _take_folder(self) -> ExitStack:
        with suppress(FileExistsError):
            self.folder.mkdir()
        with suppress(BlockingIOError, FileNotFoundError), ExitStack() as held:
            descriptor = held.enter_context(flocked(self.folder, fcntl.LOCK_EX | fcntl.LOCK_NB))
            # The last holder removes the folder, so the one just locked may no longer be the one at this path.
            if os.path.samestat(os.fstat(descriptor), self.folder.stat()):
                return held.pop_all()
        raise Held(self._owner())

    def _owner(self) -> str:
        with suppress(OSError):
            if owner := (self.folder / "owner").read_text():
                return owner
        return "another writer"
