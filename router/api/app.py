"""Builds the FastAPI application of one port, with errors in the shape of the client's API."""

from collections.abc import Awaitable, Mapping
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.openapi.utils import get_openapi
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvrouter.router.api.admin import admin
from kvrouter.router.api.cache import cache
from kvrouter.router.api.cors import with_cors
from kvrouter.router.api.dashboard.routes import dashboard
from kvrouter.router.api.inference import inference, keeping_send
from kvrouter.router.api.metrics import metrics
from kvrouter.router.api.models import models
from kvrouter.router.api.probes import probes
from kvrouter.router.api.requests import requests
from kvrouter.router.api.responses import responses
from kvrouter.router.api.sizing import sizing
from kvrouter.router.api.tenants import tenants
from kvrouter.router.api.traffic import traffic
from kvrouter.router.errors import ApiError, drop_tracebacks
from kvrouter.router.pipeline.call import ClientLeftError
from kvrouter.router.pipeline.outcomes import as_api_error
from kvrouter.router.pipeline.traffic_stats import CLIENT_LEFT, OTHER_ROUTE, TrafficStats
from kvrouter.router.protocol.apis import APIS, error_api_for
from kvrouter.router.protocol.other_apis import ALL_APIS

# We export our own spans and metrics. FastAPI would look for a provider at each request.
_NO_TELEMETRY: Any = {"tracing": False, "metrics": False, "logs": False}
_CLIENT_ROUTES = [*inference.routes, *models.routes, *responses.routes]
_OPERATOR_ROUTES = [
    route
    for each in (admin, cache, requests, sizing, tenants, traffic, metrics, dashboard)
    for route in each.routes
]


def build_app(parts: Mapping[str, Any], for_clients: bool, for_operators: bool) -> ASGIApp:
    """`parts` has a value for each of `PART_NAMES`."""
    if for_operators:  # Keys are typed into /docs, so that page must not run a CDN's script.
        app = FastAPIOffline(
            title="kvrouter",
            version=version("kvrouter"),
            redoc_url=None,
            static_url="/docs/assets",
            telemetry=_NO_TELEMETRY,
        )
    else:
        app = FastAPI(openapi_url=None, telemetry=_NO_TELEMETRY)
    for name, part in parts.items():
        setattr(app.state, name, part)
    app.state.not_found_hint = " ".join(
        (
            f"POST to {', '.join(APIS)}." if for_clients else "/v1 is on the main port.",
            "See /dashboard and /docs." if for_operators else "Operators' routes are on the admin port.",
        )
    )
    for kind in (ApiError, HTTPException, RequestValidationError, ClientLeftError, Exception):
        app.add_exception_handler(kind, _error_reply)
    # Routes are tried in order, so inference comes first. `include_router` would build every route's
    # schemas again, on the event loop, at the first request.
    app.router.routes[:0] = _CLIENT_ROUTES if for_clients else []
    app.router.routes += [*probes.routes, *(_OPERATOR_ROUTES if for_operators else ())]
    if for_operators and not for_clients:
        app.openapi = lambda: get_openapi(  # type: ignore[method-assign]
            title=app.title,
            version=app.version,
            description="The /v1 routes are on the main port, so this page cannot call them.",
            routes=[*_CLIENT_ROUTES, *app.routes],
        )
    origins = parts["settings"].cors_origin if for_clients else ()
    return _counting_requests(
        with_cors(keeping_send(app), origins, _CLIENT_ROUTES), parts["stats"], for_clients
    )


def _counting_requests(app: ASGIApp, stats: TrafficStats, serves_inference: bool) -> ASGIApp:
    """Counts by route and status. The pipeline counts its own requests, which can fail after a 200."""

    def counted(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if serves_inference and scope["method"] == "POST" and scope["path"] in ALL_APIS:
            return app(scope, receive, send)

        async def count_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                route = scope["route"].path if "route" in scope else OTHER_ROUTE
                stats.http_requests[route, message["status"]] += 1
            await send(message)

        return app(scope, receive, count_and_send)

    return counted


async def _error_reply(request: Request, error: Exception) -> Response:
    headers = None
    if isinstance(error, HTTPException):
        code = {404: "unknown_route", 405: "wrong_method"}.get(error.status_code, "invalid_request")
        headers = error.headers
        message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
        if error.status_code == 404:  # Most often a base URL without /v1, or the other port.
            message += f". {request.app.state.not_found_hint}"
        failure = ApiError(error.status_code, code, message)
    elif isinstance(error, RequestValidationError):
        name, problem = error.errors()[0]["loc"][-1], error.errors()[0]["msg"]
        failure = ApiError(400, "invalid_parameter", f"{name}: {problem}.", str(name))
    elif isinstance(error, ClientLeftError):
        failure = ApiError(CLIENT_LEFT, "client_left", "The request ended early.")
    else:
        failure = as_api_error(error)
    drop_tracebacks(error)
    if failure.retry_after_s is not None:
        headers = {"retry-after": str(failure.retry_after_s)}
    body = error_api_for(request.scope["path"]).errors.body(failure)
    return Response(body, failure.status, headers, "application/json")
