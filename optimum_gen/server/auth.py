"""Who may call the server: the checks of a request's origin, host and API key."""

import re
from collections.abc import Mapping

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from optimum_gen.parallel.placement import is_loopback
from optimum_gen.server.api_keys import Keyring
from optimum_gen.server.caller import bearer_key
from optimum_gen.server.errors import ApiError
from optimum_gen.server.responder import Route
from optimum_gen.server.settings import Settings

OPEN_PATH = "/health"
METRICS_PATH = "/metrics"


class AuthMiddleware:
    """Refuses a request from the wrong origin or host, or without an API key, before its body is read.

    It notes the name of the key as `scope["key_name"]`, which is empty where none is needed.
    """

    def __init__(self, app: ASGIApp, routes: Mapping[str, Route], settings: Settings) -> None:
        self._app = app
        self._routes = routes
        self._settings = settings
        self._keyring = Keyring(settings.keys) if settings.keys else None
        self._metrics_keyring = Keyring({"metrics": settings.metrics_key}) if settings.metrics_key else self._keyring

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
        key_name = self._key_name(scope, route)
        if key_name is None:
            kind = "metrics" if scope["path"] == METRICS_PATH and self._settings.metrics_key else "API"
            other_way = f" or `{route.key_header}: KEY`" if route and route.key_header else ""
            message = f"The {kind} key is missing or wrong. Send it as `Authorization: Bearer KEY`{other_way}."
            was_sent = bearer_key(scope) or _bare_key(scope, route)
            reason = f"The {kind} key is wrong." if was_sent else f"No {kind} key was sent."
            return ApiError(message, status=401, code="invalid_api_key", reason=reason)
        scope["key_name"] = key_name
        return None

    def _allows_origin(self, origin: str) -> bool:
        # A browser sends any page's simple POST without asking first. CORS only hides the answer from the page.
        allowed = self._settings.allowed_origins or ()
        return origin in allowed or "*" in allowed

    def _allows_host(self, host: str) -> bool:
        # A page can have its own name resolve to loopback, and then call the server as its own origin.
        name = re.sub(r":\d*$", "", host).strip("[]").lower()
        return not self._settings.is_local_only or is_loopback(name) or name == self._settings.host.lower()

    def _key_name(self, scope: Scope, route: Route | None) -> str | None:
        """None if the path needs a key, and the request has none that opens it."""
        keyring = self._metrics_keyring if scope["path"] == METRICS_PATH else self._keyring
        if keyring is None or scope["path"] == OPEN_PATH:
            return ""
        return keyring.name_of(_bare_key(scope, route)) or keyring.name_of(bearer_key(scope))


def _bare_key(scope: Scope, route: Route | None) -> bytes:
    """The key in the protocol's own header, such as Anthropic's x-api-key. It is empty if there is none."""
    if route is None or route.key_header is None:
        return b""
    return dict(scope["headers"]).get(route.key_header.lower().encode(), b"").strip()
