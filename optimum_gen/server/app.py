"""The ASGI application: an `Endpoint` for each route, the routes without a body, and the middleware."""

import importlib.metadata
import time
from collections.abc import Sequence
from typing import Any

from fastapi import FastAPI, Request
from prometheus_client.exposition import choose_encoder
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from optimum_gen.replicas.state import ReplicaState
from optimum_gen.server.access_log import POLLED_PATHS, AccessLogMiddleware
from optimum_gen.server.admission import Admission
from optimum_gen.server.auth import AuthMiddleware
from optimum_gen.server.endpoint import Endpoint
from optimum_gen.server.errors import ApiError, unexpected_failure
from optimum_gen.server.metrics import Metrics
from optimum_gen.server.parser_pool import ParserPool
from optimum_gen.server.replica_reports import health
from optimum_gen.server.request_parser import require_model
from optimum_gen.server.routes import GENERATING_ROUTES, ROUTES
from optimum_gen.server.settings import Settings

EXPOSED_HEADERS = ("Retry-After", "X-Request-Id")


def build_app(
    settings: Settings,
    admission: Admission,
    parsers: ParserPool,
    metrics: Metrics,
    replicas: Sequence[ReplicaState] = (),
    metrics_port: int | None = None,
) -> ASGIApp:
    """`metrics_port` is the port, as it was bound, that has only /metrics and /health."""
    api = _monitoring_app(admission, metrics, replicas)
    _add_model_routes(api, settings, admission, parsers, metrics)
    app: ASGIApp = AuthMiddleware(api, ROUTES, settings)
    if settings.allowed_origins:
        # Before the key is checked: a preflight carries none, and a page must be able to read a 401.
        app = CORSMiddleware(app, settings.allowed_origins, ["*"], ["*"], expose_headers=EXPOSED_HEADERS)
    if metrics_port is not None:
        monitoring = AuthMiddleware(_monitoring_app(admission, metrics, replicas), {}, settings.for_metrics_port())
        app = _by_port(app, metrics_port, monitoring)
    paths = [*ROUTES, "/v1/models", "/tokenizer_info", "/version", *POLLED_PATHS]
    keys = [key for key in (*settings.keys.values(), settings.metrics_key) if key]
    return AccessLogMiddleware(app, paths, metrics, keys)


def _by_port(usual: ASGIApp, port: int, on_that_port: ASGIApp) -> ASGIApp:
    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        app = on_that_port if scope["server"][1] == port else usual
        await app(scope, receive, send)

    return dispatch


def _add_model_routes(
    app: FastAPI, settings: Settings, admission: Admission, parsers: ParserPool, metrics: Metrics
) -> None:
    for route in ROUTES.values():
        endpoint = Endpoint(route, admission, parsers, metrics, settings.max_body_size)
        app.router.routes.append(Route(route.path, endpoint, methods=[route.method]))
    base, length = settings.served_model_name, parsers.max_length
    card = {"object": "model", "created": int(time.time()), "owned_by": "local", "max_model_len": length}
    models = {
        name: {"id": name, **card, "parent": None if name in settings.model_names else base} for name in parsers.models
    }

    @app.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": list(models.values())}

    @app.get("/v1/models/{name:path}")
    async def describe_model(name: str) -> dict[str, Any]:
        require_model(name, parsers.models)
        return models[name]

    @app.get("/tokenizer_info")
    async def describe_tokenizer() -> dict[str, Any]:
        return parsers.tokenizer_info

    @app.get("/version")
    def report_version() -> dict[str, str]:
        return {"version": importlib.metadata.version("optimum-gen")}


def _monitoring_app(admission: Admission, metrics: Metrics, replicas: Sequence[ReplicaState]) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _explain)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def report_health() -> Response:
        report = health(admission.state, replicas)
        return JSONResponse(report, 200 if report["status"] == "ready" else 503)

    @app.get("/metrics")
    async def report_metrics(request: Request) -> Response:
        encode, media_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(metrics.registry), media_type=media_type)

    return app


async def _explain(request: Request, error: Exception) -> Response:
    """The response to an error, in the shape of the route's protocol."""
    route = ROUTES.get(request.scope["path"])
    error_body = route.error_body if route else None
    if isinstance(error, ApiError):
        return error.response(error_body)
    if not isinstance(error, HTTPException):
        return unexpected_failure().response(error_body)
    known = ", ".join(f"{each.method} {each.path}" for each in GENERATING_ROUTES)
    refusal = ApiError(f"{error.detail}. Text comes from {known}.", status=error.status_code, reason=error.detail)
    response = refusal.response(error_body)
    response.headers.update(error.headers or {})
    return response
