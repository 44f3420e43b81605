"""The routes. Those that may wait for the store are not `async`, so that each runs in a thread of its own."""

from datetime import UTC
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, get_args

import pyarrow as pa
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Query, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles

from hashdb.errors import Error
from hashdb.report import Report
from hashdb.search.fetch import check_size
from hashdb.server import answers, bodies, problems, reads, writes
from hashdb.server.access import Access, Guard
from hashdb.settings import Rank
from hashdb.store import Store

PAGE = Path(__file__).with_name("page")


def create(store: Store, access: Access, writable: bool) -> FastAPI:
    app = FastAPI(
        title="hashdb",
        version=version("hashdb"),
        # FastAPI's documentation pages load their scripts from outside.
        docs_url=None,
        redoc_url=None,
        responses={status: {"model": answers.Problem} for status in ("4XX", "5XX")},
        exception_handlers={Error: problems.refused, RequestValidationError: problems.malformed},
        generate_unique_id_function=lambda route: route.name,
    )
    app.add_middleware(Guard, access=access)
    app.mount("/page", StaticFiles(directory=PAGE))

    @app.get("/", include_in_schema=False)
    async def page() -> FileResponse:
        return FileResponse(PAGE / "index.html")

    @app.get("/health")
    async def health() -> answers.Health:
        """Answers without touching the store."""
        return answers.Health(status="ok")

    # The guard checks the token. This only puts it in the OpenAPI description.
    described = [Depends(HTTPBearer(auto_error=False))] if access.token else []
    reading = _read_routes(store, writable), _label_routes(store), _page_routes(store)
    for router in (*reading, _write_routes(store, writable)):
        app.include_router(router, dependencies=described)
    return app


def _read_routes(store: Store, writable: bool) -> APIRouter:
    router, searches = APIRouter(), reads.Searches(store)

    @router.post("/search", response_model=answers.Hits | answers.Plan)
    async def search(asked: bodies.Search) -> Response:
        """The k nearest items to each query, by distance and then by arrival."""
        return Response(await searches.answer(asked), media_type="application/json")

    @router.post("/get", response_model=answers.Items)
    def get(asked: bodies.Get) -> Response:
        """Items by their ids, in the order asked."""
        return Response(reads.get(store, asked), media_type="application/json")

    @router.get("/info")
    def info() -> answers.Info:
        """Counts, modalities, metadata columns and settings."""
        found = store.info()
        del found["source"]  # a path or a query, and the server's own business
        return answers.Info.model_validate(found | {"store": Path(found["store"]).name, "writable": writable})

    @router.get("/rounds")
    def rounds() -> list[answers.Round]:
        """Every round, in order."""
        rows = store.rounds().to_pylist()
        return [answers.Round(**row | {"ingested_at": row["ingested_at"].replace(tzinfo=UTC)}) for row in rows]

    @router.get("/labels")
    def labels(as_of: Annotated[int | None, Query(ge=1)] = None) -> list[answers.Label]:
        """Every label that an item has, or had in that round, in order."""
        return reads.labels(store, as_of)

    return router


def _label_routes(store: Store) -> APIRouter:
    router = APIRouter()

    @router.post("/classify")
    def classify(asked: bodies.Classify) -> answers.Predictions:
        """The k likeliest labels of each query, the likeliest first."""
        reads.check_queries(store.searcher.catalog(), asked)
        return answers.Predictions(predictions=_rows(store.classify(asked.modality, asked.query, asked.k)))

    @router.post("/duplicates")
    def duplicates(asked: bodies.Duplicates) -> answers.Pairs:
        """Pairs of items whose vectors are nearly the same, the nearest first."""
        return answers.Pairs(pairs=_rows(reads.duplicates(store, asked)))

    @router.post("/audit")
    def audit(asked: bodies.Review) -> answers.Doubts:
        """The labels that look wrong, the worst first."""
        return answers.Doubts(items=_rows(store.audit(asked.modality, asked.k)))

    @router.post("/suggest")
    def suggest(asked: bodies.Review) -> answers.Suggestions:
        """The unlabelled items most worth labelling."""
        return answers.Suggestions(items=_rows(store.suggest(asked.modality, asked.k)))

    return router


