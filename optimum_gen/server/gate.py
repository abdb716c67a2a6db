"""What every request passes first: where it comes from, the API key, and the log."""

import hmac
import logging
import re
import time

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from optimum_gen.parallel.placement import is_loopback
from optimum_gen.server.errors import ApiError
from optimum_gen.server.metrics import Metrics
from optimum_gen.server.settings import Settings

logger = logging.getLogger(__name__)

OPEN_PATH = "/health"
POLLED_PATHS = (OPEN_PATH, "/metrics")


class Gate:
    def __init__(self, app: ASGIApp, paths: list[str], settings: Settings, metrics: Metrics) -> None:
        """Only `paths` are named in the log and the metrics: any other might hold a prompt or a key."""
        self._app, self._paths, self._metrics = app, paths, metrics
        self._settings = settings
        self._key = None if settings.api_key is None else settings.api_key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status = time.monotonic(), 500

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        refusal = self._refusal(scope)
        app = self._app if refusal is None else refusal.response()
        try:
            await app(scope, receive, send_and_note)
        finally:
            route = scope["path"] if scope["path"] in self._paths else "other"
            self._metrics.responses.labels(route, status).inc()
            if route not in POLLED_PATHS:
                logger.info("%s %d in %.3f s", route, status, time.monotonic() - started)

    def _refusal(self, scope: Scope) -> ApiError | None:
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
        if scope["path"] != OPEN_PATH and not self._has_key(scope):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            return ApiError(message, status=401, code="invalid_api_key")
        return None

    def _allows_origin(self, origin: str) -> bool:
        """A browser sends any page's simple POST without asking first. CORS only hides the answer from the page."""
        allowed = self._settings.allowed_origins or ()
        return origin in allowed or "*" in allowed

    def _allows_host(self, host: str) -> bool:
        """A page can have its own name resolve to loopback, and then call the server as its own origin."""
        name = re.sub(r":\d*$", "", host).strip("[]").lower()
        return not self._settings.is_local_only or is_loopback(name) or name == self._settings.host.lower()

    def _has_key(self, scope: Scope) -> bool:
        if self._key is None:
            return True
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(key.strip(), self._key)
