"""Who may use a store's file, and when. DuckDB's own lock admits many readers or one writer, and never waits.

Three locks are added to it. Each dies with its process, and a reader needs no right to write.

- The turn, `STORE.staging/owner`. Writers queue for it, and prepare their change in that folder. A holder
  keeps it between its writes.
- The gate, `STORE.staging/gate`. A writer that is ready closes it, so that a stream of readers cannot keep it out.
- The hold. A process that keeps the file open between calls has a shared lock on the folder `STORE.held`. It lets go
  when another, which wants the file, has a shared lock on `wanted` in there.
"""

import fcntl
import logging
import os
import shutil
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from hashdb.errors import BusyError
from hashdb.forks import reset_in_child

T = TypeVar("T")
log = logging.getLogger("hashdb")

POLL_SECONDS = 0.005
#: Waits shorter than this are routine, and pass without a word.
QUIET_SECONDS = 0.5
#: A call that must not wait for a long commit still waits this long for a holder to let go.
ANSWER_SECONDS = 2.0
#: A holder that has let go stays away this long at most, while those who asked get in.
YIELD_SECONDS = 0.25

#: `struct flock`: kind, whence, start, length and process.
_FLOCK = struct.Struct("hhqqi4x")
_flocked: set[int] = set()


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


@contextmanager
def try_lock(path: Path, holder: str = "another process") -> Iterator[None]:
    """An exclusive lock on a folder or a file that exists. Raises `Held` with `holder`, and does not wait."""
    with ExitStack() as held:
        try:
            held.enter_context(_flock(path, fcntl.LOCK_EX | fcntl.LOCK_NB))
        except BlockingIOError:
            raise Held(holder) from None
        yield


def is_locked(path: Path, shared: bool = False) -> bool:
    """Whether there is an exclusive lock, or if `shared`, any. Asking takes one itself, for an instant."""
    try:
        with _flock(path, (fcntl.LOCK_EX if shared else fcntl.LOCK_SH) | fcntl.LOCK_NB):
            return False
    except OSError as error:
        return isinstance(error, BlockingIOError)


@contextmanager
def _flock(path: Path, how: int, flags: int = os.O_RDONLY) -> Iterator[int]:
    """For the locks that `filelock` lacks: a shared one, one on a folder, and one that needs no right to write."""
    _flocked.add(descriptor := os.open(path, flags, 0o666))
    try:
        fcntl.flock(descriptor, how)
        yield descriptor
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough while a child has a copy
        _flocked.discard(descriptor)
        os.close(descriptor)


def _leave_to_parent() -> None:
    """A child's copies would keep the locks of a parent that was killed. Their numbers stay valid, to be closed."""
    while _flocked:
        os.dup2(nothing := os.open(os.devnull, os.O_RDONLY), _flocked.pop(), inheritable=False)
        os.close(nothing)


os.register_at_fork(after_in_child=_leave_to_parent)


