"""Stored items, read back in the form of checked batches."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from hashdb.arrays import to_lists, whole
from hashdb.io.batches import THUMBNAIL, VECTOR
from hashdb.schema import Catalog, Modality
from hashdb.storage import entries, features
from hashdb.storage.entries import Arrivals
from hashdb.storage.transaction import Transaction


def read(db: Transaction, stored: Catalog, arrivals: Arrivals, also: list[str]) -> pa.RecordBatch:
    """`arrivals` is sorted. `also` names further columns of `hashdb_entries`."""
    kept = stored.modalities if stored.settings.keep_features else {}
    batch = to_learn_from(db, kept, arrivals, *stored.metadata, *also)
    for name, modality in stored.modalities.items():
        if modality.has_pictures:
            batch = batch.append_column(THUMBNAIL + name, features.thumbnails(db, name, arrivals))
    return batch


def to_learn_from(
    db: Transaction, modalities: Mapping[str, Modality], arrivals: Arrivals, *also: str
) -> pa.RecordBatch:
    """The ids, the labels and these modalities' vectors."""
    table = entries.columns_at(db, ["id", "labels", *also], arrivals)
    columns = {name: whole(table[name]) for name in table.column_names}
    for name, modality in modalities.items():
        found, vectors = features.vectors(db, name, modality.width, arrivals)
        columns[VECTOR + name] = to_lists(vectors, np.isin(arrivals, found, assume_unique=True))
    return pa.record_batch(columns)
