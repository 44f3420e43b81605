"""Deleting items. With no rows to check or encode, it goes straight to the commit."""

from typing import Any

import numpy as np

from hashdb.errors import InputError
from hashdb.landing import landing
from hashdb.storage import catalog, entries
from hashdb.storage.handle import Handle


def delete(handle: Handle, ids: list[Any]) -> int:
    with landing(), handle.write_lock():
        with handle.reading() as (db, stored):
            arrivals = entries.arrivals_of(db, stored.id_type, ids)
        if len(unknown := np.flatnonzero(arrivals == entries.ABSENT)):
            more = f" (or {len(unknown) - 1:,} of the others)" if len(unknown) > 1 else ""
            raise InputError(f"No item has the id {ids[unknown[0]]!r}{more}, so nothing was deleted.")
        if len(arrivals := np.unique(arrivals)):
            with handle.commit(stored) as db:
                entries.delete(db, stored.settings.bits, arrivals, catalog.add_commit(db))
    return len(arrivals)
