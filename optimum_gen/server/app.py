"""The routes."""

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
from starlette.types import ASGIApp

from optimum_gen.replicas.state import ReplicaState
from optimum_gen.server.admission import Admission
from optimum_gen.server.endpoint import Endpoint
from optimum_gen.server.errors import ApiError
from optimum_gen.server.gate import POLLED_PATHS, Gate
from optimum_gen.server.intake import Reading, TextThreads, require_model
from optimum_gen.server.metrics import Metrics
from optimum_gen.server.nemo import NemoGeneration
from optimum_gen.server.openai import TextCompletion
from optimum_gen.server.openai_chat import ChatCompletion
from optimum_gen.server.replica_reports import health
from optimum_gen.server.responses import ModelResponse
from optimum_gen.server.settings import Settings
from optimum_gen.server.tokenizing import detokenize, tokenize

GENERATING_ROUTES: dict[str, tuple[str, Reading]] = {
    "/generate": ("PUT", NemoGeneration),
    "/v1/completions": ("POST", TextCompletion),
    "/v1/chat/completions": ("POST", ChatCompletion),
    "/v1/responses": ("POST", ModelResponse),
}
TEXT_ROUTES: dict[str, tuple[str, Reading]] = {"/tokenize": ("POST", tokenize), "/detokenize": ("POST", detokenize)}


def build_app(
    settings: Settings,
    admission: Admission,
    threads: TextThreads,
    metrics: Metrics,
    replicas: Sequence[ReplicaState] = (),
) -> ASGIApp:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _explain)
    for path, (method, reading) in (GENERATING_ROUTES | TEXT_ROUTES).items():
        endpoint = Endpoint(reading, admission, threads, metrics, settings.max_body_size)
        app.router.routes.append(Route(path, endpoint, methods=[method]))
    base, length = settings.served_model_name, threads.max_length
    card = {"object": "model", "created": int(time.time()), "owned_by": "local", "max_model_len": length}
    models = {name: {"id": name, **card, "parent": None if name == base else base} for name in threads.models}

    @app.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": list(models.values())}

    @app.get("/v1/models/{name:path}")
    async def describe_model(name: str) -> dict[str, Any]:
        require_model(name, threads.models)
        return models[name]

    @app.get("/version")
    def report_version() -> dict[str, str]:
        return {"version": importlib.metadata.version("optimum-gen")}

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def report_health() -> Response:
        report = health(admission.state, replicas)
        return JSONResponse(report, 200 if report["status"] == "ready" else 503)

    @app.get("/metrics")
    async def report_metrics(request: Request) -> Response:
        encode, media_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(metrics.registry), media_type=media_type)

    paths = [*GENERATING_ROUTES, *TEXT_ROUTES, "/v1/models", "/version", *POLLED_PATHS]
    gate = Gate(app, paths, settings, metrics)
    if not settings.allowed_origins:
        return gate
    # Outside the gate: a preflight carries no key, and a page must be able to read a 401.
    return CORSMiddleware(gate, settings.allowed_origins, ["*"], ["*"], expose_headers=["Retry-After"])


async def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error.response()
    if not isinstance(error, HTTPException):
        return ApiError("The server failed on this request. Its log has the cause.", status=500).response()
    routes = ", ".join(f"{method} {path}" for path, (method, _) in GENERATING_ROUTES.items())
    response = ApiError(f"{error.detail}. Text comes from {routes}.", status=error.status_code).response()
    response.headers.update(error.headers or {})
    return response
