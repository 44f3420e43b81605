"""Stored items, read back in the form of checked batches."""

import numpy as np
import pyarrow as pa

from hashdb.arrays import to_lists, whole
from hashdb.io.batches import THUMBNAIL, VECTOR
from hashdb.storage import entries, features
from hashdb.storage.catalog import Catalog
from hashdb.storage.session import Session


def read(db: Session, stored: Catalog, arrivals: entries.Arrivals, also: list[str]) -> pa.RecordBatch:
    """`arrivals` is sorted. `also` names further columns of `hashdb_entries`."""
    table = entries.columns_at(db, ["id", "labels", *stored.metadata, *also], arrivals)
    columns = {name: whole(table[name]) for name in table.column_names}
    for name, modality in stored.modalities.items():
        if stored.settings.keep_features:
            found, vectors = features.vectors(db, name, modality.width, arrivals)
            columns[VECTOR + name] = to_lists(vectors, np.isin(arrivals, found, assume_unique=True))
        if modality.has_pictures:
            columns[THUMBNAIL + name] = features.thumbnails(db, name, arrivals)
    return pa.record_batch(columns)
