"""Runs uvicorn on one listening socket, inside the router's event loop."""

import asyncio
import logging
import socket
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import cast

import uvicorn
from starlette.types import ASGIApp

from kvrouter.events.time_slicer import end_tasks
from kvrouter.router.app.certificate import Certificate
from kvrouter.router.app.http_protocol import IDLE_TIMEOUT_S, ConnectionRules, LimitedProtocol
from kvrouter.router.app.process import Process
from kvrouter.router.app.tls_protocol import TlsProtocol
from kvrouter.router.http.descriptors import Descriptors

log = logging.getLogger(__name__)

_LAST_READ_S = 2.0
_ACCEPTS_PER_TURN = 256
_ACCEPT_AGAIN_S = 0.5
_POLL_S = 0.005


class HttpServer:
    def __init__(
        self,
        app: ASGIApp,
        rules: ConnectionRules,
        descriptors: Descriptors,
        certificate: Certificate | None,
        process: Process | None,
    ) -> None:
        config = uvicorn.Config(
            app,
            interface="asgi3",
            http=LimitedProtocol,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=IDLE_TIMEOUT_S,
        )
        config.load()
        self._uvicorn = uvicorn.Server(config)
        self._rules = rules
        self._certificate = certificate
        self._process = process
        self._descriptors = descriptors
        self._connections = cast(set[LimitedProtocol], self._uvicorn.server_state.connections)
        descriptors.connections_by_port.append(self._connections)

    @asynccontextmanager
    async def serving(self, listener: socket.socket, stop_by: Callable[[], float]) -> AsyncIterator[None]:
        """When the block ends, clients have until `stop_by` to read what they have been sent."""
        # Accepted sockets inherit this. Without it, a stream's second write can wait 40 ms for an ACK.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        listener.setblocking(False)
        accepting = asyncio.create_task(self._accept(listener))
        # uvicorn's main loop only keeps the Date header current.
        clocks = [asyncio.create_task(each) for each in (self._uvicorn.main_loop(), self._enforce_timeouts())]
        try:
            yield
        finally:
            await end_tasks(accepting)
            listener.close()  # A client that is refused can go elsewhere at once.
            await self._close_connections(max(stop_by(), time.monotonic() + _LAST_READ_S))
            await end_tasks(*clocks, *self._uvicorn.server_state.tasks)

    async def _accept(self, listener: socket.socket) -> None:
        """uvicorn would accept until no descriptor is left for probes, and only one connection a turn."""
        loop = asyncio.get_running_loop()
        while True:
            # Room is looked for after the wait, which can be of any length.
            most = await self._until_turn(listener)
            while (room := self._descriptors.room_for_clients()) <= 0:
                await self._descriptors.close_idle_clients()
            accepted: list[socket.socket] = []
            try:
                while len(accepted) < min(room, most, _ACCEPTS_PER_TURN):
                    accepted.append(listener.accept()[0])
            except (BlockingIOError, ConnectionAbortedError):
                pass
            except OSError as error:  # Out of file descriptors, most likely.
                if not accepted:
                    log.warning("cannot accept a connection", extra={"cause": error.strerror})
                    await asyncio.sleep(_ACCEPT_AGAIN_S)
            joining = (loop.connect_accepted_socket(self._new_protocol, each) for each in accepted)
            await asyncio.gather(*joining, return_exceptions=True)

    async def _until_turn(self, listener: socket.socket) -> int:
        """Gives the most connections that may be accepted then."""
        if self._process:
            return await self._process.take_turn(listener, partial(_until_readable, listener))
        await _until_readable(listener)
        return _ACCEPTS_PER_TURN

    def _new_protocol(self) -> LimitedProtocol:
        common = self._uvicorn.config, self._uvicorn.server_state, self._rules
        return (
            TlsProtocol(*common, self._certificate.context) if self._certificate else LimitedProtocol(*common)
        )

    async def _enforce_timeouts(self) -> None:
        """One sweep of all connections costs less than a timer for each request."""
        while True:
            await asyncio.sleep(min(1.0, self._rules.head_timeout_s / 4, self._rules.read_timeout_s / 4))
            now = time.monotonic()
            for connection in list(self._connections):
                connection.enforce_timeouts(now)

    async def _close_connections(self, give_up_at: float) -> None:
        for connection in list(self._connections):
            connection.shutdown()
        while self._connections and time.monotonic() < give_up_at:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)
        for connection in list(self._connections):
            connection.transport.abort()
        await asyncio.sleep(0)  # Their requests end as any do whose client has left.


async def _until_readable(listener: socket.socket) -> None:
    loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(listener, is_readable.set)
    try:
        await is_readable.wait()
    finally:
        loop.remove_reader(listener)
