"""The application, which turns every error that a caller can cause into a status and one sentence in `detail`."""

from importlib.metadata import version
from pathlib import Path

from anyio import CapacityLimiter
from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles

from hashdb.errors import BusyError, Error, InputError
from hashdb.server import answers, reads, writes
from hashdb.server.access import Access, Guard
from hashdb.store import Store
from hashdb.write.update import Clash

PAGE = Path(__file__).with_name("page")
SHOWN_CHARACTERS = 1000


def create(store: Store, access: Access, writable: bool) -> FastAPI:
    app = FastAPI(
        title="hashdb",
        version=version("hashdb"),
        # FastAPI's documentation pages load their scripts from outside.
        docs_url=None,
        redoc_url=None,
        responses={status: {"model": answers.Problem} for status in ("4XX", "5XX")},
        exception_handlers={Error: _refused, RequestValidationError: _malformed},
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.store, app.state.writable, app.state.prompt = store, writable, CapacityLimiter(reads.PROMPT_THREADS)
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
    app.include_router(reads.router, dependencies=described)
    app.include_router(writes.router, dependencies=described if writable else [*described, Depends(_refuse_writes)])
    return app


async def _refuse_writes() -> None:
    raise HTTPException(403, "This server is read-only. Start it with --writable to change the store.")


async def _refused(request: Request, error: Error) -> JSONResponse:
    if isinstance(error, BusyError):
        return _problem(503, error.message, {"Retry-After": "1"})
    status = 409 if isinstance(error, Clash) else 400 if isinstance(error, InputError) else 500
    return _problem(status, answers.in_json_terms(error.message))


async def _malformed(request: Request, error: RequestValidationError) -> JSONResponse:
    """FastAPI's own answer repeats the input, which may be huge or hold a NaN that JSON cannot."""
    first = error.errors()[0]
    if first["type"] == "json_invalid" or (first["loc"][0] == "body" and isinstance(error.body, bytes | None)):
        return _problem(400, "The body must be a JSON object, sent with 'Content-Type: application/json'.")
    # A union reports each of its alternatives, under a name that is not a field of the request.
    place = ".".join(str(part) for part in first["loc"][1:] if not str(part).startswith("constrained-"))
    return _problem(400, f"{place or 'The request'}: {first['msg'].removeprefix('Value error, ')}.")


def _problem(status: int, detail: str, headers: dict[str, str] | None = None) -> JSONResponse:
    return JSONResponse({"detail": detail[:SHOWN_CHARACTERS]}, status, headers)
