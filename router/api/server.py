"""Listens, and runs a router for as long as a block lasts."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass

import uvicorn

from router.api.app import build_app
from router.api.http_protocol import protocol_for
from router.config.settings import Settings
from router.config.values import ConfigError
from router.core import Router
from router.proxy.address import bracketed

log = logging.getLogger(__name__)

_BACKLOG = 4096
_LAST_WORDS_S = 2
# Longer than load balancers and clients keep an idle connection, so that they close it and we do not.
_KEEP_ALIVE_S = 650


@dataclass(frozen=True)
class Running:
    router: Router
    url: str
    admin_url: str


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The command owns the signals, since it may run several servers.


@asynccontextmanager
async def run_router(settings: Settings) -> AsyncIterator[Running]:
    async with AsyncExitStack() as stack:
        front = stack.enter_context(_listen(settings.host, settings.port, "port"))
        back = front
        if settings.admin_port is not None:
            back = stack.enter_context(_listen(settings.host, settings.admin_port, "admin_port"))
        router = Router(settings)
        stack.push_async_callback(router.close)
        router.services.notices.listen()
        running = Running(router, _url(settings.host, front), _url(settings.host, back))
        if back is not front:
            await stack.enter_async_context(_serving(router, back, front_door=False, operations=True))
        await stack.enter_async_context(_serving(router, front, front_door=True, operations=back is front))
        log.info("listening", extra={"url": running.url, "admin_url": running.admin_url})
        try:
            yield running
        finally:
            await router.drain()


def _listen(host: str, port: int, key: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server(
            (host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=host == "::"
        )
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (")[0]
        raise ConfigError(f"{key}: cannot listen on {bracketed(host)}:{port}: {cause}") from None


def _url(host: str, listener: socket.socket) -> str:
    return f"http://{bracketed(host)}:{listener.getsockname()[1]}"


@asynccontextmanager
async def _serving(
    router: Router, listener: socket.socket, front_door: bool, operations: bool
) -> AsyncIterator[None]:
    # Accepted sockets inherit this. Without it, a reply's second write can wait 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    config = uvicorn.Config(
        build_app(router, front_door, operations),
        http=protocol_for(router),
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=_LAST_WORDS_S,
    )
    server = _Server(config)
    serving = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        server.should_exit = True
        await serving
