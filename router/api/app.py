"""The routes that FastAPI serves: all but inference."""

from importlib.metadata import version

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from kvrouter.router.api.access import check_client
from kvrouter.router.api.admin import admin
from kvrouter.router.api.cache import cache
from kvrouter.router.api.dashboard.routes import dashboard
from kvrouter.router.api.engine_metrics import engine_metrics
from kvrouter.router.api.traffic import traffic
from kvrouter.router.app.router import Router
from kvrouter.router.errors import ApiError, drop_tracebacks
from kvrouter.router.exporters.exposition import as_text, own_families
from kvrouter.router.pipeline.call import ClientLeftError
from kvrouter.router.pipeline.traffic_stats import TrafficStats
from kvrouter.router.protocol.apis import APIS, api_near

probes = APIRouter(tags=["probes"])
models = APIRouter(tags=["front door"])
metrics = APIRouter(tags=["metrics"])


@probes.get("/health")
async def health() -> dict[str, str]:
    """The process lives."""
    return {"status": "ok"}


@probes.get("/ready")
async def ready(request: Request) -> dict[str, str]:
    """Some model can be served, and start-up has ended."""
    if reason := request.app.state.router.why_not_ready():
        raise ApiError(503, "not_ready", f"Not ready: {reason}.")
    return {"status": "ready"}


@models.get("/v1/models")
async def list_models(request: Request) -> Response:
    router: Router = request.app.state.router
    check_client(request.scope["call"], router.settings)
    return JSONResponse({"object": "list", "data": list(router.fleet.catalog.cards.values())})


@models.get("/v1/models/{model:path}")
async def show_model(request: Request, model: str) -> Response:
    router: Router = request.app.state.router
    check_client(request.scope["call"], router.settings)
    if model not in router.fleet.catalog.cards:
        raise router.fleet.catalog.unknown_model(model)
    return JSONResponse(router.fleet.catalog.cards[model])


@metrics.get("/metrics", response_class=Response)
async def scrape(request: Request) -> Response:
    families = await own_families(request.app.state.router, request.app.state.stats)
    return Response(await as_text(families), media_type=CONTENT_TYPE_PLAIN_0_0_4)


def build_app(router: Router, stats: TrafficStats, front_door: bool, operations: bool) -> ASGIApp:
    if operations:  # The admin key is typed into /docs, so that page must not run a CDN's script.
        app = FastAPIOffline(
            title="kvrouter", version=version("kvrouter"), redoc_url=None, static_url="/docs/assets"
        )
    else:
        app = FastAPI(openapi_url=None)
    app.state.router, app.state.stats = router, stats
    app.state.directions = " ".join(
        (
            f"POST to {', '.join(APIS)}." if front_door else "/v1 is on the main port.",
            "See /dashboard and /docs." if operations else "Operators' routes are on the admin port.",
        )
    )
    for kind in (ApiError, HTTPException, RequestValidationError, ClientLeftError):
        app.add_exception_handler(kind, _in_our_shape)
    # `include_router` would build every route's schemas again, on the event loop, at the first request.
    app.router.routes += probes.routes
    if operations:
        for each in (admin, cache, traffic, metrics, engine_metrics, dashboard):
            app.router.routes += each.routes
    if front_door:
        app.router.routes += models.routes
        for path in APIS:
            app.router.add_route(
                path,
                _only_post,
                methods=["GET", "PUT", "PATCH", "DELETE", "OPTIONS"],
                include_in_schema=False,
            )
    return app


async def _only_post(request: Request) -> Response:
    """A POST to an inference route never comes this way, since the framework would cost it too much."""
    raise HTTPException(405, headers={"allow": "POST"})


async def _in_our_shape(request: Request, error: Exception) -> Response:
    drop_tracebacks(error)
    headers = None
    if isinstance(error, HTTPException):
        code = {404: "unknown_route", 405: "wrong_method"}.get(error.status_code, "invalid_request")
        headers = error.headers
        message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
        if error.status_code == 404:  # Most often a base URL without /v1, or the other port.
            message += f". {request.app.state.directions}"
        error = ApiError(error.status_code, code, message)
    elif isinstance(error, RequestValidationError):
        first = error.errors()[0]
        error = ApiError(
            400, "invalid_parameter", f"{first['loc'][-1]}: {first['msg']}.", str(first["loc"][-1])
        )
    elif not isinstance(error, ApiError):
        error = ApiError(400, "client_left", "The request ended early.")
    if error.retry_after_s is not None:
        headers = {"retry-after": str(error.retry_after_s)}
    return Response(
        api_near(request.scope["path"]).errors.body(error), error.status, headers, "application/json"
    )
