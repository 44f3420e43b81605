"""Kept features and thumbnails."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hashdb.arrays import to_matrix, to_numpy
from hashdb.schema import Catalog
from hashdb.storage import history
from hashdb.storage.entries import LISTED_ARRIVALS, Arrivals, arrivals_of, select
from hashdb.storage.transaction import Transaction, listed, literal

#: A pass over kept vectors reads about this many values at a time. More take more memory, and fewer more queries.
BATCH_VALUES = 2**22


def _of_modality(db: Transaction, table: str, column: str, modality: str, arrivals: Arrivals) -> pa.Table:
    source = f"(FROM {table} WHERE modality = {literal(modality)})"
    return select(db, source, column, arrivals).sort_by("arrival")


def vectors(db: Transaction, modality: str, width: int, arrivals: Arrivals) -> tuple[Arrivals, NDArray[np.float32]]:
    """Those of `arrivals` that have a kept vector of this modality, sorted, and their vectors."""
    rows = _of_modality(db, history.vectors(db), "vector", modality, arrivals)
    if not len(rows):
        return np.empty(0, np.int64), np.empty((0, width), np.float32)
    return to_numpy(rows["arrival"], np.int64), to_matrix(rows["vector"], width)


def having(db: Transaction, modality: str, arrivals: Arrivals) -> Arrivals:
    """Those of the sorted `arrivals` that have a kept vector of this modality."""
    tables = _read(db, "arrival", modality, arrivals, len(arrivals))
    found = np.concatenate([to_numpy(rows["arrival"], np.int64) for rows in tables])
    return arrivals[np.isin(arrivals, found)]


def batches(
    db: Transaction, modality: str, width: int, arrivals: Arrivals
) -> Iterator[tuple[Arrivals, NDArray[np.float32]]]:
    """The vectors of the sorted `arrivals`, in any order."""
    for rows in _read(db, "arrival, vector", modality, arrivals, BATCH_VALUES // width):
        found, matrix = to_numpy(rows["arrival"], np.int64), to_matrix(rows["vector"], width)
        wanted = arrivals.take(arrivals.searchsorted(found), mode="clip") == found
        yield (found, matrix) if wanted.all() else (found[wanted], matrix[wanted])


def _read(db: Transaction, columns: str, modality: str, arrivals: Arrivals, most: int) -> Iterator[pa.Table]:
    """Their rows and a few others, so that the cost follows their number however they are scattered."""
    query = f"SELECT {columns} FROM {history.vectors(db)} WHERE modality = {literal(modality)} AND arrival"
    if len(arrivals) <= most and arrivals[-1] - arrivals[0] < 2 * len(arrivals):
        yield db.table(f"{query} BETWEEN {arrivals[0]} AND {arrivals[-1]}")
    elif len(arrivals) <= min(most, LISTED_ARRIVALS):
        yield db.table(f"{query} IN ({listed(arrivals)})")
    else:
        for half in np.array_split(arrivals, 2):
            yield from _read(db, columns, modality, half, most)


def thumbnails(db: Transaction, modality: str, arrivals: Arrivals) -> pa.Array:
    """A JPEG, or a null, for each arrival in the order given."""
    rows = _of_modality(db, f"{db}.hashdb_thumbnails", "jpeg", modality, np.unique(arrivals))
    found = dict(zip(rows["arrival"].to_pylist(), rows["jpeg"].to_pylist(), strict=True))
    return pa.array([found.get(arrival) for arrival in arrivals.tolist()], pa.binary())


def first_thumbnails(db: Transaction, stored: Catalog, ids: Sequence[Any]) -> list[bytes | None]:
    """For each id, the thumbnail of the first of its pictures."""
    arrivals = arrivals_of(db, stored.id_type, ids)
    found: list[bytes | None] = [None] * len(arrivals)
    for name, modality in stored.modalities.items():
        if modality.has_pictures:
            found = [a or b for a, b in zip(found, thumbnails(db, name, arrivals).to_pylist(), strict=True)]
    return found


def rerank_center(db: Transaction, modality: str) -> NDArray[np.float64]:
    """The mean of the modality's first round. If that had one row, the row would have no direction, so it is zero."""
    [(mean, rows)] = db.run(
        f"SELECT m.mean, r.rows FROM {db}.hashdb_modalities m JOIN {db}.hashdb_round_log r USING (round) "
        f"WHERE m.modality = {literal(modality)}"
    )
    return np.array(mean) if rows > 1 else np.zeros(len(mean))