def _page_routes(store: Store) -> APIRouter:
    """Only the page uses these. They are left out of the API's description, and may change in any release."""
    router = APIRouter(prefix="/ui", include_in_schema=False)

    @router.get("/commit")
    def commit() -> str:
        """Changes with every write. Asking does not open a file that has not changed."""
        return store.searcher.catalog(wait=False).commit.token

    @router.get("/defaults")
    def defaults() -> answers.Defaults:
        view = store.searcher.view()
        has_text = any("VARCHAR" in kind for kind in view.catalog.metadata.values())
        # A search by an item cannot be soft.
        offered = [rank for rank in get_args(Rank) if rank != "soft" and view.catalog.settings.keep_features]
        keywords = has_text and find_spec("tantivy") is not None
        return answers.Defaults(ranks={**view.ranks}, offered=offered, keywords=keywords)

    @router.post("/browse")
    def browse(asked: bodies.Browse) -> Response:
        return Response(reads.browse(store, asked), media_type="application/json")

    @router.post("/spelling")
    def spelling(asked: bodies.Spell) -> answers.Spelling:
        return reads.spelling(store, asked)

    @router.post("/original")
    def original(asked: bodies.ItemFile) -> answers.Original:
        return reads.original(store, asked)

    return router


def _write_routes(store: Store, writable: bool) -> APIRouter:
    router = APIRouter(dependencies=[] if writable else [Depends(_refuse_writes)])

    @router.post("/ingest")
    def ingest(asked: bodies.Ingest) -> answers.Ingested:
        """Adds the items as one round, whole or not at all. Needs `--writable`."""
        return answers.Ingested(**_fields(writes.ingest(store, asked)))

    @router.post("/add")
    def add(asked: bodies.Add) -> answers.Added:
        """Stores a few items at once. The server trains on them later. Needs `--writable`."""
        return answers.Added(**_fields(writes.add(store, asked)))

    @router.post("/update")
    def update(asked: bodies.Update) -> answers.Updated:
        """Sets labels, metadata, words, pictures or vectors. Needs `--writable`."""
        return answers.Updated(**_fields(writes.update(store, asked)))

    @router.post("/delete")
    def delete(asked: bodies.Delete) -> answers.Deleted:
        """If any id is unknown, none is deleted, unless `missing` is `skip`. Needs `--writable`."""
        return answers.Deleted(deleted=store.delete(asked.ids, where=writes.where(store, asked), missing=asked.missing))

    @router.post("/sync")
    def sync(asked: bodies.Sync) -> answers.Synced:
        """Makes the store, or the part of it in scope, equal to these items. Needs `--writable`."""
        return answers.Synced(**_fields(writes.sync(store, asked)))

    @router.post("/rename-label")
    def rename_label(asked: bodies.RenameLabel) -> answers.Updated:
        """Renames a label, merges it into another, or takes it off every item. Needs `--writable`."""
        return answers.Updated(**_fields(writes.rename_label(store, asked)))

    @router.post("/alter")
    def alter(asked: bodies.Alter) -> answers.Altered:
        """Renames, drops or retypes columns and modalities, or pins the store's rank. Needs `--writable`."""
        return answers.Altered(**_fields(store.alter(**dict(asked))))

    @router.post("/reembed")
    def reembed(asked: bodies.Reembed) -> answers.Ingested:
        """Moves a modality to these vectors, which every item that has it must have. Needs `--writable`."""
        return answers.Ingested(**_fields(writes.reembed(store, asked)))

    @router.post("/train")
    def train() -> answers.Ingested:
        """Learns now from the added items that wait. Needs `--writable`."""
        return answers.Ingested(**_fields(store.train()))

    @router.post("/compact", status_code=204)
    def compact() -> None:
        """Gives back the space of deleted items, and erases their data. Needs `--writable`."""
        store.compact()

    @router.post("/ui/edit", include_in_schema=False)
    def edit(asked: bodies.Edit) -> int:
        return writes.edit(store, asked).updated

    @router.post("/ui/delete", include_in_schema=False)
    def delete_unchanged(asked: bodies.Seen) -> int:
        return writes.delete_unchanged(store, asked)

    return router


def _rows(found: pa.Table) -> list[Any]:
    check_size(found.nbytes, bodies.MAX_ANSWER_BYTES)
    return [row | {name: str(row[name]) for name in ("id", "other") if name in row} for row in found.to_pylist()]


def _fields(report: Report) -> dict[str, Any]:
    ids = {
        "ids": [*map(str, report.ids)],
        "examples": {what: [*map(str, own)] for what, own in report.examples.items()},
    }
    return vars(report) | ids | {"notes": [*map(problems.in_json_terms, report.notes)]}


async def _refuse_writes() -> None:
    raise HTTPException(403, "This server is read-only. Start it with --writable to change the store.")