class StoreLocks:
    """The turn, the gate and the hold of one file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        # A new store is drafted in here, and DuckDB cannot write a file whose folder has a ? in its name.
        self.staging = path.with_name(path.name.replace("?", "%3F") + ".staging")
        self._owner, self._gate = self.staging / "owner", self.staging / "gate"
        self._marker = path.with_name(f"{path.name}.held")
        self._wanted = self._marker / "wanted"
        self.reset()
        reset_in_child(self)

    def reset(self) -> None:
        #: This process's writers queue here, which is fairer and quicker than polling for the turn.
        self._writers = threading.Lock()
        #: The process has the turn for as long as a writer or a hold keeps it, since taking it costs a millisecond.
        self._turn, self._keepers, self._keeping = ExitStack(), set[ExitStack](), threading.Lock()
        self._marked = False

    @contextmanager
    def turn(self, timeout: float) -> Iterator[Path]:
        """Keeps other writers out, but not readers. Gives a folder for work in progress."""
        if not self._writers.acquire(timeout=min(timeout, threading.TIMEOUT_MAX)):
            raise BusyError(f"Gave up after {timeout:g} s: {self._path} is being written by another thread.")
        with ExitStack() as writing:
            writing.callback(self._writers.release)
            self._let_askers_in()
            self.patiently(partial(self._keep_turn, writing), timeout)
            writing.callback(self._clear_staging, os.getpid())
            yield self.staging

    def _keep_turn(self, keeper: ExitStack) -> None:
        with self._keeping:
            if not self._keepers:
                self._turn = self._take_turn()
            self._keepers.add(keeper)
            keeper.callback(self._leave_turn, keeper)

    def _leave_turn(self, keeper: ExitStack) -> None:
        with self._keeping:
            self._keepers.discard(keeper)
            if not self._keepers:
                self._turn.close()

    def _take_turn(self) -> ExitStack:
        from filelock import FileLock, Timeout  # which takes longer to import than a search takes

        with suppress(FileExistsError):
            self.staging.mkdir()
        with ExitStack() as turn:
            try:
                turn.enter_context(FileLock(self._owner, blocking=False, thread_local=False, fallback_to_soft=False))
            except (Timeout, FileNotFoundError, PermissionError):  # the folder may be just gone, or be another user's
                raise Held(self._writer()) from None
            turn.callback(self._remove_staging)
            self._clear_staging(os.getpid())  # of what a killed writer left
            with self._owner.open("r+b", buffering=0) as owner:
                owner.truncate(owner.write(os.fsencode(f"{Path(sys.argv[0]).name or 'python'} (PID {os.getpid()})")))
            return turn.pop_all()

    def _clear_staging(self, process: int) -> None:
        """Not by a child that was forked during its parent's turn. The next writer may begin once `owner` is gone."""
        with suppress(OSError):
            for entry in set(self.staging.iterdir()) - {self._owner} if process == os.getpid() else ():
                if entry.is_dir():
                    shutil.rmtree(entry, ignore_errors=True)
                else:
                    entry.unlink()

    def _remove_staging(self) -> None:
        with suppress(OSError):
            self._owner.unlink()
            self.staging.rmdir()

    def _writer(self) -> str:
        with suppress(OSError):
            return self._owner.read_text() or "another writer"
        return "another writer"

    def gate_closed(self) -> AbstractContextManager[object]:
        """Only for the writer whose turn it is."""
        return _flock(self._gate, fcntl.LOCK_EX, os.O_WRONLY | os.O_CREAT)

    def pass_gate(self) -> None:
        if is_locked(self._gate):
            raise Held(self._writer())

    def mark_held(self, marker: ExitStack, write: bool) -> bool:
        """Tells other processes that they can ask for the file. Without a marker, as in a read-only folder, no hold."""
        for _ in range(3):  # another holder may be removing it
            with suppress(OSError), ExitStack() as trying:
                self._marker.mkdir(exist_ok=True)
                trying.callback(self._unmark)
                descriptor = trying.enter_context(_flock(self._marker, fcntl.LOCK_SH))
                os.close(os.open(self._wanted.name, os.O_RDONLY | os.O_CREAT, 0o666, dir_fd=descriptor))
                trying.callback(self._let_askers_in)
                marker.push(trying.pop_all())
                self._marked = True
                if write:
                    self._keep_turn(marker)
                return True
        return False

    def _unmark(self) -> None:
        self._marked = False
        with suppress(OSError, Held), try_lock(self._marker):
            shutil.rmtree(self._marker)

    def is_wanted(self) -> bool:
        return is_locked(self._wanted, shared=True)

    def patiently(self, attempt: Callable[[], T], timeout: float, wait: bool = True) -> T:
        """Repeats `attempt` while it raises `Held`, and meanwhile asks any holder in another process to let go."""
        asked = False

        def ask_if_refused() -> T:
            nonlocal asked
            try:
                return attempt()
            except Held:
                if not self._marked and is_locked(self._marker, shared=True):
                    with suppress(OSError), asking.pop_all():  # anew, since the next holder makes the marker anew
                        asking.enter_context(_flock(self._wanted, fcntl.LOCK_SH))
                        asked = True
                raise

        with ExitStack() as asking:
            if not wait:
                with suppress(Held):
                    return ask_if_refused()
                timeout = min(timeout, ANSWER_SECONDS) * asked
            return retry(ask_if_refused, self._path, timeout)

    def _let_askers_in(self) -> None:
        deadline = time.monotonic() + YIELD_SECONDS
        while self.is_wanted() and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)


class PosixLock(NamedTuple):
    """DuckDB's kind of lock. Closing any descriptor of a file drops all those that the process has on it."""

    #: One of this process's descriptors of the file.
    descriptor: int
    exclusive: bool
    process: int


def descriptors_of(file: os.stat_result) -> set[int]:
    """This process's, under whichever path or link they were opened. They are found without opening the file."""
    with suppress(OSError):
        return {number for number in map(int, os.listdir("/dev/fd")) if _leads_to(number, file)}  # noqa: PTH208
    return set()


def _leads_to(descriptor: int, file: os.stat_result) -> bool:
    with suppress(OSError):
        return os.path.samestat(os.fstat(descriptor), file)
    return False


def first_lock(descriptors: set[int]) -> PosixLock | None:
    """Of any process, this one included, which only Linux tells."""
    if descriptors and sys.platform == "linux":
        with suppress(OSError):
            descriptor = max(descriptors, key=lambda number: fcntl.fcntl(number, fcntl.F_GETFL) & os.O_RDWR)
            answer = fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0))
            kind, *_, process = _FLOCK.unpack(answer)
            return None if kind == fcntl.F_UNLCK else PosixLock(descriptor, kind == fcntl.F_WRLCK, process)
    return None


@contextmanager
def guarded(file: os.stat_result, lock: PosixLock) -> Iterator[None]:
    """Lets other descriptors of the file be closed, with no moment at which another process could take the lock.

    All but its first byte becomes a lock of the open file description, which no such close drops. DuckDB asks for
    the whole file, so either part keeps it out.
    """
    descriptor, mode = lock.descriptor, (fcntl.LOCK_EX if lock.exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB

    def set_rest(kind: int) -> None:
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, 1, 0, 0))

    try:
        fcntl.lockf(descriptor, fcntl.LOCK_UN, 0, 1)
        set_rest(fcntl.F_WRLCK if lock.exclusive else fcntl.F_RDLCK)
        yield
    finally:
        if _leads_to(descriptor, file):  # unless its owner has closed it meanwhile
            fcntl.lockf(descriptor, mode, 1)
            set_rest(fcntl.F_UNLCK)
            fcntl.lockf(descriptor, mode)
