"""Every error a caller can cause, as a status and one sentence in `detail`."""

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse

from hashdb.errors import BusyError, InputError

SHOWN_CHARACTERS = 1000


async def refused(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, BusyError):
        return _problem(503, str(error), {"Retry-After": "1"})
    return _problem(400 if isinstance(error, InputError) else 500, str(error))


async def malformed(request: Request, error: RequestValidationError) -> JSONResponse:
    """FastAPI's own answer repeats the input, which may be huge or hold a NaN that JSON cannot."""
    first = error.errors()[0]
    if first["type"] == "json_invalid" or isinstance(error.body, bytes | None):
        return _problem(400, "The body must be a JSON object, sent with 'Content-Type: application/json'.")
    # A union reports each of its alternatives, under a name that is not a field of the request.
    place = ".".join(str(part) for part in first["loc"][1:] if not str(part).startswith("constrained-"))
    return _problem(400, f"{place or 'The request'}: {first['msg'].removeprefix('Value error, ')}.")


def _problem(status: int, detail: str, headers: dict[str, str] | None = None) -> JSONResponse:
    return JSONResponse({"detail": detail[:SHOWN_CHARACTERS]}, status, headers)
