"""Similarity search inside a DuckDB file, for collections that keep growing and changing."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hashdb.errors import BusyError, Error, InputError, StoreError
from hashdb.report import Report

if TYPE_CHECKING:
    from hashdb.evaluation import evaluate
    from hashdb.search.in_sql import register
    from hashdb.store import Store, connect

__all__ = ["BusyError", "Error", "InputError", "Report", "Store", "StoreError", "connect", "evaluate", "register"]

#: Imported on first use, so that `hashdb --help` does not wait for DuckDB and Arrow.
_HOMES = {"Store": "store", "connect": "store", "evaluate": "evaluation", "register": "search.in_sql"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'hashdb' has no attribute {name!r}")
        return getattr(import_module(f"hashdb.{_HOMES[name]}"), name)
