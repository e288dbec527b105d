"""Accepts connections on one socket, runs their calls, and keeps their time."""

import asyncio
import logging
import socket
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any

from kvrouter.events.time_slicer import end_tasks
from kvrouter.router.app.connection import Connection
from kvrouter.router.app.read_turns import ReadTurns
from kvrouter.router.config.settings import Settings
from kvrouter.router.errors import ApiError
from kvrouter.router.http.descriptors import Descriptors
from kvrouter.router.pipeline.call import Call

log = logging.getLogger(__name__)

BACKLOG = 4096
_LAST_WORDS_S = 2.0
_ACCEPTS_PER_TURN = 256
_ACCEPT_AGAIN_S = 0.5


class Listener:
    def __init__(
        self,
        handle: Callable[[Call], Coroutine[Any, Any, None]],
        refuse: Callable[[Call, ApiError], None],
        settings: Settings,
        descriptors: Descriptors,
    ) -> None:
        self.refuse = refuse
        self.upload_timeout_s = settings.upload_timeout
        self.stall_timeout_s = settings.stall_timeout
        self.connections: set[Connection] = set()
        self.read_turns = ReadTurns()
        self._descriptors = descriptors
        descriptors.listeners.append(self.connections)
        self._handle = handle
        self._tasks: dict[Call, asyncio.Task[None]] = {}
        self._loop = asyncio.get_running_loop()

    def start(self, call: Call) -> None:
        self._tasks[call] = self._loop.create_task(self._run(call))

    @asynccontextmanager
    async def serving(self, listening: socket.socket, stop_by: Callable[[], float]) -> AsyncIterator[None]:
        """At the end, clients have until `stop_by` to read what they have been sent."""
        # Accepted sockets inherit this. Without it, a stream's second write can wait 40 ms for an ACK.
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        listening.setblocking(False)
        accepting = asyncio.create_task(self._accept(listening))
        clock = asyncio.create_task(self._keep_time())
        try:
            yield
        finally:
            await end_tasks(accepting)
            for connection in list(self.connections):
                connection.close_when_idle()
            give_up_at = max(stop_by(), time.monotonic() + _LAST_WORDS_S)
            while self.connections and time.monotonic() < give_up_at:  # noqa: ASYNC110
                await asyncio.sleep(0.005)
            for connection in list(self.connections):
                connection.abort()
            await end_tasks(clock, *self._tasks.values())

    async def _accept(self, listening: socket.socket) -> None:
        """The loop's own server takes one connection a turn, so under load a probe would wait for seconds."""
        while True:
            while self._descriptors.room_for_clients() <= 0:
                await self._descriptors.close_idle_clients()
            try:
                accepted = [(await self._loop.sock_accept(listening))[0]]
            except OSError as error:  # Out of file descriptors, most likely.
                log.warning("cannot accept a connection", extra={"cause": error.strerror})
                await asyncio.sleep(_ACCEPT_AGAIN_S)
                continue
            room = min(self._descriptors.room_for_clients(), _ACCEPTS_PER_TURN)
            with suppress(OSError):
                while len(accepted) < room:
                    accepted.append(listening.accept()[0])
            joining = (
                self._loop.connect_accepted_socket(lambda: Connection(self), each) for each in accepted
            )
            await asyncio.gather(*joining, return_exceptions=True)

    async def _run(self, call: Call) -> None:
        try:
            await self._handle(call)
        except Exception:
            log.exception("a request failed inside the router")
            if call.status is None:
                self.refuse(
                    call, ApiError(500, "internal_error", "The router failed; its log has the cause.")
                )
        finally:
            del self._tasks[call]

    async def _keep_time(self) -> None:
        """One clock for all, since a timer for each would be set and cancelled several times a request."""
        while True:
            await asyncio.sleep(min(1.0, self.upload_timeout_s / 4, self.stall_timeout_s / 4))
            now = time.monotonic()
            for connection in list(self.connections):
                connection.check_time(now)
