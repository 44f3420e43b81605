"""The steps that name items by id: deleting them, and fetching their thumbnails."""

from typing import Any

import numpy as np
import pyarrow as pa

from hashdb.checks import several
from hashdb.errors import InputError
from hashdb.schema import as_stored
from hashdb.storage import catalog, entries, features
from hashdb.storage.handle import Handle
from hashdb.storage.sqltext import Connection

ABSENT = -1


def delete(handle: Handle, ids: Any) -> int:
    given = several(ids)
    with handle.write_lock():
        with handle.reading() as connection:
            stored = catalog.load(connection)
            arrivals = _arrivals(connection, stored, given)
        if len(unknown := np.flatnonzero(arrivals == ABSENT)):
            more = f" (or {len(unknown) - 1:,} of the others)" if len(unknown) > 1 else ""
            raise InputError(f"No item has the id {given[unknown[0]]!r}{more}, so nothing was deleted.")
        arrivals = np.unique(arrivals)
        if len(arrivals):
            with handle.database.write() as connection:
                entries.delete(connection, stored.settings.bits, arrivals, catalog.count_change(connection))
    return len(arrivals)


def thumbnails(handle: Handle, ids: Any) -> list[bytes | None]:
    with handle.reading() as connection:
        stored = catalog.load(connection)
        arrivals = _arrivals(connection, stored, several(ids))
        found: list[bytes | None] = [None] * len(arrivals)
        for name, modality in stored.modalities.items():
            if modality.encoder and modality.encoder.content == "pictures":
                jpegs = features.thumbnails(connection, name, arrivals).to_pylist()
                found = [earlier or jpeg for earlier, jpeg in zip(found, jpegs, strict=True)]
        return found


def _arrivals(connection: Connection, stored: catalog.Catalog, given: list[Any]) -> entries.Arrivals:
    ids = pa.array(
        [as_stored(value, stored.id_type) for value in given],
        pa.string() if stored.id_type == "VARCHAR" else pa.int64(),
    )
    rows, found = entries.matching(connection, pa.table({"id": ids, "row": np.arange(len(given))}))
    arrivals = np.full(len(given), ABSENT)
    arrivals[rows] = found
    return arrivals
