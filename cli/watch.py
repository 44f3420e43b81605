"""`sync --watch`."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import click

import hashdb
from hashdb.errors import spelled

from .options import as_flag

LOOK_SECONDS = 1.0
#: A query can only be run to see whether it has changed. It waits this many times as long as that took.
REST = 5


def repeat(sync: Callable[[], object], files: list[Path]) -> None:
    """Until Ctrl-C: whenever the files have changed and then been left alone, or with none, all the time.

    Only the first sync's failure ends it, since a later one may have met a file that was half written.
    """
    with suppress(KeyboardInterrupt):
        synced, began, told = _state(files), time.monotonic(), ""
        sync()
        click.echo("Watching for changes, until Ctrl-C.", err=True)
        while True:
            rest, seen = 0 if files else REST * (time.monotonic() - began), _state(files)
            time.sleep(LOOK_SECONDS + rest)
            if files and (seen == synced or seen != _state(files)):
                continue
            began = time.monotonic()
            try:
                sync()
                synced, told = seen, ""
            except hashdb.Error as error:
                synced = synced if isinstance(error, hashdb.BusyError) else seen
                if told != (told := spelled(error.message, as_flag)):
                    click.echo(f"Error: {told}", err=True)


def _state(files: list[Path]) -> object:
    with suppress(OSError):
        every = sorted(inner for file in files for inner in (file, *file.rglob("*")))
        found = filter(Path.exists, every)  # a link may lead nowhere
        return [(file, (status := file.stat()).st_size, status.st_mtime_ns, status.st_ino) for file in found]
    return None
