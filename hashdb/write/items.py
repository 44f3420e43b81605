"""Stored items, read back in the form of checked batches."""

from collections.abc import Iterator, Mapping
from itertools import islice

import numpy as np
import pyarrow as pa

from hashdb.arrays import to_lists, to_matrix, whole
from hashdb.io.batches import ORIGINAL, THUMBNAIL, VECTOR, metadata_names
from hashdb.io.spool import Spool
from hashdb.schema import Catalog, Modality
from hashdb.storage import entries, features
from hashdb.storage.entries import Arrivals
from hashdb.storage.transaction import Transaction
from hashdb.write.originals import SAMPLE_ROWS, Sample
from hashdb.write.state import StoreState


def read(
    db: Transaction, stored: Catalog, arrivals: Arrivals, also: list[str], unread: Mapping[str, Arrivals] = {}
) -> pa.RecordBatch:
    """`arrivals` is sorted. `also` names further columns of `hashdb_entries`. `unread` vectors are left null."""
    kept = stored.modalities if stored.settings.keep_features else {}
    batch = to_learn_from(db, kept, arrivals, *stored.metadata, *also, unread=unread)
    for name, modality in stored.modalities.items():
        if modality.has_pictures:
            jpeg, *original = map(whole, features.pictures(db, name, arrivals).columns[1:])
            batch = batch.append_column(THUMBNAIL + name, jpeg)
            batch = batch.append_column(ORIGINAL + name, pa.StructArray.from_arrays(original, ["path", "fingerprint"]))
    return batch


def to_learn_from(
    db: Transaction,
    modalities: Mapping[str, Modality],
    arrivals: Arrivals,
    *also: str,
    unread: Mapping[str, Arrivals] = {},
) -> pa.RecordBatch:
    """The ids, the labels and these modalities' vectors."""
    table = entries.columns_at(db, ["id", "labels", *also], arrivals)
    columns = {name: whole(table[name]) for name in table.column_names}
    for name, modality in modalities.items():
        wanted = np.setdiff1d(arrivals, unread[name]) if name in unread else arrivals
        found, vectors = features.vectors(db, name, modality.width, wanted)
        columns[VECTOR + name] = to_lists(vectors, np.isin(arrivals, found, assume_unique=True))
    return pa.record_batch(columns)


def samples(state: StoreState | None, spool: Spool, modality: str) -> Iterator[Sample]:
    """Some rows that have a vector of this modality: the store's, and then the chunk's."""
    if state and state.stored and state.settings.keep_features and modality in state.stored.modalities:
        with state.reading() as db:
            arrivals = features.some(db, modality, SAMPLE_ROWS)
            rows = to_learn_from(db, {modality: state.stored.modalities[modality]}, arrivals, *state.stored.metadata)
        yield from _spaced(rows, VECTOR + modality)
    if (column := VECTOR + modality) in spool.schema.names:
        for rows in islice(spool.batches([column, *metadata_names(spool.schema)]), 1):
            yield from _spaced(rows, column)


def _spaced(rows: pa.RecordBatch, column: str) -> Iterator[Sample]:
    if len(having := rows.filter(rows[column].is_valid())):
        some = having.take(np.unique(np.linspace(0, len(having) - 1, SAMPLE_ROWS).astype(int)))
        vectors = to_matrix(some[column], len(some[column][0]))
        yield Sample(vectors, pa.table(some.select(metadata_names(some.schema))))
