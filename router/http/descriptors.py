"""Shares out the process's file descriptors, so that clients cannot take those that probes need.

Requests and client connections are limited by count. That cannot foresee a large fleet, or hand-offs whose
legs run together, so the highest numbers are also kept for the router's own use. The kernel hands out the
lowest free number, which therefore shows how many are taken.
"""

import asyncio
import heapq
import os
import resource
import time
from collections.abc import Collection
from typing import Protocol

_MOST_SPARE = 256
_UNLIMITED = 2**30
_IDLE_AFTER_S = 0.1
"""A client gets this long to send a request before its connection counts as idle."""
_TURN_S = 0.005


class ClosableConnection(Protocol):
    @property
    def idle_since(self) -> float:
        """Infinite while it has a request to be answered, or a reply to be sent."""

    def close_to_free_descriptor(self) -> None: ...


class Descriptors:
    def __init__(self) -> None:
        self.connections_by_port: list[Collection[ClosableConnection]] = []
        """The open client connections of each port."""
        self.read_limit()

    def read_limit(self) -> None:
        """It can be changed from outside while we run."""
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self.limit = limit = _UNLIMITED if limit == resource.RLIM_INFINITY else limit
        self._spare = spare = min(limit // 16, _MOST_SPARE)
        self.max_requests = (limit - 3 * spare) // 2
        """Each has a client's socket and a worker's."""
        self.max_idle = max(1, limit // 64)
        """Connections to one worker that a pool may keep."""
        self._max_clients = self.max_requests + spare  # The rest are probes, and requests to be refused.
        self._client_ceiling = limit - spare // 2
        self._leg_ceiling = limit - spare

    def room_for_clients(self) -> int:
        """How many more connections may be accepted now."""
        by_count = self._max_clients - sum(map(len, self.connections_by_port))
        return min(by_count, self._client_ceiling - self._lowest_free())

    def has_room_for_leg(self) -> bool:
        return self._lowest_free() < self._leg_ceiling

    async def close_idle_clients(self) -> None:
        """Close some of those that have been idle longest, and wait for their descriptors."""
        idle_by = time.monotonic() - _IDLE_AFTER_S
        await asyncio.sleep(_TURN_S)  # A request that has already come is read meanwhile.
        idle = [
            each
            for connections in self.connections_by_port
            for each in connections
            if each.idle_since < idle_by
        ]
        for connection in heapq.nsmallest(self._spare, idle, key=lambda each: each.idle_since):
            connection.close_to_free_descriptor()
        await asyncio.sleep(_TURN_S)

    def _lowest_free(self) -> int:
        try:
            os.close(number := os.open(os.devnull, os.O_RDONLY))
        except OSError:
            return self.limit
        return number
