"""The routes that read. Those that may wait for the store are not `async`, so that each has a thread of its own."""

import base64
import zlib
from contextlib import suppress
from datetime import UTC
from difflib import get_close_matches
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, get_args

import pyarrow as pa
import pyarrow.compute as pc
from anyio import to_thread
from fastapi import APIRouter, Depends, Query, Response
from fastapi.requests import HTTPConnection

from hashdb.arrays import to_python
from hashdb.errors import BusyError, InputError
from hashdb.labels import Questions
from hashdb.schema import Catalog, Content, Modality, normalize_label
from hashdb.search.fetch import check_size
from hashdb.search.request import Request
from hashdb.server import answers, bodies
from hashdb.server.bodies import MAX_ANSWER_BYTES
from hashdb.settings import Rank
from hashdb.storage import catalog, entries, features, filters, history
from hashdb.storage.filters import Filter
from hashdb.storage.transaction import Transaction, literal, quoted
from hashdb.store import Store

#: One query for up to this many hits takes less time than handing it to a thread would.
INSTANT_HITS = 100
#: Threads for searches that never wait. Those that do use the server's common ones, and may fill them all.
PROMPT_THREADS = 16
#: What a thumbnail counts toward an answer's size. Few are larger.
THUMBNAIL_BYTES = 2**14
#: The share of their letters that two labels have in common, from which one may be a slip for the other.
NEAR = 0.75
_SAME_IN_BOTH = bodies.Search.model_fields.keys() & Request.__annotations__.keys() - {"vectors"}


async def _store(http: HTTPConnection) -> Any:
    return http.app.state.store


Served = Annotated[Store, Depends(_store)]
router = APIRouter()


@router.post("/search", response_model=answers.Hits | answers.Plan)
async def search(http: HTTPConnection, asked: bodies.Search) -> Response:
    """The k nearest items to each query, by distance and then by arrival."""
    store, same = http.app.state.store, {name: getattr(asked, name) for name in _SAME_IN_BOTH}
    same |= {"label": asked.labels or None, "conditions": asked.conditions if asked.filters else None}
    request = Request(**same, vectors=asked.query, most_bytes=MAX_ANSWER_BYTES)
    # A search waits if it needs the file, so it is first tried in the two ways that never do.
    if not (asked.thumbnails or asked.explain):
        if _is_small(asked) and (found := store.searcher.search_if_instant(request)) is not None:
            return _sent(answers.Hits(hits=_items(found)))
        with suppress(BusyError):
            return await to_thread.run_sync(_search, store, asked, request, False, limiter=http.app.state.prompt)
    return await to_thread.run_sync(_search, store, asked, request, True)


def _is_small(asked: bodies.Search) -> bool:
    plain = asked.keywords is None and not any((asked.texts, asked.pictures, asked.group_by, asked.like, asked.unlike))
    return plain and asked.queries == 1 and asked.k + asked.offset <= INSTANT_HITS


def _search(store: Store, asked: bodies.Search, request: Request, wait: bool) -> Response:
    _check_queries(stored := store.searcher.catalog(wait), asked)
    if asked.explain:
        return _sent(answers.Plan(**store.searcher.explain(request)))
    return _sent(answers.Hits(hits=_described(store, stored, store.searcher.search(request, wait), asked.thumbnails)))


def _check_queries(stored: Catalog, asked: bodies.Search | bodies.Classify) -> None:
    if asked.modality is not None and (asked.texts or asked.pictures):
        content: Content = "text" if asked.texts else "pictures"
        modality = stored.modality(asked.modality)
        if not (modality.encoder and modality.encoder.takes(content)):
            require_content(asked.modality, modality, content)


def require_content(name: str, modality: Modality, content: Content) -> None:
    """Keeps a request's strings away from any modality that would read them as paths."""
    if (own := modality.encoder and modality.encoder.content) != content:
        raise InputError(f"The modality {name!r} takes vectors{f' or {own}' if own else ''}, not {content}.")


