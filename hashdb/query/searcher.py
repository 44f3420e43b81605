"""`Store.search`: from memory where it can, and from the file only where it must."""

import threading
from collections.abc import Hashable
from contextlib import ExitStack, nullcontext, suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hashdb.arrays import to_arrow
from hashdb.bits import unpack
from hashdb.errors import BusyError, InputError
from hashdb.hash_function import HashFunction
from hashdb.index.index import Index
from hashdb.index.projection import weigh
from hashdb.index.scan import Hits
from hashdb.index.weights import Weights, summed
from hashdb.io import query_input
from hashdb.query.request import Request
from hashdb.query.snapshot import Snapshot, caught_up
from hashdb.schema import Modality, as_stored
from hashdb.storage import entries, filters
from hashdb.storage.catalog import Catalog
from hashdb.storage.handle import Handle
from hashdb.storage.session import Session
from hashdb.storage.versions import Functions

#: Arranging codes costs about as much as a few hundred plain scans, so one call must be this large to set it off.
#: A second call does, since the process is then likely to stay.
LARGE_BATCH = 200


class Plan(NamedTuple):
    """All that a request needs from the file before it can scan."""

    snapshot: Snapshot
    functions: list[HashFunction]
    passing: NDArray[np.uint8] | None


class Searcher:
    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self._cores = handle.cores
        self._lock = threading.Lock()
        self._snapshot: Snapshot | None = None
        #: The file's stamp and the handle's count of writes, when the snapshot was last known to be current.
        self._seen: tuple[Hashable, int] = (None, 0)
        #: The (modality, last_k, soft) of past searches, whose functions are read ahead with each new round.
        self._uses: set[tuple[str, int | None, bool]] = set()
        self._searched = False

    def search(self, request: Request) -> pa.Table:
        if request.modality is not None and query_input.contents(request.vectors):
            # Before the file is held, since a model may take long to load.
            request.vectors = query_matrix(request.vectors, request.modality, self.catalog().modality(request.modality))
        handle, (stamp, writes), snapshot = self._handle, self._seen, self._snapshot
        plan = (
            _plan(snapshot, request, None) if snapshot and not request.reads_rows and writes == handle.writes else None
        )
        with ExitStack() as stack:
            db = None
            if plan is None or stamp is None or stamp != handle.database.stamp():
                try:
                    db = stack.enter_context(handle.connected(wait=plan is None))
                    plan = _plan(self._catch_up(db), request, db)
                except BusyError:
                    # A search that can be answered from memory does not wait for a writer.
                    if plan is None:
                        raise
                if not request.reads_rows:
                    stack.close()
            assert plan is not None
            return self._answer(plan, request, db)

    def catalog(self) -> Catalog:
        handle, snapshot = self._handle, self._snapshot
        if snapshot is None or (stamp := handle.database.stamp()) is None or (stamp, handle.writes) != self._seen:
            with suppress(*[BusyError] if snapshot else []), handle.connected(wait=snapshot is None) as db:
                snapshot = self._catch_up(db)
        assert snapshot
        return snapshot.catalog

    def _catch_up(self, db: Session) -> Snapshot:
        handle = self._handle
        with self._lock:
            seen = handle.database.stamp(), handle.writes
            if self._snapshot is None or seen[0] is None or seen != self._seen:
                snapshot = caught_up(db, handle.catalog(db), self._snapshot)
                if snapshot is self._snapshot:
                    snapshot.forget_calls()
                else:
                    self._read_ahead(db, snapshot)
                self._snapshot, self._seen = snapshot, seen
            return self._snapshot

    def _read_ahead(self, db: Session, snapshot: Snapshot) -> None:
        wanted = {
            (modality, number, soft)
            for modality, last_k, soft in self._uses.copy()
            if modality in snapshot.catalog.modalities
            for number in snapshot.functions.rounds(modality, last_k)
        }
        snapshot.functions.hold_only(db, wanted)

    def _answer(self, plan: Plan, request: Request, db: Session | None) -> pa.Table:
        snapshot, itself, vectors = plan.snapshot, None, None
        bits = snapshot.catalog.settings.bits
        if request.id is not None:
            assert db is not None
            itself, code = _item(db, snapshot, request.id)
            weights = summed(unpack(code, bits)[None, None])
        else:
            assert request.modality is not None
            vectors = query_matrix(request.vectors, request.modality, snapshot.catalog.modality(request.modality))
            with self._handle.limit_blas() if len(vectors) > 1 else nullcontext():
                weights = weigh(plan.functions, vectors, request.rank)
            self._uses.add((request.modality, request.last_k, request.rank == "soft"))

        if self._searched or len(weights.base) >= LARGE_BATCH:
            snapshot.arrange()
        self._searched = True
        key = request.filter
        index = snapshot.index if key is None or plan.passing is None else snapshot.restricted(key, plan.passing)
        if request.rerank and len(weights.base):
            from hashdb.query.rescoring import Reranking

            assert db is not None
            hits = Reranking(db, snapshot.catalog, index, plan.passing, request, itself, self._cores).hits(
                weights, vectors
            )
        else:
            hits = nearest_others(index, weights, request.k, request.code_radius, itself, self._cores)

        names = ["query", "id", "distance"]
        result = [to_arrow(hits.queries), snapshot.ids.at(hits.arrivals), to_arrow(hits.distances)]
        if extra := _extra_columns(snapshot, request.columns):
            assert db is not None
            names, result = names + extra, result + entries.columns_at(db, extra, hits.arrivals).columns
        return pa.Table.from_arrays(result, names)


