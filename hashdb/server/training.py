"""A writable server trains on the rows that wait, whichever process added them."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from hashdb.errors import BusyError, Error
from hashdb.store import Store

LOOK_SECONDS = 1.0
#: Each training adds a version of about a megabyte. So the pause after one on few rows doubles, from the first of these
#: to the second, and many rows end it.
PAUSE_SECONDS = 2.0, 3600.0
MANY_ROWS = 1000

log = logging.getLogger("hashdb")


@contextmanager
def in_background(store: Store) -> Iterator[None]:
    stop = threading.Event()
    thread = threading.Thread(target=_train_when_due, args=(store, stop), name="hashdb training")
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def _train_when_due(store: Store, stop: threading.Event) -> None:
    pause, since = PAUSE_SECONDS[0], time.monotonic()
    while not stop.wait(LOOK_SECONDS):
        try:
            waiting, waited = store.searcher.catalog(wait=False).waiting, time.monotonic() - since
            if waiting and waited >= (pause if waiting < MANY_ROWS else PAUSE_SECONDS[0]):
                store.train()
                pause = PAUSE_SECONDS[0] if waiting >= MANY_ROWS else min(2 * pause, PAUSE_SECONDS[1])
                since = time.monotonic()
        except BusyError:
            pass
        except Error as error:
            log.warning("Training failed, and is tried again in a minute: %s", error)
            stop.wait(60)
