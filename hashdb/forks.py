"""A forked child has its parent's locks and databases, but none of the threads that would release or close them."""

import gc
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar
from weakref import WeakSet

from hashdb.errors import StoreError

T = TypeVar("T")

#: A fork waits this long for calls to end, since the child cannot use a database that one of them had open.
WAIT_SECONDS = 1.0

#: No fork happens while a thread has this.
lock = threading.Lock()
#: Whether a fork is waiting for databases to be closed, and whether this process came of one.
pending = is_child = False

_locks: WeakSet[Any] = WeakSet([lock])
_resettable: WeakSet[Any] = WeakSet()
_kept: WeakSet[Any] = WeakSet()
#: The database of each call under way, and in a child, those that were in use at the fork.
_calls: dict[object, object] = {}
_torn: set[object] = set()
_was_collecting = True


def freed_in_child(lock: T) -> T:
    """For a `threading.Lock` or `RLock`. What it guards must be usable even if its holder stopped half way."""
    _locks.add(lock)
    return lock


def reset_in_child(shared: Any) -> None:
    """For an object whose `reset` forgets what other threads were doing with it."""
    _resettable.add(shared)


def kept_in_child(connection: T) -> T:
    """For a DuckDB connection, which the child must not free even by dropping its last reference."""
    _kept.add(connection)
    return connection


@contextmanager
def using(database: object, name: object) -> Iterator[None]:
    """Goes around each use of a database, which is named by its path or by its connection."""
    if database in _torn:
        raise inherited(name)
    _calls[call := object()] = database
    try:
        yield
    finally:
        _calls.pop(call, None)


def inherited(name: object) -> StoreError:
    return StoreError(
        f"This process was forked while its parent had {name} open, and DuckDB cannot go on from there. "
        'Start it with the "spawn" or "forkserver" method, or fork while the database is not in use.'
    )


def _before() -> None:
    global pending, _was_collecting
    lock.acquire()
    pending, _was_collecting, deadline = True, gc.isenabled(), time.monotonic() + WAIT_SECONDS
    while _calls and time.monotonic() < deadline:
        time.sleep(0.005)
    gc.disable()  # other libraries' hooks run in the child before `_in_child`


def _resume() -> None:
    global pending
    pending = False
    if _was_collecting:
        gc.enable()


def _in_parent() -> None:
    _resume()
    lock.release()


def _in_child() -> None:
    """Freeing a DuckDB instance checkpoints the parent's file, and then crashes in joining threads that are not here.

    The parent's garbage may hold one, so the collector is told to pass over all that the parent made.
    """
    global is_child
    cycle = list(_kept)
    cycle.append(cycle)
    gc.freeze()
    is_child = True
    _torn.update(_calls.values())
    _calls.clear()
    for shared in _resettable:
        shared.reset()
    for held in _locks:
        held._at_fork_reinit()  # as `logging` does; `release` would miss one that a thread had only just won
    _resume()


os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
