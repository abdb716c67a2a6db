"""What every request passes first: the API key, and the log."""

import hmac
import logging
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from optimum_gen.server.errors import ApiError
from optimum_gen.server.metrics import Metrics

logger = logging.getLogger(__name__)

OPEN_PATH = "/health"
POLLED_PATHS = (OPEN_PATH, "/metrics")


class Gate:
    def __init__(self, app: ASGIApp, paths: list[str], api_key: str | None, metrics: Metrics) -> None:
        """Only `paths` are named in the log and the metrics: any other might hold a prompt or a key."""
        self._app, self._paths, self._metrics = app, paths, metrics
        self._key = None if api_key is None else api_key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status = time.monotonic(), 500

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        app = self._app
        if scope["path"] != OPEN_PATH and not self._has_key(scope):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            app = ApiError(message, status=401, code="invalid_api_key").response()
        try:
            await app(scope, receive, send_and_note)
        finally:
            route = scope["path"] if scope["path"] in self._paths else "other"
            self._metrics.responses.labels(route, status).inc()
            if route not in POLLED_PATHS:
                logger.info("%s %d in %.3f s", route, status, time.monotonic() - started)

    def _has_key(self, scope: Scope) -> bool:
        if self._key is None:
            return True
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(key.strip(), self._key)
