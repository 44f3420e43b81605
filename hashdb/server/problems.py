"""Every error a caller can cause, as a status and one sentence in `detail`."""

import json
import re

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse

from hashdb.errors import BusyError, Error, InputError, Option, spelled
from hashdb.server.bodies import Alter, Ingest, Search, Sync, Update
from hashdb.write.update import Clash

SHOWN_CHARACTERS = 1000
_WRITING = Ingest.model_fields | Update.model_fields | Sync.model_fields | Alter.model_fields


def in_json_terms(text: str) -> str:
    """A request has only some of the options. A later sentence that advises another is left out."""

    def spell(option: Option) -> str:
        if option.name in _WRITING or (option.name in Search.model_fields and option.value is None):
            return f'"{option.name}"' + ("" if option.value is None else f": {json.dumps(option.value)}")
        return f"\0{option}"

    return re.sub(r"(?<=\.) [^.\0]*\0[^.]*\.", "", spelled(text, spell)).replace("\0", "")


async def refused(request: Request, error: Error) -> JSONResponse:
    if isinstance(error, BusyError):
        return _problem(503, error.message, {"Retry-After": "1"})
    status = 409 if isinstance(error, Clash) else 400 if isinstance(error, InputError) else 500
    return _problem(status, in_json_terms(error.message))


async def malformed(request: Request, error: RequestValidationError) -> JSONResponse:
    """FastAPI's own answer repeats the input, which may be huge or hold a NaN that JSON cannot."""
    first = error.errors()[0]
    if first["type"] == "json_invalid" or (first["loc"][0] == "body" and isinstance(error.body, bytes | None)):
        return _problem(400, "The body must be a JSON object, sent with 'Content-Type: application/json'.")
    # A union reports each of its alternatives, under a name that is not a field of the request.
    place = ".".join(str(part) for part in first["loc"][1:] if not str(part).startswith("constrained-"))
    return _problem(400, f"{place or 'The request'}: {first['msg'].removeprefix('Value error, ')}.")


def _problem(status: int, detail: str, headers: dict[str, str] | None = None) -> JSONResponse:
    return JSONResponse({"detail": detail[:SHOWN_CHARACTERS]}, status, headers)
