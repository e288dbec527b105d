"""Opens the ports, and runs a router on them for as long as an `async with` block lasts."""

import asyncio
import logging
import socket
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial

from prometheus_client import Metric

from kvrouter.events.time_slicer import end_tasks
from kvrouter.router.api import requests, traffic, worker_notes
from kvrouter.router.api.app import build_app
from kvrouter.router.api.parts import PART_NAMES
from kvrouter.router.app.certificate import Certificate, load_certificate
from kvrouter.router.app.http_protocol import ConnectionRules
from kvrouter.router.app.process import Process
from kvrouter.router.app.router import Router
from kvrouter.router.app.server import HttpServer
from kvrouter.router.config.settings import Settings
from kvrouter.router.config.values import ConfigError
from kvrouter.router.errors import ApiError
from kvrouter.router.exporters.engine_series import unified_parts
from kvrouter.router.exporters.otel.export import exporting
from kvrouter.router.http.address import bracketed, is_loopback
from kvrouter.router.pipeline.traffic_stats import OTHER_ROUTE

log = logging.getLogger(__name__)

_BACKLOG = 4096


@dataclass(frozen=True)
class Running:
    router: Router
    url: str
    admin_url: str


@asynccontextmanager
async def run_router(
    settings: Settings, process: Process | None = None, stop: Callable[[], None] = lambda: None
) -> AsyncIterator[Running]:
    """With `process`, this is one of the router's several, and `stop` is called when they are to stop."""
    certificate = load_certificate(settings)
    async with AsyncExitStack() as stack:
        listeners = _inherit_ports(process, stack) if process else open_ports(settings, stack)
        main_socket, admin_socket = listeners[0], listeners[-1]
        router = Router(settings, process)
        stack.push_async_callback(router.close)
        router.services.notices.listen()
        since_ns = process.assignment.started_ns if process else time.time_ns()
        await stack.enter_async_context(exporting(router.stats, partial(_all_families, router), since_ns))
        if process:
            await stack.enter_async_context(_taking_part(process, router, stop))
        if certificate:
            await stack.enter_async_context(certificate.renewing(router.stats.certificate_reloads))
        running = Running(router, url_of(settings, main_socket), url_of(settings, admin_socket))
        if admin_socket is not main_socket:
            admin_server = _server(router, certificate, for_clients=False, for_operators=True)
            await stack.enter_async_context(admin_server.serving(admin_socket, lambda: 0.0))
        server = _server(router, certificate, for_clients=True, for_operators=admin_socket is main_socket)
        await stack.enter_async_context(server.serving(main_socket, lambda: router.stop_by))
        if process is None:
            log.info("listening", extra={"url": running.url, "admin_url": running.admin_url})
        if not (router.tenants.needs_key or is_loopback(settings.host)):
            log.warning("/v1 is open to anyone who can reach this port; set --api-key to close it")
        try:
            yield running
        finally:
            await router.drain()


@asynccontextmanager
async def _taking_part(process: Process, router: Router, stop: Callable[[], None]) -> AsyncIterator[None]:
    def is_ready() -> bool:
        return router.why_not_ready_here() is None

    questions = router.store.questions
    requests.answer_other_processes(questions, router.stats.history)
    worker_notes.answer_other_processes(questions, router.fleet)
    questions.answerers[traffic.TOPIC] = partial(
        traffic.own_traffic,
        router.periods,
        router.settings,
        router.open_requests,
        router.admission,
        router.fleet,
    )
    assert router.own_metrics.joint
    process.count_connections = router.descriptors.clients
    beating = asyncio.create_task(process.keep_in_touch(is_ready, router.discovery.reload, stop))
    try:
        async with router.own_metrics.joint.saving():
            yield
        await process.finish()
    finally:
        await end_tasks(beating)


def open_ports(settings: Settings, stack: ExitStack | AsyncExitStack) -> list[socket.socket]:
    """The main port, and then the admin port if there is one."""
    ports = {"port": settings.port, "admin_port": settings.admin_port}
    return [
        stack.enter_context(_listen(settings.host, port, key))
        for key, port in ports.items()
        if port is not None
    ]


def _inherit_ports(process: Process, stack: AsyncExitStack) -> list[socket.socket]:
    return [stack.enter_context(socket.socket(fileno=each)) for each in process.assignment.listeners]


async def _all_families(router: Router) -> AsyncIterator[list[Metric]]:
    yield await router.own_metrics.families()
    async for families in unified_parts(router.fleet.workers):
        yield families


def _listen(host: str, port: int, key: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server(
            (host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=host == "::"
        )
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (")[0]
        raise ConfigError(f"{key}: cannot listen on {bracketed(host)}:{port}: {cause}") from None


def url_of(settings: Settings, listener: socket.socket) -> str:
    scheme = "https" if settings.tls_cert else "http"
    return f"{scheme}://{bracketed(settings.host)}:{listener.getsockname()[1]}"


def _server(
    router: Router, certificate: Certificate | None, for_clients: bool, for_operators: bool
) -> HttpServer:
    def count_refusal(error: ApiError) -> None:
        router.stats.outcomes[error.code] += 1
        router.stats.http_requests[OTHER_ROUTE, error.status] += 1

    parts = {name: getattr(router, name) for name in PART_NAMES}
    rules = ConnectionRules(
        head_timeout_s=router.settings.upload_timeout,
        read_timeout_s=router.settings.stall_timeout,
        is_stopping=lambda: router.open_requests.is_stopping,
        on_refusal=count_refusal,
        batch=router.connections.batch,
    )
    app = build_app(parts, for_clients, for_operators)
    return HttpServer(app, rules, router.descriptors, certificate, router.process)
