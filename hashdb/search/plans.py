"""How a search will be answered. That is settled before it starts, and so is whether it needs the store's file."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hashdb.errors import InputError, Message, Option
from hashdb.index import rerank
from hashdb.index.cosine.class_model import ClassModel
from hashdb.index.index import Index
from hashdb.index.layers import Functions
from hashdb.index.weights import Weights
from hashdb.io.query_input import matrix
from hashdb.search import examples, fetch
from hashdb.search.request import Request
from hashdb.search.view import View
from hashdb.storage.transaction import Transaction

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
    #: As the request's filter sees it.
    index: Index
    columns: list[str]
    threads: int
    #: What it must read from the file. If that is nothing, the search does not open it.
    from_file: list[str] = field(default_factory=list)
    #: Only if it goes on reading the file while it runs.
    db: Transaction | None = None
    functions: Functions | None = None
    queries: list[Query] = field(default_factory=list)

    @property
    def is_fused(self) -> bool:
        return self.request.keywords is not None and self.name != "keywords"

    def each_query(self) -> list[Query]:
        """With each vector of a batch as one of its own."""
        return [
            query._replace(vectors=one)
            for query in self.queries
            for one in ([None] if query.vectors is None else query.vectors[:, None])
        ]

    def explained(self, hits: int) -> dict[str, Any]:
        terms, stored = self.request.keywords is not None, self.view.snapshot.manifest.segments
        read = [*READS[self.name], *["classes"] * any(query.model for query in self.queries), *["terms"] * terms]
        return {
            "plan": f"{self.name}+keywords" if self.is_fused else self.name,
            "needs_file": bool(self.from_file),
            "from_index": [*read, *["columns"] * bool(self.columns)],
            "from_file": self.from_file,
            "segments": len(stored),
            "tail_rows": self.view.snapshot.index.starts[-1] - sum(map(len, stored)),
            "candidates": int(self.index.allowed().sum()),
            "hits": hits,
        }


def choose(view: View, request: Request, threads: int = 1, db: Transaction | None = None) -> Plan:
    """Checks the request against the store. A plan that needs the file can run only if it was chosen with `db`."""
    stored, modality, as_of = view.catalog, request.modality, request.as_of
    request = request.ranked(stored, view.ranks)
    if as_of and as_of > stored.last.round:
        raise InputError(f"There is no round {as_of}. The last is {stored.last.round}.")
    if not stored.settings.keep_features and request.reads_vectors:
        stored.require_features(Message(Option("rank", request.rank) if request.by_cosine else "rerank"))
    plan = Plan(_name(request), request, view, view.index, fetch.column_names(view, request.columns), threads)
    needs = plan.from_file
    if request.vectors is not None and modality is not None:
        plan.queries = [Query(modality, matrix(request.vectors, modality, stored.modalities[modality].width))]
    if as_of and as_of < stored.relabelled_in:
        db = db and replace(db, as_of=as_of)
        if (then := view.earlier.get(as_of)) is None:
            needs.append("history")
        plan.view = then or (view.as_of(as_of, db) if db else view)
    if wanted := request.filter(stored):
        if needs or (index := plan.view.filtered_without_file(wanted)) is None:
            needs.append("filter")
            index = plan.view.filtered(wanted, db) if db else view.index
        plan.index = index
    if plan.queries and not request.by_cosine:
        plan.functions = view.functions(str(modality), request.last_k, as_of)
        if plan.functions is None:
            needs.append("hash functions")
            plan.functions = view.functions(str(modality), request.last_k, as_of, db)
    if as_of and _blends(request) and as_of not in plan.view.models:
        needs.append("class model")
    if _reads_true_vectors(plan) or (plan.columns and fetch.has_vectors(view, plan.columns)):
        needs.append("vectors")
        plan.db = db
    return plan if needs and db is None else completed(plan, db)


def _name(request: Request) -> Name:
    if request.by_cosine:
        return "exact" if request.exact else "sketches"
    return "keywords" if request.by_keywords_alone else "rerank" if request.rerank else "codes"


def _blends(request: Request) -> bool:
    return request.rank == "blend" and request.label_weight != 0 and request.by_cosine


def _reads_true_vectors(plan: Plan) -> bool:
    """Seen from the centre of `rerank`, a vector that lies very near it has no direction that a sketch could keep."""
    request = plan.request
    if plan.name == "exact" or ((request.id is not None or request.like or request.unlike) and _by_vectors(plan)):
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


def completed(plan: Plan, db: Transaction | None = None) -> Plan:
    """With its queries as they are searched. `db` is needed for stored items' vectors, and for an earlier round."""
    request, view = plan.request, plan.view
    if ids := request.id or request.like + request.unlike:
        rows, arrivals = zip(*fetch.find(view, ids), strict=True)
        codes, bits = np.vstack([*map(view.index.code, rows)]), view.catalog.settings.bits
        own = fetch.own_vectors(db, view, request, ids, arrivals) if db and _by_vectors(plan) else None
        asked = plan.queries[0].vectors if plan.queries else None
        if request.id:
            plan.queries = [
                Query(name, vector, None, arrivals[row], examples.votes(codes[[row]], 1, bits))
                for row, (name, vector) in enumerate(own or [(request.modality, None)] * len(ids))
            ]
        elif own:
            plan.queries = [Query(own[0][0], examples.combined(asked, own, request))]
            plan.functions = None if request.by_cosine else view.functions(own[0][0], request.last_k, request.as_of, db)
        elif asked is None and request.last_k:
            raise InputError("These examples count by their stored codes, so ", Option("last_k"), " needs a query.")
        else:
            plan.queries = [Query(request.modality, asked, votes=examples.votes(codes, len(request.like), bits))]
        if not request.id:
            plan.index = examples.without(plan.index, ids, view.catalog)
    if plan.is_fused:
        if (given := len(request.keywords)) not in (1, count := len(plan.each_query())):
            raise InputError(
                Option("keywords"), f" has {given:,} strings for {count:,} queries. Give one, or one for each."
            )
        plan.request = request.changed(keywords=request.keywords * count if given == 1 else request.keywords)
    for place, query in enumerate(plan.queries if _blends(request) else ()):
        model = view.class_models(request.as_of, db)[str(query.modality)]
        if model.calibration.label_weight if request.label_weight is None else request.label_weight:
            plan.queries[place] = query._replace(model=model)
    return plan
