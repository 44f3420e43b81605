"""How a search will be answered. That is settled before it starts, and so is whether it needs the store's file."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hashdb.errors import InputError, Message, Option
from hashdb.index import rerank
from hashdb.index.cosine.class_model import ClassModel
from hashdb.index.folder import Memory
from hashdb.index.index import Index
from hashdb.index.layers import Functions
from hashdb.index.weights import Weights
from hashdb.search import examples, fetch
from hashdb.search.query_vectors import query_vectors
from hashdb.search.request import Request
from hashdb.search.view import REMEMBERED, View
from hashdb.storage import changes
from hashdb.storage.transaction import Transaction
from hashdb.write import snapshots

#: `rerank` reads the true vectors if a sketch could put a distance further off than this.
TOLERANCE = 0.001

#: What a plan ranks by, and so reads of the index.
Name = Literal["codes", "rerank", "sketches", "exact", "keywords"]
READS: dict[Name, list[str]] = {
    "codes": ["codes"],
    "rerank": ["codes", "sketches"],
    "sketches": ["sketches"],
    "exact": ["sketches"],
    "keywords": [],
}


class Versions:
    """The hash functions that `last_k` and `as_of` choose. The index has only the default ones, so others are kept."""

    def __init__(self) -> None:
        #: Each with the key of the modality's newest function when it was read.
        self._read: dict[tuple[str, int | None, int | None], tuple[str, Functions]] = {}

    def held(self, view: View, modality: str, last_k: int | None, as_of: int | None) -> Functions | None:
        usual = view.snapshot.manifest.functions[modality]
        if as_of is None and (last_k or 0) <= len(usual.pairs):
            return usual if last_k in (None, len(usual.pairs)) else Functions(usual.pairs[-(last_k or 0) :])
        newest, found = self._read.get((modality, last_k, as_of), ("", None))
        return found if newest == usual.pairs[-1][1].text("key") else None

    def read(self, view: View, modality: str, last_k: int | None, as_of: int | None, db: Transaction) -> Functions:
        if found := self.held(view, modality, last_k, as_of):
            return found
        if not (records := changes.versions(db, view.catalog, modality, last_k, as_of)):
            raise InputError(f"The modality {modality!r} had not yet appeared in round {as_of}.")
        usual, earlier = view.snapshot.manifest.functions[modality], [*self._read.items()]
        found = snapshots.functions(db, records, modality, [usual, *(own for _, (_, own) in earlier)], Memory())
        earlier.append(((modality, last_k, as_of), (usual.pairs[-1][1].text("key"), found)))
        self._read = dict(earlier[-REMEMBERED:])
        return found


class Query(NamedTuple):
    """A batch of vectors, or one stored item."""

    modality: str | None
    vectors: NDArray[np.float32] | None
    #: For a blend whose labels count.
    model: ClassModel | None = None
    #: The item's arrival.
    itself: int | None = None
    #: For a search by the codes: those of the item or of the examples, as each bit's votes.
    votes: Weights | None = None


@dataclass
class Plan:
    name: Name
    request: Request
    view: View
    columns: list[str]
    #: What it must read from the file. If that is nothing, the search does not open it.
    from_file: list[str] = field(default_factory=list)
    #: As the request's filter sees it. These three are complete once nothing is left to `load`.
    index: Index | None = None
    functions: Functions | None = None
    queries: list[Query] = field(default_factory=list)

    @property
    def keeps_file(self) -> bool:
        """Whether it goes on reading the file once it has been loaded."""
        return "vectors" in self.from_file

    @property
    def filtered(self) -> Index:
        assert self.index
        return self.index

    def explained(self, hits: int) -> dict[str, Any]:
        fused, stored = self.request.keywords is not None, self.view.snapshot.manifest.segments
        read = [*READS[self.name], *["classes"] * any(query.model for query in self.queries), *["terms"] * fused]
        return {
            "plan": f"{self.name}+keywords" if fused and self.name != "keywords" else self.name,
            "needs_file": bool(self.from_file),
            "from_index": [*read, *["columns"] * bool(self.columns)],
            "from_file": self.from_file,
            "segments": len(stored),
            "tail_rows": self.view.snapshot.index.starts[-1] - sum(map(len, stored)),
            "candidates": sum(int(part.is_allowed().sum()) for part in self.filtered.segments),
            "hits": hits,
        }


def choose(view: View, request: Request, versions: Versions) -> Plan:
    """Checks the request against the store, and gathers all that the index alone can give."""
    stored, modality, as_of = view.catalog, request.modality, request.as_of
    if modality is not None:
        stored.modality(modality)
    request = request.ranked(stored, view.ranks)
    if (as_of or 0) > stored.last.round:
        raise InputError(f"There is no round {as_of}. The last is {stored.last.round}.")
    if request.reads_vectors and not stored.settings.keep_features:
        stored.require_features(Message(Option("rank", request.rank) if request.by_cosine else "rerank"))
    plan = Plan(_name(request), request, view, fetch.column_names(stored, view.index, request.columns))
    needs = plan.from_file
    if _is_past(plan):
        plan.view = view.earlier.get(as_of or 0, view)
        needs += ["history"] * (plan.view is view)
    if (wanted := request.filter(stored)) is None:
        plan.index = view.index
    elif needs or (index := plan.view.filtered_without_file(wanted)) is None:
        needs.append("filter")
    else:
        plan.index = index
    if request.vectors is not None:
        plan.queries = [Query(modality, query_vectors(request.vectors, str(modality), stored, {}))]
        if plan.name in ("codes", "rerank"):
            plan.functions = versions.held(view, str(modality), request.last_k, as_of)
            needs += ["hash functions"] * (plan.functions is None)
    if _blends(request) and as_of and as_of not in plan.view.models:
        needs.append("class model")
    if _reads_true_vectors(plan) or fetch.has_vectors(view.index, plan.columns):
        needs.append("vectors")
    return plan if needs else completed(plan, versions)


def load(plan: Plan, versions: Versions, db: Transaction) -> Transaction:
    """Completes a plan from the file, at its view's commit. Gives the transaction that it is to go on with."""
    request = plan.request
    if _is_past(plan):
        db = replace(db, as_of=request.as_of)
        if "history" in plan.from_file:
            plan.view = plan.view.as_of(request.as_of or 0, db)
    if plan.index is None and (wanted := request.filter(plan.view.catalog)):
        plan.index = plan.view.filtered(wanted, db)
    if request.vectors is not None and plan.name in ("codes", "rerank"):
        plan.functions = versions.read(plan.view, str(request.modality), request.last_k, request.as_of, db)
    if plan.from_file:
        completed(plan, versions, db)
    return db


