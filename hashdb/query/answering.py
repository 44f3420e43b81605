"""From a request and a snapshot to a table of hits."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hashdb.arrays import to_arrow
from hashdb.bits import Codes, unpack
from hashdb.errors import InputError, Message, Option
from hashdb.index.cosine.sketched import LimitBlas
from hashdb.index.index import Index
from hashdb.index.layers import Functions
from hashdb.index.scan import Hits
from hashdb.index.weights import summed
from hashdb.io import query_input
from hashdb.query import kept
from hashdb.query.filtering import Filters
from hashdb.query.request import Request
from hashdb.query.snapshot import NeedsFile, Snapshot
from hashdb.schema import as_stored
from hashdb.storage.catalog import Catalog
from hashdb.storage.filters import Filter
from hashdb.storage.session import Session

if TYPE_CHECKING:
    from hashdb.query.blending import Blend


class Plan(NamedTuple):
    """All that a request may need from the file before it can scan."""

    catalog: Catalog
    #: As the request's filter sees it.
    filtered: Index
    #: For a search by id: the item's arrival and its code.
    item: tuple[int, Codes] | None
    #: The modality searched and, for a search by id that compares vectors, the item's own.
    modality: str | None
    own_vector: NDArray[np.float32] | None
    #: For a search that makes codes of its vectors.
    functions: Functions | None
    blend: "Blend | None"


def plan(snapshot: Snapshot, filters: Filters, request: Request, db: Session | None, limit_blas: LimitBlas) -> Plan:
    stored, modality, item, own_vector, functions, blend = snapshot.catalog, request.modality, None, None, None, None
    if modality is not None:
        stored.modality(modality)
    if (request.as_of or 0) > stored.last.round:
        raise InputError(f"There is no round {request.as_of}. The last is {stored.last.round}.")
    if request.reads_vectors:
        stored.require_features(Message(Option("rank", request.rank) if request.by_cosine else "rerank"))
    if request.exact and db is None:
        raise NeedsFile
    wanted = request.filter(stored)
    index = snapshot.index if wanted is None else filters.index(wanted, db)
    if request.id is not None:
        stored_id = as_stored(request.id, stored.id_type)
        if stored_id is None or (item := index.find(stored_id)) is None:
            raise InputError(f"No item has the id {request.id!r}.")
        if request.reads_vectors:
            modality, own_vector = kept.own_vector(db, stored, request, item[0])
    elif not request.by_cosine:
        functions = snapshot.versions.functions(db, str(modality), request.last_k, request.as_of)
    kept.sketch_if_needed(snapshot, request, db, limit_blas)
    if request.rank == "blend" and request.label_weight != 0:
        blend = _blend(snapshot, filters, str(modality), request.as_of, db, limit_blas)
    return Plan(stored, index, item, modality, own_vector, functions, blend)


def _blend(
    snapshot: Snapshot, filters: Filters, modality: str, as_of: int | None, db: Session | None, limit_blas: LimitBlas
) -> "Blend | None":
    if (modality, as_of) not in snapshot.blends:
        from hashdb.query.blending import prepared

        function = snapshot.versions.functions(db, modality, 1, as_of)
        then = snapshot.index if as_of is None else filters.index(Filter(None, None, as_of), db)
        snapshot.blends[modality, as_of] = prepared(snapshot, then, modality, function, limit_blas)
    return snapshot.blends[modality, as_of]


def answer(plan: Plan, request: Request, db: Session | None, threads: int) -> pa.Table:
    """Without `db`, it raises `NeedsFile` if a hit turns out to need its true vector."""
    index, extra = plan.filtered, _extra_columns(plan.filtered, request.columns)
    hits = _hits(plan, request, db, threads)
    rows, ids = index.locate(hits.arrivals)
    columns = [to_arrow(hits.queries), ids, to_arrow(hits.distances), *(index.take(extra, rows) if extra else ())]
    return pa.Table.from_arrays(columns, ["query", "id", "distance", *extra])


def _hits(plan: Plan, request: Request, db: Session | None, threads: int) -> Hits:
    stored, index, item, modality, vectors, functions, blend = plan
    itself = item[0] if item else None
    if not item:
        vectors = query_matrix(request, stored)
    if request.by_cosine:
        from hashdb.query.by_cosine import CosineSearch

        assert vectors is not None
        return CosineSearch(db, index, request, str(modality), blend, itself).hits(vectors, threads)

    if item:
        weights = summed(unpack(item[1], stored.settings.bits)[None, None])
    else:
        assert functions and vectors is not None
        weights = functions.weigh(vectors, request.rank == "soft")
    if request.rerank and vectors is not None and len(vectors):
        from hashdb.query.rescoring import Reranking

        return Reranking(db, stored, index, request, str(modality), itself, threads).hits(weights, vectors)
    hits = index.nearest(weights, request.k + (itself is not None), request.code_radius, threads)
    return hits if itself is None else hits.take(np.flatnonzero(hits.arrivals != itself)[: request.k])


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
