"""One process of a router that has several: its part of the limits, the connections and the shutdown."""

import asyncio
import select
import socket
import sys
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from pathlib import Path

from kvrouter.router.app.roster import BEAT_S, open_roster
from kvrouter.router.config.settings import Settings
from kvrouter.router.exporters.joint_metrics import ProcessState
from kvrouter.state.questions import process_name
from kvrouter.state.shared_responses import SharedResponses

_STUCK_AFTER_S = 5.0
_BUSY_AFTER_S = 1.0
_DEFER_S = 0.002
_MAX_DEFERRALS = 10
_ACCEPTS_WHEN_OVERDUE = 16


@dataclass(frozen=True)
class Assignment:
    """What the supervisor tells a process that it starts."""

    settings: Settings
    number: int
    """From 0. A process takes over the number, and the counters, of the one that it replaces."""
    replica: str
    folder: Path
    listeners: tuple[int, ...]
    """The descriptors of the main port and, if there is one, the admin port."""
    started_ns: int
    """When the router started, as a Unix time."""
    responses: int = -1
    """The descriptor on which the supervisor serves the stored responses."""


class Process:
    def __init__(self, assignment: Assignment) -> None:
        self.assignment = assignment
        self.name = process_name(assignment.replica, assignment.number)
        self.count_connections: Callable[[], int] = lambda: 0
        self._rows = open_roster(assignment.folder, assignment.settings.processes)
        self._row = self._rows[assignment.number]
        self._others = [row for row in self._rows if row is not self._row]

    def share_of(self, settings: Settings) -> Settings:
        """The limits are the whole router's. Each process must still have room for the largest body."""
        largest_body = min(settings.max_body_bytes, settings.max_open_bytes)
        return replace(
            settings,
            max_open_requests=-(-settings.max_open_requests // settings.processes),
            max_open_bytes=max(settings.max_open_bytes // settings.processes, largest_body),
            # The first passes the notices on to the others, as a replica does.
            lmcache_notify=None if self.assignment.number else settings.lmcache_notify,
        )

    def open_responses(self) -> SharedResponses | None:
        if self.assignment.settings.response_store != "memory":
            return None
        return SharedResponses(socket.socket(fileno=self.assignment.responses))

    def why_others_cannot_serve(self) -> str | None:
        if self._row.must_stop:
            return "the router is stopping"
        # Only the first start counts. The others serve while one is replaced, so clients should keep coming.
        for number, row in enumerate(self._rows):
            if row is not self._row and not row.has_been_ready:
                return f"process {number} is starting"
        return None

    def states(self) -> list[ProcessState]:
        return [ProcessState(row.pid, row.can_serve(_STUCK_AFTER_S), row.restarts) for row in self._rows]

    async def keep_in_touch(
        self, is_ready: Callable[[], bool], reload: Callable[[], None], stop: Callable[[], None]
    ) -> None:
        """Show that this process lives, and follow the supervisor's orders."""
        row, reloads = self._row, self._row.reloads
        if self.assignment.settings.origin:
            reload()  # A key's file may have changed while we started, which polling would never notice.
        while True:
            if row.must_stop:
                stop()
            if reloads != row.reloads:
                reloads = row.reloads
                reload()
            row.is_ready, row.connections = is_ready(), self.count_connections()
            row.has_been_ready |= row.is_ready
            row.beat_at = time.monotonic()
            await asyncio.sleep(BEAT_S)

    async def take_turn(self, listener: socket.socket, until_readable: Callable[[], Awaitable[None]]) -> int:
        """Wait until it is for us to accept, and give the most connections that we may take.

        Left alone, whichever process woke first would take a load balancer's whole pool, and keep it.
        """
        deferrals = 0
        while True:
            self._row.connections = self.count_connections()
            if not select.select([listener], [], [], 0)[0]:
                deferrals = 0
                await until_readable()
            own = self._row.connections = self.count_connections()
            counts = [row.connections for row in self._others if row.can_serve(_BUSY_AFTER_S)]
            if not counts:
                return sys.maxsize
            if not self._row.is_ready:
                await asyncio.sleep(BEAT_S)
            elif (allowed := min(counts) * 9 // 8 + 1 - own) > 0:
                return allowed
            elif (deferrals := deferrals + 1) > _MAX_DEFERRALS:
                return _ACCEPTS_WHEN_OVERDUE
            else:
                await asyncio.sleep(_DEFER_S)

    async def finish(self) -> None:
        """The first process exports the metrics, so it stays until the others have counted everything."""
        self._row.has_drained = True
        while not self.assignment.number and any(row.pid and not row.has_drained for row in self._others):  # noqa: ASYNC110
            await asyncio.sleep(BEAT_S)
