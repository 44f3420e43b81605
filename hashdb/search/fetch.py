"""Items by their ids: their rows, their columns, and their true vectors."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hashdb.arrays import to_lists
from hashdb.errors import InputError, Message, Option
from hashdb.index.segment import Rows
from hashdb.schema import as_stored
from hashdb.search.request import Request
from hashdb.search.view import View
from hashdb.settings import Missing
from hashdb.storage import features
from hashdb.storage.entries import Arrivals
from hashdb.storage.transaction import Transaction

#: About this many true vectors are in memory at once.
FETCHED_ROWS = 20_000
#: What each value of a vector counts toward an answer's size. It is about its length as text.
VALUE_BYTES = 16


def find(view: View, ids: list[Any], missing: Missing = "error") -> list[tuple[int, int]]:
    """The row and the arrival of each item."""
    found = [None if (own := as_stored(one, view.catalog.id_type)) is None else view.index.find(own) for one in ids]
    if missing == "error" and None in found:
        raise InputError(f"No item has the id {ids[found.index(None)]!r}.")
    return [item for item in found if item]


def column_names(view: View, asked: list[Any]) -> list[str]:
    """A name that is both a metadata column's and a modality's means the column."""
    if not asked:
        return []
    stored, known = view.catalog, view.index.schema.names[1:]
    by_lower = {name.lower(): [name] for name in (*stored.modalities, *known)}
    by_lower |= {"*": known, "query": [], "id": [], "distance": []}
    if unknown := [name for name in asked if str(name).lower() not in by_lower]:
        every = ", ".join(dict.fromkeys([*known, *stored.modalities]))
        raise InputError(f"There is no column {unknown[0]!r}. The extra columns are {every}.")
    names = list(dict.fromkeys(column for name in asked for column in by_lower[name.lower()]))
    if has_vectors(view, names):
        stored.require_features(Message("A modality in ", Option("columns")))
    return names


def has_vectors(view: View, names: list[str]) -> bool:
    return any(view.index.schema.get_field_index(name) < 0 for name in names)


def check_columns(view: View, names: list[str], arrivals: Arrivals, most: int) -> None:
    """Before they are read, since one long item may be asked for many times."""
    stored = view.catalog
    values = sum(stored.modalities[name].width for name in names if has_vectors(view, [name]))
    own = [name for name in names if not has_vectors(view, [name]) and (name != "id" or stored.id_type == "VARCHAR")]
    check_size(VALUE_BYTES * values * len(arrivals) + (view.index.nbytes(own, arrivals) if own else 0), most)


def check_size(size: int, most: int) -> None:
    if size > most:
        problem = f"The answer would have {size / 2**20:,.1f} MiB, and the limit is {most // 2**20} MiB."
        raise InputError(f"{problem} Ask for fewer items or columns.")


def columns(db: Transaction | None, view: View, names: list[str], rows: Rows, arrivals: Arrivals) -> list[Any]:
    """`db` is needed if the names include a modality's."""
    if db is None or not has_vectors(view, names):
        return view.index.take(names, rows)

    def vectors(modality: str) -> pa.Array:
        having, found = features.vectors(db, modality, view.catalog.modalities[modality].width, np.unique(arrivals))
        present = np.isin(arrivals, having)
        return to_lists(found[having.searchsorted(arrivals[present])], present)

    return [vectors(name) if has_vectors(view, [name]) else view.index.take([name], rows)[0] for name in names]


def own_vectors(
    db: Transaction, view: View, request: Request, ids: list[Any], arrivals: Sequence[int]
) -> list[tuple[str, NDArray[np.float32]]]:
    """For a search by id: each item's vector of the modality asked for, or else of the first it has."""
    found: dict[int, tuple[str, NDArray[np.float32]]] = {}
    for name in [request.modality] if request.modality else view.catalog.modalities:
        if len(wanted := np.setdiff1d(arrivals, [*found])):
            having, vectors = features.vectors(db, name, view.catalog.modalities[name].width, wanted)
            found |= {arrival: (name, vector[None]) for arrival, vector in zip(having.tolist(), vectors, strict=True)}
    for own, arrival in zip(ids, arrivals, strict=True):
        if arrival not in found:
            purpose = "re-rank" if request.rerank else "search"
            raise InputError(f"The item {own!r} has no vector of the modality {request.modality!r} to {purpose} by.")
    return [found[arrival] for arrival in arrivals]


def true_vectors(
    db: Transaction, modality: str, width: int, wanted: Sequence[Arrivals]
) -> Iterator[tuple[int, NDArray[np.intp], NDArray[np.float32]]]:
    """For each array in `wanted` that is not empty: its number, which of its items have a vector, and the vectors."""
    if not (numbers := [number for number, arrivals in enumerate(wanted) if len(arrivals)]):
        return
    groups = np.cumsum([len(wanted[number]) for number in numbers]) // FETCHED_ROWS
    for group in np.split(np.array(numbers), np.flatnonzero(np.diff(groups)) + 1):
        every = np.unique(np.concatenate([wanted[number] for number in group]))
        arrivals, vectors = features.vectors(db, modality, width, every)
        for number in group.tolist():
            found = np.flatnonzero(np.isin(wanted[number], arrivals))
            yield number, found, vectors[arrivals.searchsorted(wanted[number][found])]
