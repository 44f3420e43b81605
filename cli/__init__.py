"""The `hashdb` command: a thin layer over the public library."""

import gc

from . import admin_commands, search_commands, write_commands  # noqa: F401 - each adds its commands to `main`
from .options import OWN_PROCESS, main

__all__ = ["main", "run"]


def run() -> None:
    """The installed command. Most of a query's time is imports, which leave the garbage collector nothing to find."""
    gc.set_threshold(100_000)
    try:
        main(prog_name="hashdb", obj=OWN_PROCESS)
    finally:
        gc.freeze()
