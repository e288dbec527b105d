"""The inference requests that are open now: a limit on their number and life, and their end at shutdown."""

import asyncio
import time
from itertools import takewhile

from events.pacing import wait_at_most
from router.errors import ApiError
from router.server.call import Call


class OpenRequests:
    def __init__(self, limit: int, timeout_s: float) -> None:
        self._limit = limit
        self._timeout_s = timeout_s
        self._due_at: dict[Call, float] = {}
        """Oldest first."""
        self._is_closed = False
        self._none_left = asyncio.Event()

    def __len__(self) -> int:
        return len(self._due_at)

    def enter(self, call: Call) -> None:
        if self._is_closed:
            raise ApiError(503, "shutting_down", "The router is shutting down.", retry_after_s=1)
        if len(self._due_at) >= self._limit:
            message = f"The router is at its limit of {self._limit} open requests."
            raise ApiError(503, "too_many_requests", message, retry_after_s=1)
        self._due_at[call] = time.monotonic() + self._timeout_s

    def leave(self, call: Call) -> None:
        self._due_at.pop(call, None)
        if self._is_closed and not self._due_at:
            self._none_left.set()

    def expire(self, now: float) -> None:
        for call, _ in takewhile(lambda each: each[1] < now, self._due_at.items()):
            call.interrupt(ApiError(504, "timeout", f"No complete answer within {self._timeout_s:g} s."))

    async def close(self, grace_s: float) -> None:
        """Take no more, and wait for the rest. Those that outlast the grace end in an error."""
        self._is_closed = True
        if self._due_at:
            await wait_at_most(self._none_left, grace_s)
        for call in self._due_at:
            call.interrupt(ApiError(503, "shutting_down", "The router shut down before the reply ended."))