@router.post("/get", response_model=answers.Items)
def get(store: Served, asked: bodies.Get) -> Response:
    """Items by their ids, in the order asked."""
    found = store.searcher.get(asked.ids, asked.columns, asked.missing, MAX_ANSWER_BYTES)
    return _sent(answers.Items(items=_described(store, store.searcher.catalog(), found, asked.thumbnails)))


@router.get("/info")
def info(store: Served, http: HTTPConnection) -> answers.Info:
    """Counts, modalities, metadata columns and settings."""
    found = store.info() | {"writable": http.app.state.writable}
    del found["source"]  # a path or a query, and the server's own business
    return answers.Info.model_validate(found | {"store": Path(found["store"]).name})


@router.get("/rounds")
def rounds(store: Served) -> list[answers.Round]:
    """Every round, in order."""
    rows = store.rounds().to_pylist()
    return [answers.Round(**row | {"ingested_at": row["ingested_at"].replace(tzinfo=UTC)}) for row in rows]


@router.get("/labels")
def labels(store: Served, as_of: Annotated[int | None, Query(ge=1)] = None) -> list[answers.Label]:
    """Every label that an item has, or had in that round, in order."""
    with store.searcher.database.reading() as (db, stored):
        until = Filter(None, as_of=as_of).sql() or "true"
        each = f"SELECT id, unnest(labels) AS label FROM {_entries(db, stored, as_of)} WHERE {until}"
        counts = "SELECT label, count(*) AS items, min(id)::VARCHAR AS example"
        return _rows(db.table(f"{counts} FROM ({each}) GROUP BY label ORDER BY label"))


@router.post("/classify")
def classify(store: Served, asked: bodies.Classify) -> answers.Predictions:
    """The k likeliest labels of each query, the likeliest first."""
    _check_queries(store.searcher.catalog(), asked)
    return answers.Predictions(predictions=_rows(store.classify(asked.modality, asked.query, asked.k)))


