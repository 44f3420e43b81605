"""Deleting items. With no rows to check or encode, it goes straight to the commit."""

from typing import Any, NamedTuple

import numpy as np

from hashdb.errors import InputError, Option
from hashdb.interrupts import landing
from hashdb.schema import Catalog
from hashdb.settings import METHODS, Missing
from hashdb.storage import catalog, entries, filters
from hashdb.storage.database import PendingCommit
from hashdb.storage.entries import Arrivals
from hashdb.storage.filters import Filter
from hashdb.storage.transaction import Transaction
from hashdb.write import label_weight
from hashdb.write.indexer import Indexer
from hashdb.write.tail import TailRows

#: A delete of fewer items does not look whether it has emptied a class, and leaves that to the next round.
LOOKS_FROM = 16


class Deleted(NamedTuple):
    items: int
    #: The codes would lead a search to a class that is gone, until a round forgets it.
    emptied_a_class: bool


def delete(indexer: Indexer, which: list[Any] | Filter, missing: Missing) -> Deleted:
    """`which` is ids, or a filter."""
    database, emptied = indexer.database, False
    with landing(), indexer.write_lock(small=True, open_once=True):
        stored = database.to_write()
        with database.read(users_sql=isinstance(which, Filter)) as db:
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
                before = _classes(this.db, stored, len(arrivals))
                remove(this, tail, stored, arrivals)
                emptied = before > _classes(this.db, stored, len(arrivals)) > 1
            label_weight.follow(indexer, stored)
    return Deleted(len(arrivals), emptied)


def remove(this: PendingCommit, tail: TailRows, stored: Catalog, arrivals: Arrivals) -> None:
    labelled = entries.delete(this.db, stored, arrivals, this.change)
    this.count(labelled=-labelled, departed=labelled)
    tail.delete(arrivals)


def _classes(db: Transaction, stored: Catalog, leaving: int) -> int:
    """How many are in use, where it could matter."""
    settings = stored.settings
    matters = leaving >= LOOKS_FROM and stored.rank in ("hamming", "soft") and settings.keep_features
    return len(catalog.label_counts(db)) if matters and settings.method == METHODS[0] else 0