def _name(request: Request) -> Name:
    if request.by_keywords_alone:
        return "keywords"
    if request.by_cosine:
        return "exact" if request.exact else "sketches"
    return "rerank" if request.rerank else "codes"


def _is_past(plan: Plan) -> bool:
    """Whether it is of a round after which some item was relabelled."""
    return bool(plan.request.as_of and plan.request.as_of < plan.view.catalog.relabelled_in)


def _blends(request: Request) -> bool:
    return request.rank == "blend" and request.label_weight != 0


def _reads_true_vectors(plan: Plan) -> bool:
    """Seen from the centre of `rerank`, a vector that lies very near it has no direction that a sketch could keep."""
    if plan.name == "exact" or (
        (plan.request.id is not None or plan.request.like or plan.request.unlike) and _by_vectors(plan)
    ):
        return True
    if plan.name != "rerank":
        return False
    [(modality, vectors, *_)] = plan.queries
    every = [part.sketches for part in plan.view.index.sketches(str(modality))]
    if not every or any(sketches["centred_error"][0] > TOLERANCE for sketches in every):
        return True
    return vectors is not None and bool(rerank.is_at(vectors, every[0]["centre"]).any())


def _by_vectors(plan: Plan) -> bool:
    """Whether stored items, as queries or examples, count by their vectors and not by their codes."""
    request = plan.request
    return request.reads_vectors or (
        request.rank == "soft" and request.id is None and plan.view.catalog.settings.keep_features
    )


def completed(plan: Plan, versions: Versions, db: Transaction | None = None) -> Plan:
    """With its queries as they are searched. `db` is needed for stored items' vectors, and for an earlier round."""
    request, view = plan.request, plan.view
    if ids := request.id if request.id is not None else [*request.like, *request.unlike]:
        rows, arrivals = zip(*fetch.find(view.catalog, view.index, ids), strict=True)
        codes, bits = np.vstack([*map(view.index.code, rows)]), view.catalog.settings.bits
        own = fetch.own_vectors(db, view.catalog, request, ids, arrivals) if db and _by_vectors(plan) else None
        if request.id is not None:
            given: Sequence[tuple[str | None, Any]] = own or [(request.modality, None)] * len(ids)
            plan.queries = [
                Query(name, vector, None, arrivals[row], examples.votes(codes[[row]], 1, bits))
                for row, (name, vector) in enumerate(given)
            ]
        else:
            asked = plan.queries[0].vectors if plan.queries else None
            if own:
                plan.queries = [Query(own[0][0], examples.combined(asked, own, request))]
            else:
                plan.queries = [Query(request.modality, asked, votes=examples.votes(codes, len(request.like), bits))]
            plan.index = examples.without(plan.filtered, ids, view.catalog)
            if own and plan.name in ("codes", "rerank") and db:
                plan.functions = versions.read(view, own[0][0], request.last_k, request.as_of, db)
    for place, query in enumerate(plan.queries if _blends(request) else ()):
        model = view.class_models(request.as_of, db)[str(query.modality)]
        if model.calibration.label_weight if request.label_weight is None else request.label_weight:
            plan.queries[place] = query._replace(model=model)
    return plan