@router.post("/duplicates")
def duplicates(store: Served, asked: bodies.Duplicates) -> answers.Pairs:
    """Pairs of items whose vectors are nearly the same, the nearest first."""
    # `Store.duplicates` would gather a hundred times as many pairs before it refused.
    ids = store.searcher.ask(lambda view: view.index.table(["id"])[0])
    longest = pc.max(pc.binary_length(ids.cast(pa.string()))).as_py() or 1
    most = min(bodies.MAX_PAIRS, MAX_ANSWER_BYTES // (2 * longest))
    return answers.Pairs(pairs=_rows(Questions(store.searcher).duplicates(asked.modality, asked.radius, most)))


@router.post("/audit")
def audit(store: Served, asked: bodies.Review) -> answers.Doubts:
    """The labels that look wrong, the worst first."""
    return answers.Doubts(items=_rows(store.audit(asked.modality, asked.k)))


@router.post("/suggest")
def suggest(store: Served, asked: bodies.Review) -> answers.Suggestions:
    """The unlabelled items most worth labelling."""
    return answers.Suggestions(items=_rows(store.suggest(asked.modality, asked.k)))


# Only the page uses those under /ui. They are left out of the API's description, and may change in any release.


@router.get("/ui/commit", include_in_schema=False)
def commit(store: Served) -> str:
    """Changes with every write. Asking does not open a file that has not changed."""
    return store.searcher.catalog(wait=False).commit.token


@router.get("/ui/defaults", include_in_schema=False)
def defaults(store: Served) -> dict[str, Any]:
    """By modality, the rank of a search that names none; the ranks that the page offers; and whether keywords work."""
    view = store.searcher.view()
    has_text = any("VARCHAR" in kind for kind in view.catalog.metadata.values())
    # A search by an item cannot be soft.
    offered = [rank for rank in get_args(Rank) if rank != "soft" and view.catalog.settings.keep_features]
    return {"ranks": view.ranks, "offered": offered, "keywords": has_text and find_spec("tantivy") is not None}


@router.post("/ui/browse", include_in_schema=False)
def browse(store: Served, asked: bodies.Browse) -> Response:
    """The first k to arrive of the items that pass, and how many pass."""
    with store.searcher.database.reading() as (db, stored):
        named = asked.name and f"contains(lower(id::VARCHAR), lower({literal(asked.name)}))"
        labelled = asked.label and Filter(None, (asked.label,)).sql()
        wanted = Filter(" AND ".join(filter(None, [asked.sql(stored), named, labelled])) or None, as_of=asked.as_of)
        columns = {name: quoted(name) for name in ("arrival", "id", "labels", "round", *stored.metadata)}
        with filters.selected(db, stored, wanted, columns, _entries(db, stored, asked.as_of)) as rows:
            [(total,)] = rows.count("*").fetchall()
            found = rows.order("arrival").limit(asked.k).to_arrow_table().drop_columns("arrival")
    return _sent(answers.Listing(items=_described(store, stored, found, thumbnails=True), total=total))


@router.post("/ui/spelling", include_in_schema=False)
def spelling(store: Served, asked: bodies.Spell) -> dict[str, Any]:
    """The label as it would be stored, or null; its items; and for a new one, another that it may be a slip for."""
    with store.searcher.database.reading() as (db, _):
        label, counts = normalize_label(asked.text), catalog.label_counts(db)
    if label is None or label in counts:
        return {"label": label, "items": counts.get(label or "", 0), "near": None}
    typed, others = label.casefold(), {own.casefold(): own for own in counts if own != asked.besides}
    near = get_close_matches(typed, others, 1, NEAR) or [own for own in others if sorted(own) == sorted(typed)]
    return {"label": label, "items": 0, "near": others[near[0]] if near else None}


@router.post("/ui/original", include_in_schema=False)
def original(store: Served, asked: bodies.ItemFile) -> dict[str, Any]:
    """The file that an item's first picture came from. It is sent only while its bytes are those that were ingested."""
    with store.searcher.database.reading() as (db, stored):
        arrivals = entries.arrivals_of(db, stored.id_type, [asked.id])
        each = (features.pictures(db, name, arrivals, "path, fingerprint").to_pylist()[0] for name in stored.modalities)
        found = next((own for own in each if own["path"]), None)
    if not (found and asked.picture):
        return {"path": found and found["path"], "picture": None}
    with suppress(OSError):
        if (file := Path(found["path"])).is_file():
            check_size(file.stat().st_size, MAX_ANSWER_BYTES)
            if zlib.crc32(content := file.read_bytes()) == found["fingerprint"]:
                return {"path": found["path"], "picture": base64.b64encode(content).decode()}
    raise InputError("The file has been moved or changed since it was ingested.")


def _entries(db: Transaction, stored: Catalog, as_of: int | None) -> str:
    """With the labels that they had in that round."""
    if as_of is None or as_of >= stored.relabelled_in:
        return f"{db}.hashdb_entries"
    return history.with_current(db, stored, as_of)


def _rows(found: pa.Table) -> list[Any]:
    check_size(found.nbytes, MAX_ANSWER_BYTES)
    return list(found.to_pylist())


def _described(store: Store, stored: Catalog, found: pa.Table, thumbnails: bool) -> list[Any]:
    pictured = thumbnails and any(own.has_pictures for own in stored.modalities.values())
    check_size(found.nbytes + pictured * THUMBNAIL_BYTES * len(found), MAX_ANSWER_BYTES)
    rows = _items(found, *stored.modalities.keys() - stored.metadata.keys())
    for row, jpeg in zip(rows, store.thumbnails(found["id"]) if thumbnails else (), strict=False):
        row["thumbnail"] = base64.b64encode(jpeg).decode() if jpeg else None
    return rows


def _items(found: pa.Table, *vectors: str) -> list[Any]:
    """`vectors` names the columns that are modalities."""
    names, rows = found.column_names, []
    for values in zip(*map(to_python, found.columns), strict=True):
        fields: dict[str, Any] = {}
        for name, value in zip(names, values, strict=True):
            if name in ("query", "id", "distance", "labels", "round"):
                fields[name] = value
            else:
                fields.setdefault("vectors" if name in vectors else "metadata", {})[name] = value
        rows.append(fields)
    return rows


def _sent(answer: answers.Answer) -> Response:
    """Without the fields that were not asked for."""
    return Response(answer.model_dump_json(exclude_unset=True), media_type="application/json")
