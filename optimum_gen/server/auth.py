"""Who may call the server: the checks of a request's origin, host and API key."""

import hmac
import re
from collections.abc import Mapping

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from optimum_gen.parallel.placement import is_loopback
from optimum_gen.server.errors import ApiError
from optimum_gen.server.responder import Route
from optimum_gen.server.settings import Settings

OPEN_PATH = "/health"


class AuthMiddleware:
    """Refuses a request from the wrong origin or host, or without the API key, before its body is read."""

    def __init__(self, app: ASGIApp, routes: Mapping[str, Route], settings: Settings) -> None:
        self._app = app
        self._routes = routes
        self._settings = settings
        self._key = None if settings.api_key is None else settings.api_key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = self._routes.get(scope["path"])
        refusal = self._refusal(scope, route)
        if refusal is None:
            await self._app(scope, receive, send)
        else:
            response = refusal.response(route.error_body if route else None)
            await response(scope, receive, send)

    def _refusal(self, scope: Scope, route: Route | None) -> ApiError | None:
        headers = Headers(scope=scope)
        if not all(map(self._allows_origin, headers.getlist("origin"))):
            message = "Pages from this Origin may not call the server. Its operator can list it in --allowed_origins."
            return ApiError(message, status=403, code="origin_not_allowed")
        if not all(map(self._allows_host, headers.getlist("host"))):
            message = (
                "Without an API key, the server answers only as localhost or a loopback address. "
                "For another Host, start it with --api_key or --allow_unauthenticated."
            )
            return ApiError(message, status=403, code="host_not_allowed")
        if scope["path"] != OPEN_PATH and not self._has_key(scope, route):
            other_way = f" or `{route.key_header}: KEY`" if route and route.key_header else ""
            message = f"The API key is missing or wrong. Send it as `Authorization: Bearer KEY`{other_way}."
            return ApiError(message, status=401, code="invalid_api_key")
        return None

    def _allows_origin(self, origin: str) -> bool:
        # A browser sends any page's simple POST without asking first. CORS only hides the answer from the page.
        allowed = self._settings.allowed_origins or ()
        return origin in allowed or "*" in allowed

    def _allows_host(self, host: str) -> bool:
        # A page can have its own name resolve to loopback, and then call the server as its own origin.
        name = re.sub(r":\d*$", "", host).strip("[]").lower()
        return not self._settings.is_local_only or is_loopback(name) or name == self._settings.host.lower()

    def _has_key(self, scope: Scope, route: Route | None) -> bool:
        if self._key is None:
            return True
        if route is not None and route.key_header is not None:
            bare_key = dict(scope["headers"]).get(route.key_header.lower().encode(), b"")
            if hmac.compare_digest(bare_key.strip(), self._key):
                return True
        key = bearer_key(scope)
        return bool(key) and hmac.compare_digest(key, self._key)


def bearer_key(scope: Scope) -> bytes:
    """The API key in a request's `Authorization` header. It is empty if there is none."""
    scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
    return key.strip() if scheme.lower() == b"bearer" else b""
