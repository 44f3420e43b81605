"""The server's process: its socket, uvicorn on it, and a writable server's training."""

import logging
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

import uvicorn

from hashdb.errors import BusyError, Error, InputError
from hashdb.server import app
from hashdb.server.access import Access
from hashdb.store import Store
from hashdb.write import live_rows

LOOK_SECONDS = 1.0
#: Each training adds a version of about a megabyte. So the pause after one on few rows doubles, from the first of these
#: to the second, and many rows end it.
PAUSE_SECONDS = 2.0, 3600.0
MANY_ROWS = 1000

log = logging.getLogger("hashdb")


def serve(store: Store, access: Access, writable: bool, host: str, port: int, tell: Callable[[str], None]) -> None:
    """Until Ctrl-C or SIGTERM. Requests under way are finished first. `tell` is given the URL."""
    with suppress(KeyboardInterrupt), _listen(host, port) as listener, ExitStack() as training:
        # Once it has stopped, uvicorn raises the signal again, which by default would leave the store open.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        config = uvicorn.Config(app.create(store, access, writable), log_level="warning", ws="none")
        if writable:
            stop = threading.Event()
            thread = threading.Thread(target=_train_when_due, args=(store, stop), name="hashdb training")
            training.callback(thread.join)
            training.callback(stop.set)
            thread.start()
        address, port = listener.getsockname()[:2]
        tell(f"http://[{address}]:{port}/" if ":" in address else f"http://{address}:{port}/")
        uvicorn.Server(config).run([listener])


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port.") from error
    # Connections inherit this. Without it, an answer's body waits about 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _train_when_due(store: Store, stop: threading.Event) -> None:
    """On the rows that wait, whichever process added them."""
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
