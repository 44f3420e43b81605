"""Ctrl-C. It stops DuckDB at once, but not a change that is committed, or its caller would make that again."""

import re
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field

from hashdb.report import log_notes


@dataclass(eq=False)
class Landing:
    committed: bool = False
    interrupted: bool = False
    #: What the user should know of the commit and of what followed it.
    notes: list[str] = field(default_factory=list)

    def hold(self, *_: object) -> None:
        """The first Ctrl-C lets the call tidy up. Another stops that too, unless the outcome is still unknown."""
        again, self.interrupted = self.interrupted, True
        if again and self.committed:
            raise KeyboardInterrupt


_current: ContextVar[Landing | None] = ContextVar("hashdb_landing", default=None)


@contextmanager
def landing(around_call: bool = False) -> Iterator[Landing]:
    """Goes around a whole change. From its commit on, Ctrl-C at most ends the block early, and becomes a note.

    One inside another is part of it. A front end's, `around_call` of the library's, tells the user itself.
    """
    outer = _current.get()
    this = outer or Landing()
    token = _current.set(this)
    try:
        yield this
    except KeyboardInterrupt:
        if not this.committed:
            raise
        this.interrupted = True
    finally:
        _current.reset(token)
        if this is not outer and signal.getsignal(signal.SIGINT) == this.hold:
            signal.signal(signal.SIGINT, signal.default_int_handler)
    if this.interrupted and this is not outer and not around_call:
        warn("Ctrl-C came too late to stop this change. It has landed, so do not repeat it.", this)


def warn(note: str, about: Landing | None = None) -> None:
    """Of something that went wrong after the commit. It is logged, and goes in the change's report if there is one."""
    log_notes([note])
    if this := about or _current.get():
        this.notes.append(note)


@contextmanager
def committing() -> Iterator[None]:
    """Goes around the step that makes a change last."""
    if this := _current.get():
        _handle(this.hold)
    yield
    if this:
        this.committed = True


@contextmanager
def interruptible(interrupt: Callable[[], None]) -> Iterator[None]:
    """On Ctrl-C, DuckDB 2.0 waits for its worker threads without telling them to stop. `interrupt` tells them."""

    def stop(*_: object) -> None:
        with suppress(Exception):  # the connection may be closed
            interrupt()
        raise KeyboardInterrupt

    handled = _handle(stop)
    try:
        yield
    finally:
        if handled:
            signal.signal(signal.SIGINT, signal.default_int_handler)


def _handle(handler: Callable[..., None]) -> bool:
    """An application's own handler is left in place."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    if free := in_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, handler)
    return free


def interrupted(error: BaseException | None) -> bool:
    """DuckDB drops the `KeyboardInterrupt`, in a query or in an Arrow reader that it calls, and keeps only words."""
    while error is not None:
        if re.search(r"^Query interrupted|Python exception.*KeyboardInterrupt", str(error), re.S):
            return True
        error = error.__cause__
    return False
