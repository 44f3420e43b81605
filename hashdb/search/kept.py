"""A search's vectors: the index's sketches of them, and the true ones from the file where those will not do."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from hashdb.errors import InputError
from hashdb.index.cosine.sketched import LimitBlas
from hashdb.index.parts import Memory
from hashdb.limits import MAX_ITEMS
from hashdb.search.request import Request
from hashdb.search.snapshot import NeedsFile, Snapshot
from hashdb.storage import features
from hashdb.storage.catalog import Catalog
from hashdb.storage.entries import Arrivals
from hashdb.storage.transaction import Transaction

#: No distance is further than this from the true one.
TOLERANCE = 0.001
#: About this many true vectors are in memory at once.
FETCHED_ROWS = 20_000
#: `rerank` reads the file rather than wait for more rows than this to be sketched in memory, which takes seconds.
SKETCHED_FOR_RERANK = 50_000


def opened(db: Transaction | None) -> Transaction:
    if db is None:
        raise NeedsFile
    return db


def sketch_if_needed(snapshot: Snapshot, request: Request, db: Transaction | None, limit_blas: LimitBlas) -> None:
    """The folder's segments come with sketches. One in memory gets them from the first search that needs them."""
    if request.reads_vectors and snapshot.catalog.settings.keep_features:
        sketch_segments(snapshot, db, limit_blas, MAX_ITEMS if request.by_cosine else SKETCHED_FOR_RERANK)


def sketch_segments(
    snapshot: Snapshot, db: Transaction | None, limit_blas: LimitBlas, most_rows: int = MAX_ITEMS
) -> None:
    for part in snapshot.index.segments:
        if part.slot.sketched is None and len(part) <= most_rows:
            from hashdb.search.sketching import sketch

            session = opened(db)
            with part.slot.lock, limit_blas():
                if part.slot.sketched is None:
                    sketch(session, snapshot.catalog, part, Memory())


def own_vectors(
    db: Transaction | None, stored: Catalog, request: Request, arrivals: list[int]
) -> list[tuple[str, NDArray[np.float32]]]:
    """For a search by id: each item's vector of the modality asked for, or else of the first it has."""
    found: dict[int, tuple[str, NDArray[np.float32]]] = {}
    for name in [request.modality] if request.modality else stored.modalities:
        if len(wanted := np.setdiff1d(arrivals, [*found])):
            having, vectors = features.vectors(opened(db), name, stored.modalities[name].width, wanted)
            found |= {arrival: (name, vector[None]) for arrival, vector in zip(having.tolist(), vectors, strict=True)}
    for own, arrival in zip(request.id, arrivals, strict=True):
        if arrival not in found:
            purpose = "re-rank" if request.rerank else "search"
            raise InputError(f"The item {own!r} has no vector of the modality {request.modality!r} to {purpose} by.")
    return [found[arrival] for arrival in arrivals]


def true_vectors(
    db: Transaction | None, modality: str, width: int, wanted: Sequence[Arrivals]
) -> Iterator[tuple[int, NDArray[np.intp], NDArray[np.float32]]]:
    """For each array in `wanted` that is not empty: its number, which of its items have a vector, and the vectors."""
    if not (numbers := [number for number, arrivals in enumerate(wanted) if len(arrivals)]):
        return
    groups = np.cumsum([len(wanted[number]) for number in numbers]) // FETCHED_ROWS
    for group in np.split(np.array(numbers), np.flatnonzero(np.diff(groups)) + 1):
        every = np.unique(np.concatenate([wanted[number] for number in group]))
        arrivals, vectors = features.vectors(opened(db), modality, width, every)
        for number in group.tolist():
            found = np.flatnonzero(np.isin(wanted[number], arrivals))
            yield number, found, vectors[arrivals.searchsorted(wanted[number][found])]
