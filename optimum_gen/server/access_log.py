"""The access log, and the count of responses by route and status."""

import logging
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from optimum_gen.server.metrics import Metrics

logger = logging.getLogger(__name__)

POLLED_PATHS = ("/health", "/metrics")  # counted, but too frequent to log


class AccessLogMiddleware:
    """Logs and counts each response. It names only `paths`, since any other might hold a prompt or a key."""

    def __init__(self, app: ASGIApp, paths: list[str], metrics: Metrics) -> None:
        self._app = app
        self._paths = paths
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.monotonic()
        status = 500

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, send_and_note)
        finally:
            route = scope["path"] if scope["path"] in self._paths else "other"
            self._metrics.responses.labels(route, status).inc()
            if route not in POLLED_PATHS:
                logger.info("%s %d in %.3f s", route, status, time.monotonic() - started)
