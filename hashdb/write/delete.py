"""Deleting items. With no rows to check or encode, it goes straight to the commit."""

from typing import Any

import numpy as np

from hashdb.errors import InputError, Option
from hashdb.interrupts import landing
from hashdb.settings import Missing
from hashdb.storage import entries, filters
from hashdb.storage.database import Database
from hashdb.storage.filters import Filter
from hashdb.write.indexer import Indexer


def delete(database: Database, indexer: Indexer, which: list[Any] | Filter, missing: Missing) -> int:
    """`which` is ids, or a filter."""
    with landing(), indexer.write_lock(small=True, open_once=True):
        stored = database.to_write()
        with database.read() as db:
            if stored is None:
                raise database.missing(db)
            if isinstance(which, Filter):
                arrivals = np.flatnonzero(filters.passing(db, stored, which))
            else:
                arrivals = entries.arrivals_of(db, stored.id_type, which)
        if len(unknown := np.flatnonzero(arrivals == entries.ABSENT)) and missing == "error":
            more = f" (or {len(unknown) - 1:,} of the others)" if len(unknown) > 1 else ""
            problem = f"No item has the id {which[unknown[0]]!r}{more}, so nothing was deleted."
            raise InputError(f"{problem} To pass over it, give ", Option("missing", "skip"), ".")
        if len(arrivals := np.setdiff1d(arrivals, [entries.ABSENT])):
            with indexer.publishing(stored) as tail, database.commit(stored) as this:
                entries.delete(this.db, stored.settings.bits, arrivals, this.change)
                tail.delete(arrivals)
    return len(arrivals)
