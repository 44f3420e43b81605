"""Kept features and thumbnails."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hashdb.arrays import to_matrix, to_numpy
from hashdb.storage.catalog import Catalog
from hashdb.storage.entries import Arrivals, arrivals_of, select
from hashdb.storage.session import Session, listed, literal


def _of_modality(db: Session, name: str, column: str, modality: str, arrivals: Arrivals) -> pa.Table:
    source = f"(FROM {db}.{name} WHERE modality = {literal(modality)})"
    return select(db, source, column, arrivals).sort_by("arrival")


def vectors(db: Session, modality: str, width: int, arrivals: Arrivals) -> tuple[Arrivals, NDArray[np.float32]]:
    """Those of `arrivals` that have a kept vector of this modality, sorted, and their vectors."""
    rows = _of_modality(db, "hashdb_vectors", "vector", modality, arrivals)
    if not len(rows):
        return np.empty(0, np.int64), np.empty((0, width), np.float32)
    return to_numpy(rows["arrival"], np.int64), to_matrix(rows["vector"], width)


def thumbnails(db: Session, modality: str, arrivals: Arrivals) -> pa.Array:
    """A JPEG, or a null, for each arrival in the order given."""
    rows = _of_modality(db, "hashdb_thumbnails", "jpeg", modality, np.unique(arrivals))
    found = dict(zip(rows["arrival"].to_pylist(), rows["jpeg"].to_pylist(), strict=True))
    return pa.array([found.get(arrival) for arrival in arrivals.tolist()], pa.binary())


def first_thumbnails(db: Session, stored: Catalog, ids: Sequence[Any]) -> list[bytes | None]:
    """For each id, the thumbnail of the first of its pictures."""
    arrivals = arrivals_of(db, stored.id_type, ids)
    found: list[bytes | None] = [None] * len(arrivals)
    for name, modality in stored.modalities.items():
        if modality.has_pictures:
            found = [a or b for a, b in zip(found, thumbnails(db, name, arrivals).to_pylist(), strict=True)]
    return found


def rerank_center(db: Session, modality: str) -> NDArray[np.float64]:
    """The mean of the modality's first round. If that had one row, the row would have no direction, so it is zero."""
    [(mean, rows)] = db.run(
        f"SELECT m.mean, r.rows FROM {db}.hashdb_modalities m JOIN {db}.hashdb_round_log r USING (round) "
        f"WHERE m.modality = {literal(modality)}"
    )
    return np.array(mean) if rows > 1 else np.zeros(len(mean))


def with_fingerprints(db: Session, modality: str, fingerprints: Iterable[int]) -> dict[int, Arrivals]:
    rows = db.run(
        f"SELECT fingerprint, list(arrival ORDER BY arrival) FROM {db}.hashdb_vectors "
        f"WHERE fingerprint IN ({listed(fingerprints)}) AND modality = ? GROUP BY fingerprint",
        modality,
    )
    return {fingerprint: np.array(arrivals) for fingerprint, arrivals in rows}
