"""A forked child has its parent's locks, but none of the threads that would release them."""

import os
from typing import Any, TypeVar
from weakref import WeakSet

Lock = TypeVar("Lock")

_locks: WeakSet[Any] = WeakSet()
_resettable: WeakSet[Any] = WeakSet()


def freed_in_child(lock: Lock) -> Lock:
    """For a `threading.Lock` or `RLock`. What it guards must be usable even if its holder stopped half way."""
    _locks.add(lock)
    return lock


def reset_in_child(shared: Any) -> None:
    """For an object whose `reset` forgets what other threads were doing with it."""
    _resettable.add(shared)


def _free_all() -> None:
    for shared in _resettable:
        shared.reset()
    for lock in _locks:
        lock._at_fork_reinit()  # as `logging` does; `release` would miss one that a thread had only just won


os.register_at_fork(after_in_child=_free_all)
