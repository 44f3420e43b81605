"""Ctrl-C while DuckDB is at work."""

import re
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import duckdb

from hashdb.storage.transaction import Connection


@contextmanager
def interruptible(connection: Connection) -> Iterator[Connection]:
    """On Ctrl-C, DuckDB 2.0 waits for its worker threads without telling them to stop. This tells them."""

    def stop(*_: object) -> None:
        with suppress(duckdb.ConnectionException):
            connection.interrupt()
        raise KeyboardInterrupt

    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield connection
        return
    signal.signal(signal.SIGINT, stop)
    try:
        yield connection
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def interrupted(error: BaseException | None) -> bool:
    """DuckDB reports Ctrl-C as an error of its own, or as the failure of the Arrow reader that it was calling."""
    while error is not None:
        if isinstance(error, RuntimeError | duckdb.Error) and re.search(
            r"^Query interrupted|Python exception.*KeyboardInterrupt", str(error), re.S
        ):
            return True
        error = error.__cause__
    return False
