"""The index folder, as `info` and `verify` see it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from hashdb.arrays import to_arrow
from hashdb.errors import Damaged, StoreError
from hashdb.index.columns import BATCH_ROWS
from hashdb.index.index import Index
from hashdb.index.snapshot import Snapshot
from hashdb.schema import Catalog
from hashdb.storage import changes
from hashdb.storage.transaction import Transaction, word_columns
from hashdb.write.indexer import Indexer


def describe(indexer: Indexer, db: Transaction, stored: Catalog) -> dict[str, Any]:
    size = indexer.folder.size() if indexer.folder else 0
    if not indexer.has_folder(stored):
        state = "in memory"
    elif (saved := indexer.mapped()) is None:
        state = "damaged" if size else "missing"
    elif saved.snapshot.catalog.commit == stored.commit:
        state = "current"
    else:
        state = "behind" if changes.follows(db, stored, saved.snapshot.catalog) else "out of date"
    return {"state": state, "bytes": size}


def check(indexer: Indexer, db: Transaction, stored: Catalog) -> None:
    """An index that does not open is never used, and needs no report. One that opens is read in full."""
    if not (indexer.folder and (found := Indexer(indexer.database).mapped())):  # afresh, with no page taken as checked
        return
    saved = found.snapshot
    try:
        for part in saved.manifest.parts():  # the tail was checked on opening
            part.verify()
        if saved.catalog.commit == stored.commit and not changes.same_items(db, stored, _items(saved)):
            raise Damaged("its items are not the store's")
    except Damaged as error:
        indexer.discard(saved)
        indexer.remove()
        done = "Delete that folder" if indexer.folder.size() else "It has been removed"
        raise StoreError(
            f"The store is sound, but its index in {indexer.folder.path} is damaged: {error}. {done}, and the next "
            "search will make it again."
        ) from error


def _items(snapshot: Snapshot) -> pa.RecordBatchReader:
    whole, words = snapshot.index.schema, word_columns(snapshot.catalog.settings.bits)
    schema = pa.schema([*whole, *(pa.field(name, pa.int64()) for name in ("arrival", *words))])

    def batches() -> Iterator[pa.RecordBatch]:
        for part in snapshot.index.segments:
            index, live = Index([part], whole), np.flatnonzero(part.is_allowed())
            for rows in np.split(live, range(BATCH_ROWS, len(live), BATCH_ROWS)):
                numbers = [part.keys["arrivals"][rows].astype(np.int64), *part.codes.of_rows(rows).view(np.int64).T]
                columns = [*index.take(whole.names, rows), *map(to_arrow, numbers)]
                yield from pa.Table.from_arrays(columns, schema=schema).to_batches()

    return pa.RecordBatchReader.from_batches(schema, batches())
