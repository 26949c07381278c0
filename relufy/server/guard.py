"""Access control. Every request passes through it before its body is read."""

import hmac
from collections.abc import Collection
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from relufy.server.errors import ApiError


@dataclass(frozen=True)
class Access:
    api_key: str | None
    hosts: Collection[str] | None  # The allowed names in the Host header, or None to allow any.
    origins: Collection[str] = ()  # The web origins that may call the server.


def host_name(host: str) -> str:
    """Return a Host header without its port."""
    name, _, port = host.lower().rpartition(":")
    return name if name and port.isdigit() else host.lower()


class Guard:
    """Middleware that checks the Host header, the Origin header and the API key.

    A web page can send requests to this machine, but the browser then adds an Origin header. A page that uses DNS
    rebinding to point its own name at this machine may send no Origin, but that name then appears in the Host header.
    """

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        rejection = self._rejection(Headers(scope=scope), scope["path"])
        await (rejection.response() if rejection else self._app)(scope, receive, send)

    def _rejection(self, headers: Headers, path: str) -> ApiError | None:
        access = self._access
        host = headers.get("host", "").lower()
        origin = headers.get("origin")
        if access.hosts is not None and host_name(host) not in access.hosts:
            advice = "Use localhost or 127.0.0.1, or to allow that name, serve with --allow-host NAME."
            return ApiError(403, f"The Host header {host!r:.80} does not name this machine. {advice}")
        # The server serves no pages, so an Origin equal to the Host can only come from a program that sets it.
        if origin is not None and origin.lower() not in (f"http://{host}", *access.origins):
            return ApiError(403, "Requests from this Origin are refused. To allow it, serve with --allow-origin.")
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if access.api_key is None or path == "/health":
            return None
        if scheme.lower() == "bearer" and hmac.compare_digest(key.strip().encode(), access.api_key.encode()):
            return None
        return ApiError(
            401, "The API key is wrong or missing. Send 'Authorization: Bearer KEY'.", None, "invalid_api_key"
        )
