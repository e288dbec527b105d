"""Listens, and runs a router for as long as a block lasts."""

import logging
import socket
from collections.abc import AsyncIterator, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from prometheus_client import Metric

from kvrouter.router.api.app import build_app
from kvrouter.router.app.asgi import run_asgi
from kvrouter.router.app.listener import BACKLOG, Listener
from kvrouter.router.app.router import Router
from kvrouter.router.config.settings import Settings
from kvrouter.router.config.values import ConfigError
from kvrouter.router.errors import ApiError
from kvrouter.router.exporters.engine_series import unified_parts
from kvrouter.router.exporters.exposition import own_families
from kvrouter.router.exporters.otel.export import exporting
from kvrouter.router.http.address import bracketed, is_loopback
from kvrouter.router.pipeline.call import Call
from kvrouter.router.pipeline.inference import Inference
from kvrouter.router.pipeline.reply import Reply
from kvrouter.router.pipeline.traffic_stats import OTHER_ROUTE, TrafficStats
from kvrouter.router.protocol.apis import APIS, api_near

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Running:
    router: Router
    url: str
    admin_url: str


@asynccontextmanager
async def run_router(settings: Settings) -> AsyncIterator[Running]:
    async with AsyncExitStack() as stack:
        front = stack.enter_context(_listen(settings.host, settings.port, "port"))
        back = front
        if settings.admin_port is not None:
            back = stack.enter_context(_listen(settings.host, settings.admin_port, "admin_port"))
        router = Router(settings)
        stack.push_async_callback(router.close)
        # So that idle clients give way to legs too.
        router.connections.descriptors = router.open_requests.descriptors
        router.services.notices.listen()
        stats = TrafficStats()
        await stack.enter_async_context(exporting(stats, partial(_all_families, router, stats)))
        running = Running(router, _url(settings.host, front), _url(settings.host, back))
        if back is not front:
            await stack.enter_async_context(
                _listener(router, stats, front_door=False, operations=True).serving(back, lambda: 0.0)
            )
        await stack.enter_async_context(
            _listener(router, stats, True, operations=back is front).serving(front, lambda: router.stop_by)
        )
        log.info("listening", extra={"url": running.url, "admin_url": running.admin_url})
        if not (settings.api_key or is_loopback(settings.host)):
            log.warning("/v1 is open to anyone who can reach this port; set --api-key to close it")
        try:
            yield running
        finally:
            await router.drain()


async def _all_families(router: Router, stats: TrafficStats) -> AsyncIterator[list[Metric]]:
    yield await own_families(router, stats)
    async for families in unified_parts(router.fleet.workers):
        yield families


def _listen(host: str, port: int, key: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=BACKLOG, dualstack_ipv6=host == "::")
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (")[0]
        raise ConfigError(f"{key}: cannot listen on {bracketed(host)}:{port}: {cause}") from None


def _url(host: str, listener: socket.socket) -> str:
    return f"http://{bracketed(host)}:{listener.getsockname()[1]}"


def _listener(router: Router, stats: TrafficStats, front_door: bool, operations: bool) -> Listener:
    app, inference = build_app(router, stats, front_door, operations), Inference(router, stats)

    async def serve_other(call: Call) -> None:
        route = call.path if call.path in APIS else OTHER_ROUTE
        try:
            route = await run_asgi(app, call, router.settings.max_body_bytes) or route
        finally:
            stats.http_requests[route, call.status or 500] += 1

    def handle(call: Call) -> Coroutine[Any, Any, None]:
        if router.is_stopping:
            call.keeps_alive = False  # Its client's next request should find another replica.
        if front_door and call.method == b"POST" and (api := APIS.get(call.path)):
            return inference.serve(call, api)
        return serve_other(call)

    def refuse(call: Call, error: ApiError) -> None:
        router.outcomes[error.code] += 1
        if not call.method:  # It was never a request, so no handler has counted it.
            stats.http_requests[OTHER_ROUTE, error.status] += 1
        Reply(call, api_near(call.path), []).fail(error)

    return Listener(handle, refuse, router.settings, router.open_requests.descriptors)
