"""Who may use the server."""

import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from ipaddress import ip_address

from fastapi import HTTPException

from hashdb.errors import InputError

TOKEN_CHARACTERS = 16
#: These hold nothing from the store, and the page must load before it can ask for the token.
PUBLIC = re.compile(r"/|/health|/openapi\.json|/page/[\w.]+")
HOST = re.compile(r"(?:\[(?P<address>[\da-f:.]+)\]|(?P<name>[\w.-]+))(?::\d+)?")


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
