"""The server's process: its socket, uvicorn on it, and a writable server's training."""

import logging
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import uvicorn
from fastapi import FastAPI

from hashdb.errors import BusyError, Error, InputError
from hashdb.store import Store
from hashdb.write import live_rows

LOOK_SECONDS = 1.0
#: Each training adds a version of about a megabyte. So the pause after one on few rows doubles, from the first of these
#: to the second, and many rows end it.
PAUSE_SECONDS = 2.0, 3600.0
MANY_ROWS = 1000

log = logging.getLogger("hashdb")


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port.") from error
    # Connections inherit this. Without it, an answer's body waits about 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url(listener: socket.socket) -> str:
    address, port = listener.getsockname()[:2]
    return f"http://[{address}]:{port}/" if ":" in address else f"http://{address}:{port}/"


def run(app: FastAPI, listener: socket.socket) -> None:
    """Until Ctrl-C or SIGTERM. Requests under way are finished first."""
    # Once it has stopped, uvicorn raises the signal again, which by default would end the process with the store open.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none")).run([listener])


@contextmanager
def training(store: Store) -> Iterator[None]:
    """In the background, on the rows that wait, whichever process added them."""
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
            stored, waited = store.searcher.catalog(wait=False), time.monotonic() - since
            waiting = stored.waiting or live_rows.is_due(stored) * (stored.counts.departed - stored.counts.forgotten)
            if waiting and waited >= (pause if waiting < MANY_ROWS else PAUSE_SECONDS[0]):
                store.train()
                pause = PAUSE_SECONDS[0] if waiting >= MANY_ROWS else min(2 * pause, PAUSE_SECONDS[1])
                since = time.monotonic()
        except BusyError:
            pass
        except Error as error:
            log.warning("Training failed, and is tried again in a minute: %s", error)
            stop.wait(60)
