"""Shares out the process's file descriptors, so that clients cannot take those that the router needs.

Each worker and each rank reserves as many as it can use at once, since it closes and reopens its sockets, and
a stream would keep one that it took in between. Clients and legs are counted against what is left. The
highest numbers are also kept free, for what nothing counts. The kernel hands out the lowest free number.
"""

import asyncio
import heapq
import math
import os
import resource
import time
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from itertools import chain
from typing import Protocol

_MOST_SPARE = 256
_UNLIMITED = 2**30
_IDLE_AFTER_S = 0.1
"""A client gets this long to send a request before its connection counts as idle."""
_TURN_S = 0.005
_RESERVE_AGAIN_S = 0.1


class ClosableConnection(Protocol):
    @property
    def idle_since(self) -> float:
        """Infinite while it has a request to be answered, or a reply to be sent."""

    def close_to_free_descriptor(self) -> None: ...


class Descriptors:
    def __init__(self) -> None:
        self.connections_by_port: list[Collection[ClosableConnection]] = []
        """The open client connections of each port."""
        self.legs: set[object] = set()
        """The connections that were opened for requests to workers, from before each has its socket."""
        self._wanted = self._reserved = 0
        self._reserving = asyncio.Lock()
        self.read_limit()

    def read_limit(self) -> None:
        """It can be changed from outside while we run."""
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self.limit = limit = _UNLIMITED if limit == resource.RLIM_INFINITY else limit
        self._spare = min(limit // 16, _MOST_SPARE)
        self.max_idle = max(1, limit // 64)
        """Connections to one worker that a pool may keep."""

    @property
    def max_requests(self) -> int:
        """Each has a client's socket and a worker's."""
        return (self._left_by(self._wanted) - self._spare) // 2

    @property
    def shortage(self) -> str:
        return f"it is near its limit of {self.limit} open files"

    def room_for_clients(self) -> int:
        """How many more connections may be accepted now. Some are probes, and requests to be refused."""
        left, clients, extra = self._left_by(self._reserved), self.clients(), self._spare // 2
        return min(
            left // 2 + extra - clients,
            left + extra - clients - len(self.legs),
            self.limit - extra - self._lowest_free(),
        )

    def has_room_for_leg(self) -> bool:
        is_left = self.clients() + len(self.legs) < self._left_by(self._reserved)
        return is_left and self._lowest_free() < self.limit - self._spare

    @asynccontextmanager
    async def reserved(self, count: int, show_problem: Callable[[str | None], None]) -> AsyncIterator[None]:
        """Keep `count` descriptors from clients. If they have them, refuse requests until enough end."""
        self._wanted += count
        granted = 0
        try:
            if self._reserving.locked() or not self._can_reserve(count):
                show_problem(f"the router has no descriptors for it yet, since {self.shortage}")
                await self._until_can_reserve(count)
                show_problem(None)
            granted = count
            self._reserved += granted
            yield
        finally:
            self._wanted -= count
            self._reserved -= granted

    async def close_idle_clients(self) -> None:
        """Close some of those that have been idle longest, and wait for their descriptors."""
        idle_by = time.monotonic() - _IDLE_AFTER_S
        await asyncio.sleep(_TURN_S)  # A request that has already come is read meanwhile.
        idle = [each for each in chain(*self.connections_by_port) if each.idle_since < idle_by]
        for connection in heapq.nsmallest(self._spare, idle, key=lambda each: each.idle_since):
            connection.close_to_free_descriptor()
        await asyncio.sleep(_TURN_S)

    async def _until_can_reserve(self, count: int) -> None:
        async with self._reserving:
            while not self._can_reserve(count):
                busy = sum(each.idle_since == math.inf for each in chain(*self.connections_by_port))
                if self._leaves_room(busy, count) and not self._leaves_room(self.clients(), count):
                    await self.close_idle_clients()
                await asyncio.sleep(_RESERVE_AGAIN_S)

    def _can_reserve(self, count: int) -> bool:
        is_left = self._leaves_room(self.clients(), count)
        return is_left and self._lowest_free() + count < self.limit - self._spare

    def _leaves_room(self, clients: int, count: int) -> bool:
        return clients + max(clients, len(self.legs)) < self._left_by(self._reserved + count)

    def _left_by(self, reserved: int) -> int:
        """For clients and legs. A fleet that is too large for the limit must still let some requests in."""
        return self.limit - 2 * self._spare - min(reserved, self.limit * 3 // 4)

    def clients(self) -> int:
        return sum(map(len, self.connections_by_port))

    def _lowest_free(self) -> int:
        try:
            os.close(number := os.open(os.devnull, os.O_RDONLY))
        except OSError:
            return self.limit
        return number
