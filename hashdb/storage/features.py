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


def some(db: Transaction, modality: str, most: int | None = None) -> Arrivals:
    """The items that have a kept vector of this modality, sorted; or `most` of them, drawn alike each time."""
    rows = f"SELECT arrival FROM {db}.hashdb_vectors WHERE modality = {literal(modality)}"
    return np.sort(to_numpy(db.table(rows + f" ORDER BY hash(arrival) LIMIT {most}" * bool(most))[0], np.int64))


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


def pictures(db: Transaction, modality: str, arrivals: Arrivals, columns: str = "jpeg, path, fingerprint") -> pa.Table:
    """`arrival` and these columns, or nulls, for each arrival in the order given."""
    rows = _of_modality(db, f"{db}.hashdb_thumbnails", columns, modality, np.unique(arrivals))
    found = to_numpy(rows["arrival"], np.int64)
    return rows.take(pa.array(found.searchsorted(arrivals), mask=~np.isin(arrivals, found)))


def fingerprints(db: Transaction, modality: str, of_pictures: bool, ids: Sequence[int | str] | None) -> pa.Table:
    """`id` and `fingerprint` of the items that have this modality, or of those among `ids`. It is -1 if unknown."""
    items = f"(FROM {db}.hashdb_entries{'' if ids is None else f' WHERE id IN ({listed(ids)})'})"
    own = f"(SELECT arrival, fingerprint FROM {db}.hashdb_%s WHERE modality = {literal(modality).replace('%', '%%')})"
    source = f"{items} e JOIN {own % 'vectors'} v USING (arrival)"
    if of_pictures:
        source += f" LEFT JOIN {own % 'thumbnails'} p USING (arrival)"
    return db.table(f"SELECT e.id, coalesce({'p' if of_pictures else 'v'}.fingerprint::BIGINT, -1) FROM {source}")


def first_thumbnails(db: Transaction, stored: Catalog, ids: Sequence[Any]) -> list[bytes | None]:
    """For each id, the thumbnail of the first of its pictures."""
    arrivals = arrivals_of(db, stored.id_type, ids)
    found: list[bytes | None] = [None] * len(arrivals)
    for name, modality in stored.modalities.items():
        if modality.has_pictures:
            found = [a or b for a, b in zip(found, pictures(db, name, arrivals)["jpeg"].to_pylist(), strict=True)]
    return found


def rerank_center(db: Transaction, modality: str) -> NDArray[np.float64]:
    return np.array(db.one(f"SELECT mean FROM {db}.hashdb_modalities WHERE modality = {literal(modality)}"))