def nearest_others(
    index: Index, weights: Weights, k: int, radius: int | None, itself: int | None, threads: int
) -> Hits:
    """`itself` is the arrival to leave out of a single query's hits."""
    if itself is None:
        return index.nearest(weights, k, radius, threads)
    hits = index.nearest(weights, k + 1, radius, threads)
    return hits.take(np.flatnonzero(hits.arrivals != itself)[:k])


def _plan(snapshot: Snapshot, request: Request, db: Session | None) -> Plan | None:
    """None if there is no connection and one is needed, if only to be sure that the request is wrong."""
    stored, functions, soft = snapshot.catalog, [], request.rank == "soft"
    if db is None and (request.modality not in stored.modalities or (request.as_of or 0) > stored.last.round):
        return None
    if request.modality is not None:
        stored.modality(request.modality)
    if (request.as_of or 0) > stored.last.round:
        raise InputError(f"There is no round {request.as_of}. The last is {stored.last.round}.")
    if request.modality is not None and request.id is None:
        if not (rounds := snapshot.functions.rounds(request.modality, request.last_k, request.as_of)):
            raise InputError(f"The modality {request.modality!r} had not yet appeared in round {request.as_of}.")
        for number in rounds:
            function = snapshot.functions.held(request.modality, number, soft)
            if function is None:
                if db is None:
                    return None
                function = snapshot.functions.get(db, request.modality, number, soft)
            functions.append(function)

    if (key := request.filter) is None:
        return Plan(snapshot, functions, None)
    if (passing := snapshot.recall(key)) is None:
        if db is None:
            return None
        passing = np.packbits(filters.passing(db, stored.last.end, *key))
        if filters.is_steady(request.where):
            snapshot.remember(key, passing)
    return Plan(snapshot, functions, passing)


def _item(db: Session, snapshot: Snapshot, given: object) -> tuple[int, NDArray[np.uint64]]:
    wanted = as_stored(given, snapshot.catalog.id_type)
    found = None if wanted is None else entries.by_id(db, snapshot.catalog.settings.bits, wanted)
    if found is None:
        raise InputError(f"No item has the id {given!r}.")
    return found


def query_weights(handle: Handle, request: Request) -> Weights:
    name = str(request.modality)
    with handle.reading() as (db, stored):
        modality, versions = stored.modality(name), Functions().refreshed(db)
        functions = [versions.get(db, name, at, request.rank == "soft") for at in versions.rounds(name, request.last_k)]
    return weigh(functions, query_matrix(request.vectors, name, modality), request.rank)


def query_matrix(given: Any, name: str, modality: Modality) -> NDArray[np.float32]:
    if contents := query_input.contents(given):
        if modality.encoder is None:
            raise InputError(
                f"The modality {name!r} has no encoder, so its query must be numbers or a .npy file, "
                f"not {contents[0]!r:.80}."
            )
        from hashdb import embeddings

        given = embeddings.load(modality.encoder).encode_queries(contents)
    return query_input.matrix(given, name, modality.width)


def _extra_columns(snapshot: Snapshot, asked: list[Any]) -> list[str]:
    if not asked:
        return []
    known = ["labels", "round", *snapshot.catalog.metadata]
    by_folded = {name.lower(): [name] for name in known} | {"*": known, "query": [], "id": [], "distance": []}
    if unknown := [name for name in asked if str(name).lower() not in by_folded]:
        raise InputError(f"There is no column {unknown[0]!r}. The extra columns are {', '.join(known)}.")
    return list(dict.fromkeys(column for name in asked for column in by_folded[name.lower()]))
