"""Kept features and thumbnails."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hashdb.arrays import to_matrix, to_numpy
from hashdb.storage.entries import Arrivals, select
from hashdb.storage.sqltext import Connection, listed, literal


def _of_modality(connection: Connection, name: str, column: str, modality: str, arrivals: Arrivals) -> pa.Table:
    source = f"(FROM {name} WHERE modality = {literal(modality)})"
    return select(connection, source, column, arrivals).sort_by("arrival")


def vectors(
    connection: Connection, modality: str, width: int, arrivals: Arrivals
) -> tuple[Arrivals, NDArray[np.float32]]:
    """Those of `arrivals` that have a kept vector of this modality, sorted, and their vectors."""
    rows = _of_modality(connection, "hashdb_vectors", "vector", modality, arrivals)
    if not len(rows):
        return np.empty(0, np.int64), np.empty((0, width), np.float32)
    return to_numpy(rows["arrival"], np.int64), to_matrix(rows["vector"], width)


def thumbnails(connection: Connection, modality: str, arrivals: Arrivals) -> pa.Array:
    """A JPEG, or a null, for each arrival in the order given."""
    rows = _of_modality(connection, "hashdb_thumbnails", "jpeg", modality, np.unique(arrivals))
    found = dict(zip(rows["arrival"].to_pylist(), rows["jpeg"].to_pylist(), strict=True))
    return pa.array([found.get(arrival) for arrival in arrivals.tolist()], pa.binary())


def with_fingerprints(connection: Connection, modality: str, fingerprints: Iterable[int]) -> dict[int, Arrivals]:
    rows = connection.execute(
        "SELECT fingerprint, list(arrival ORDER BY arrival) FROM hashdb_vectors "
        f"WHERE fingerprint IN ({listed(fingerprints)}) AND modality = ? GROUP BY fingerprint",
        [modality],
    ).fetchall()
    return {fingerprint: np.array(arrivals) for fingerprint, arrivals in rows}
