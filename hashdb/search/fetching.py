"""Items by their ids, and the columns that `get` and `search` return."""

from typing import Any

import numpy as np
import pyarrow as pa

from hashdb.arrays import to_lists
from hashdb.errors import InputError, Message, Option
from hashdb.index.index import Index
from hashdb.index.segment import Rows
from hashdb.schema import as_stored
from hashdb.search import kept
from hashdb.search.snapshot import Snapshot
from hashdb.settings import Missing
from hashdb.storage import features
from hashdb.storage.catalog import Catalog
from hashdb.storage.entries import Arrivals
from hashdb.storage.transaction import Transaction


def get(ids: list[Any], asked: list[Any], missing: Missing, snapshot: Snapshot, db: Transaction | None) -> pa.Table:
    stored, index = snapshot.catalog, snapshot.index
    names = ["id", *column_names(stored, index, asked)]
    rows, arrivals = np.array(find(stored, index, ids, missing), np.int64).reshape(-1, 2).T
    return pa.Table.from_arrays(columns(db, stored, index, names, rows, arrivals), names)


def find(stored: Catalog, index: Index, ids: list[Any], missing: Missing = "error") -> list[tuple[int, int]]:
    """The row and the arrival of each item."""
    found = [None if (own := as_stored(given, stored.id_type)) is None else index.find(own) for given in ids]
    if missing == "error" and None in found:
        raise InputError(f"No item has the id {ids[found.index(None)]!r}.")
    return [item for item in found if item]


def column_names(stored: Catalog, index: Index, asked: list[Any]) -> list[str]:
    """A name that is both a metadata column's and a modality's means the column."""
    if not asked:
        return []
    known: list[str] = index.schema.names[1:]
    by_lower = {name.lower(): [name] for name in (*stored.modalities, *known)}
    by_lower |= {"*": known, "query": [], "id": [], "distance": []}
    if unknown := [name for name in asked if str(name).lower() not in by_lower]:
        every = ", ".join(dict.fromkeys([*known, *stored.modalities]))
        raise InputError(f"There is no column {unknown[0]!r}. The extra columns are {every}.")
    names = list(dict.fromkeys(column for name in asked for column in by_lower[name.lower()]))
    if has_vectors(index, names):
        stored.require_features(Message("A modality in ", Option("columns")))
    return names


def has_vectors(index: Index, names: list[str]) -> bool:
    return any(index.schema.get_field_index(name) < 0 for name in names)


def columns(
    db: Transaction | None, stored: Catalog, index: Index, names: list[str], rows: Rows, arrivals: Arrivals
) -> list[pa.Array | pa.ChunkedArray]:
    if not has_vectors(index, names):
        return index.take(names, rows)
    return [
        _vectors(kept.opened(db), name, stored.modalities[name].width, arrivals)
        if has_vectors(index, [name])
        else index.take([name], rows)[0]
        for name in names
    ]


def _vectors(db: Transaction, modality: str, width: int, arrivals: Arrivals) -> pa.Array:
    having, vectors = features.vectors(db, modality, width, np.unique(arrivals))
    present = np.isin(arrivals, having)
    return to_lists(vectors[having.searchsorted(arrivals[present])], present)
