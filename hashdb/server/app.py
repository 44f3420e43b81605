"""The routes. Those that may wait for the store are not `async`, so that each runs in a thread of its own."""

from datetime import UTC
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Query, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles

from hashdb.errors import Error
from hashdb.report import Report
from hashdb.server import answers, bodies, browsing, labels, problems, searching, writing
from hashdb.server.access import Access
from hashdb.server.guard import Guard
from hashdb.storage.browsing import label_counts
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
    app.include_router(_reading(store, writable), dependencies=described)
    app.include_router(labels.router(store), dependencies=described)
    app.include_router(browsing.router(store), dependencies=described)
    app.include_router(_writing(store), dependencies=described if writable else [*described, Depends(_refuse_writes)])
    return app


def _reading(store: Store, writable: bool) -> APIRouter:
    router, searches = APIRouter(), searching.Searches(store)

    @router.post("/search", response_model=answers.Hits)
    async def search(asked: bodies.Search) -> Response:
        """The k nearest items to each query, by distance and then by arrival."""
        return Response(await searches.answer(asked), media_type="application/json")

    @router.post("/get", response_model=answers.Items)
    def get(asked: bodies.Get) -> Response:
        """Items by their ids, in the order asked."""
        return Response(searching.get(store, asked), media_type="application/json")

    @router.get("/info")
    def info() -> answers.Info:
        """Counts, modalities, metadata columns and settings."""
        found = store.info()
        return answers.Info.model_validate(found | {"store": Path(found["store"]).name, "writable": writable})

    @router.get("/rounds")
    def rounds() -> list[answers.Round]:
        """Every round, in order."""
        rows = store.rounds().to_pylist()
        return [answers.Round(**row | {"ingested_at": row["ingested_at"].replace(tzinfo=UTC)}) for row in rows]

    @router.get("/labels")
    def labels(as_of: Annotated[int | None, Query(ge=1)] = None) -> list[answers.Label]:
        """Every label that an item has, or had in that round, in order."""
        with store.searcher.database.reading() as (db, stored):
            counts = label_counts(db, stored, as_of)
        return [answers.Label(label=label, items=items, example=example) for label, items, example in counts]

    return router


def _writing(store: Store) -> APIRouter:
    router = APIRouter()

    @router.post("/ingest")
    def ingest(asked: bodies.Ingest) -> answers.Ingested:
        """Adds the items as one round, whole or not at all. Needs `--writable`."""
        return answers.Ingested(**_fields(writing.ingest(store, asked)))

    @router.post("/add")
    def add(asked: bodies.Add) -> answers.Added:
        """Stores a few items at once. The server trains on them later. Needs `--writable`."""
        return answers.Added(**_fields(writing.add(store, asked)))

    @router.post("/update")
    def update(asked: bodies.Update) -> answers.Updated:
        """Sets labels and metadata by id. Needs `--writable`."""
        return answers.Updated(**_fields(writing.update(store, asked)))

    @router.post("/delete")
    def delete(asked: bodies.Delete) -> answers.Deleted:
        """If any id is unknown, none is deleted, unless `missing` is `skip`. Needs `--writable`."""
        return answers.Deleted(deleted=store.delete(asked.ids, missing=asked.missing))

    @router.post("/train")
    def train() -> answers.Ingested:
        """Learns now from the added items that wait. Needs `--writable`."""
        return answers.Ingested(**_fields(store.train()))

    @router.post("/compact", status_code=204)
    def compact() -> None:
        """Gives back the space of deleted items, and erases their data. Needs `--writable`."""
        store.compact()

    return router


def _fields(report: Report) -> dict[str, Any]:
    return vars(report) | {"ids": [*map(str, report.ids)], "notes": [*map(problems.in_json_terms, report.notes)]}


async def _refuse_writes() -> None:
    raise HTTPException(403, "This server is read-only. Start it with --writable to change the store.")
