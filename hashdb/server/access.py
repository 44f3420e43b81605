"""Who may use the server, and how much they may send."""

import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from ipaddress import ip_address

from fastapi import HTTPException
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hashdb.errors import InputError
from hashdb.server.bodies import MAX_BODY_BYTES

TOKEN_CHARACTERS = 16
#: These hold nothing from the store, and the page must load before it can ask for the token.
PUBLIC = re.compile(r"/|/health|/openapi\.json|/page/[\w.]+")
HOST = re.compile(r"(?:\[(?P<address>[\da-f:.]+)\]|(?P<name>[\w.-]+))(?::\d+)?")
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


@dataclass(frozen=True)
class Access:
    token: str | None = field(default=None, repr=False)
    #: The host names that the server answers to. Addresses need not be listed.
    names: tuple[str, ...] = ("localhost",)

    def __post_init__(self) -> None:
        if self.token is not None and not re.fullmatch(rf"[!-~]{{{TOKEN_CHARACTERS},}}", self.token):
            raise InputError(
                f"A token needs {TOKEN_CHARACTERS} or more ASCII characters, and no spaces. "
                "Make one with: openssl rand -hex 16"
            )

    def check(self, path: str, headers: Mapping[str, str]) -> None:
        host = headers.get("host", "").lower()
        if not self._is_ours(host):
            raise HTTPException(403, f"This server does not answer to the host {host!r}. See --allow-host.")
        if "origin" in headers and headers["origin"].lower() not in (f"http://{host}", f"https://{host}"):
            raise HTTPException(403, "Pages from other origins may not use this server.")
        if self.token and not PUBLIC.fullmatch(path):
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not secrets.compare_digest(given.encode(), self.token.encode()):
                raise HTTPException(
                    401, "Send the server's token, as 'Authorization: Bearer TOKEN'.", {"WWW-Authenticate": "Bearer"}
                )

    def _is_ours(self, host: str) -> bool:
        """Any site can point a name of its own at this machine (DNS rebinding). It cannot do so with an address."""
        if not (match := HOST.fullmatch(host)):
            return False
        try:
            return ip_address(match["address"] or match["name"]).is_loopback or self.token is not None
        except ValueError:
            return match["name"] in map(str.lower, self.names)


def is_loopback(host: str) -> bool:
    """By its spelling alone. Any other name could come to mean another address."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@dataclass
class Guard:
    """The middleware that every request passes before its body is read."""

    app: ASGIApp
    access: Access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received = 0

        async def counted() -> Message:
            """A chunked body does not say how long it is."""
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            _check_size(received)
            return message

        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(HEADERS)
            await send(message)

        answer = self.app
        if scope["type"] != "lifespan":
            headers = Headers(scope=scope)
            try:
                self.access.check(scope["path"], headers)
                _check_size(int(headers.get("content-length", 0)))
            except HTTPException as refusal:
                answer = JSONResponse({"detail": refusal.detail}, refusal.status_code, refusal.headers)
        await answer(scope, counted, with_headers)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HTTPException(413, f"A request's body is limited to {MAX_BODY_BYTES // 2**20} MiB. Send less at a time.")
