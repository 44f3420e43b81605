"""Keeps a file open between calls, and lets go when another process asks for it or it has been idle.

A holder has a shared flock on the folder `STORE.held`. One who wants the file has a shared flock on `wanted` in there,
for as long as it waits. That needs no right to write, and both locks die with their processes.
"""

import atexit
import fcntl
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar
from weakref import WeakValueDictionary

from hashdb.storage.locks import POLL_SECONDS, Held, flocked, retry
from hashdb.storage.opening import OpenFile
from hashdb.storage.transaction import Connection, Transaction

T = TypeVar("T")

#: Longer saves more reopening, and keeps out for longer the programs that cannot ask, such as DuckDB's shell.
IDLE_SECONDS = 1.0
#: A call that must not wait for a long commit still waits this long for a holder to let go.
ANSWER_SECONDS = 2.0
#: A holder that has let go stays away this long at most, while those who asked get in.
YIELD_SECONDS = 0.25


class Hold:
    """One for each file in a process, since all its connections to that file share one DuckDB instance."""

    def __init__(self, path: Path) -> None:
        self._path, self._marker = path, path.with_name(f"{path.name}.held")
        self._changed = threading.Condition()
        self._opened: OpenFile | None = None
        self._closing = ExitStack()
        self._idle: list[Transaction] = []
        self._users, self._last_used, self._leaving = 0, 0.0, False
        #: This process's writers queue here, which is fairer and quicker than polling the write lock.
        self.writers = threading.Lock()
        #: By schema, whom to tell the stamps before and after the checkpoint on closing.
        self.closed: dict[str, Callable[[tuple[int, ...], tuple[int, ...]], None]] = {}

    @property
    def is_open(self) -> bool:
        return self._opened is not None

    @contextmanager
    def session(
        self,
        write: bool,
        open_file: Callable[[ExitStack], OpenFile] | None,
        prepare: Callable[[Connection], Transaction],
    ) -> Iterator[Transaction | None]:
        """On the held file. Gives None if that is not open, unless `open_file` is given and there can be a marker."""
        if (db := self._enter(write, open_file, prepare)) is None:
            yield None
            return
        sound = False
        try:
            yield db
            sound = True
        finally:
            if not sound:
                db.connection.close()  # which rolls back
            with self._changed:
                self._idle += [db] * sound
                self._users, self._last_used = self._users - 1, time.monotonic()
                self._changed.notify_all()

    def release(self) -> None:
        """Waits for the calls that are using the file."""
        with self._changed:
            self._leaving = self.is_open
            self._changed.wait_for(lambda: not self._users)
            self._close()

    def patiently(self, attempt: Callable[[], T], timeout: float, wait: bool) -> T:
        """Repeats `attempt` while it raises `Held`, and meanwhile asks any holder in another process to let go."""
        with ExitStack() as asking:
            asked = False

            def ask_if_refused() -> T:
                nonlocal asked
                try:
                    return attempt()
                except Held:
                    # The next holder may have made the marker anew.
                    unheard = not asked or _is_free(self._marker / "wanted")
                    if unheard and not self.is_open and not _is_free(self._marker):
                        with suppress(OSError):
                            asking.enter_context(flocked(self._marker / "wanted", fcntl.LOCK_SH))
                            asked = True
                    raise

            if not wait:
                with suppress(Held):
                    return ask_if_refused()
                timeout = min(timeout, ANSWER_SECONDS) * asked
            return retry(ask_if_refused, self._path, timeout)

    def let_askers_in(self) -> None:
        deadline = time.monotonic() + YIELD_SECONDS
        while not _is_free(self._marker / "wanted") and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)

    def _enter(
        self,
        write: bool,
        open_file: Callable[[ExitStack], OpenFile] | None,
        prepare: Callable[[Connection], Transaction],
    ) -> Transaction | None:
        with self._changed:
            self._changed.wait_for(lambda: not self._leaving)
            if (opened := self._opened) and ((write and not opened.writing) or not _is_at(self._path, opened)):
                self.release()
            if self._opened is None and not (open_file and os.access(self._path.parent, os.W_OK)):
                return None
            if self._opened is not None:
                db = self._idle.pop() if self._idle else prepare(self._opened.connection.cursor())
                self._users += 1
                return db
        assert open_file
        # Outside the lock, so that a call that would not wait for the file does not wait for this one.
        with ExitStack() as closing, ExitStack() as file:
            opened = open_file(file)  # before marking, or it would take its own mark for a holder's
            try:
                self._mark(closing)
            except OSError:
                return None
            closing.push(file.pop_all())
            db = prepare(opened.connection.cursor())
            with self._changed:
                if self._opened is None:
                    self._opened, self._closing, self._users = opened, closing.pop_all(), 1
                    threading.Thread(target=self._watch, args=[opened], name="hashdb hold", daemon=True).start()
                    return db
            db.connection.close()  # another reader was quicker
        return self._enter(write, open_file, prepare)

    def _mark(self, closing: ExitStack) -> None:
        for _ in range(3):  # another holder may be removing it
            with suppress(FileNotFoundError), ExitStack() as trying:
                self._marker.mkdir(exist_ok=True)
                descriptor = trying.enter_context(flocked(self._marker, fcntl.LOCK_SH))
                os.close(os.open("wanted", os.O_RDONLY | os.O_CREAT, 0o666, dir_fd=descriptor))
                closing.callback(self._unmark)
                closing.push(trying.pop_all())
                closing.callback(self.let_askers_in)
                return
        raise FileNotFoundError(self._marker)

    def _unmark(self) -> None:
        with suppress(OSError), flocked(self._marker, fcntl.LOCK_EX | fcntl.LOCK_NB):
            shutil.rmtree(self._marker)

    def _watch(self, opened: OpenFile) -> None:
        while self._opened is opened:
            time.sleep(POLL_SECONDS)
            idle = not self._users and time.monotonic() - self._last_used > IDLE_SECONDS
            if idle or not _is_free(self._marker / "wanted"):
                with self._changed:
                    if self._opened is opened:
                        self.release()

    def _close(self) -> None:
        try:
            while self._idle:
                self._idle.pop().connection.close()
            self._closing.close()
        finally:
            self._opened, self._leaving = None, False
            self._changed.notify_all()


_holds: WeakValueDictionary[Path, Hold] = WeakValueDictionary()


def hold_of(path: Path) -> Hold:
    return _holds.setdefault(path, Hold(path))


def _is_free(path: Path) -> bool:
    try:
        with flocked(path, fcntl.LOCK_EX | fcntl.LOCK_NB):
            return True
    except OSError as error:
        return not isinstance(error, BlockingIOError)


def _is_at(path: Path, opened: OpenFile) -> bool:
    """A file that has been replaced must not take another write."""
    with suppress(OSError):
        return os.path.samestat(path.stat(), opened.status)
    return False


def _release_idle() -> None:
    for hold in list(_holds.values()):
        with hold._changed:
            if not hold._users:
                hold.release()


def _forget() -> None:
    """A child must neither use its parent's instance nor close it."""
    for hold in list(_holds.values()):
        _inherited.append(dict(vars(hold)))
        vars(hold).update(vars(Hold(hold._path)), closed=hold.closed)


_inherited: list[object] = []
atexit.register(_release_idle)
os.register_at_fork(before=_release_idle, after_in_child=_forget)
