"""From a request and a snapshot to a table of hits."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hashdb.arrays import to_arrow
from hashdb.bits import unpack
from hashdb.errors import InputError
from hashdb.index.index import Index
from hashdb.index.layers import Functions
from hashdb.index.weights import summed
from hashdb.io import query_input
from hashdb.query.filtering import Filters
from hashdb.query.request import Request
from hashdb.query.snapshot import NeedsFile, Snapshot
from hashdb.schema import as_stored
from hashdb.storage.catalog import Catalog
from hashdb.storage.session import Session


class Plan(NamedTuple):
    """All that a request may need from the file before it can scan."""

    catalog: Catalog
    #: As the request's filter sees it.
    filtered: Index
    #: None for a search by id.
    functions: Functions | None


def plan(snapshot: Snapshot, filters: Filters, request: Request, db: Session | None) -> Plan:
    stored, functions = snapshot.catalog, None
    if request.modality is not None:
        stored.modality(request.modality)
    if (request.as_of or 0) > stored.last.round:
        raise InputError(f"There is no round {request.as_of}. The last is {stored.last.round}.")
    if request.rerank:
        stored.require_features("rerank")
        if db is None:
            raise NeedsFile
    if request.modality is not None and request.id is None:
        functions = snapshot.versions.functions(db, request.modality, request.last_k, request.as_of)
    wanted = request.filter(stored)
    return Plan(stored, snapshot.index if wanted is None else filters.index(wanted, db), functions)


def answer(plan: Plan, request: Request, db: Session | None, threads: int) -> pa.Table:
    stored, index, functions = plan
    extra, itself, vectors = _extra_columns(index, request.columns), None, None
    if functions:
        vectors = query_matrix(request, stored)
        weights = functions.weigh(vectors, request.rank == "soft")
    else:
        wanted = as_stored(request.id, stored.id_type)
        if wanted is None or (found := index.find(wanted)) is None:
            raise InputError(f"No item has the id {request.id!r}.")
        itself, weights = found[0], summed(unpack(found[1], stored.settings.bits)[None, None])

    if request.rerank and len(weights.base):
        from hashdb.query.rescoring import Reranking

        assert db is not None
        hits = Reranking(db, stored, index, request, itself, threads).hits(weights, vectors)
    else:
        hits = index.nearest(weights, request.k + (itself is not None), request.code_radius, threads)
        if itself is not None:
            hits = hits.take(np.flatnonzero(hits.arrivals != itself)[: request.k])

    rows, ids = index.locate(hits.arrivals)
    columns = [to_arrow(hits.queries), ids, to_arrow(hits.distances), *(index.take(extra, rows) if extra else ())]
    return pa.Table.from_arrays(columns, ["query", "id", "distance", *extra])


def query_matrix(request: Request, stored: Catalog) -> NDArray[np.float32]:
    given, modality = request.vectors, stored.modality(name := str(request.modality))
    if contents := query_input.contents(given):
        if modality.encoder is None:
            raise InputError(
                f"The modality {name!r} has no encoder, so its query must be numbers or a .npy file, "
                f"not {contents[0]!r:.80}."
            )
        from hashdb import embeddings

        given = embeddings.load(modality.encoder).encode_queries(contents)
    return query_input.matrix(given, name, modality.width)


def _extra_columns(index: Index, asked: list[Any]) -> list[str]:
    if not asked:
        return []
    known: list[str] = index.schema.names[1:]
    by_lower: dict[str, list[str]] = {name.lower(): [name] for name in known} | {
        "*": known,
        "query": [],
        "id": [],
        "distance": [],
    }
    if unknown := [name for name in asked if str(name).lower() not in by_lower]:
        raise InputError(f"There is no column {unknown[0]!r}. The extra columns are {', '.join(known)}.")
    return list(dict.fromkeys(column for name in asked for column in by_lower[name.lower()]))
