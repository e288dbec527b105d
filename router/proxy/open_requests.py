"""The inference requests that are open now: a limit on their number, and their end at shutdown."""

import asyncio

from events.pacing import wait_at_most
from router.errors import ApiError


class OpenRequests:
    def __init__(self, limit: int) -> None:
        self.were_cut = False
        self._limit = limit
        self._deadlines: set[asyncio.Timeout] = set()
        self._is_closed = False
        self._none_left = asyncio.Event()

    def __len__(self) -> int:
        return len(self._deadlines)

    def enter(self, deadline: asyncio.Timeout) -> None:
        if self._is_closed:
            raise ApiError(503, "shutting_down", "The router is shutting down.", retry_after_s=1)
        if len(self._deadlines) >= self._limit:
            message = f"The router is at its limit of {self._limit} open requests."
            raise ApiError(503, "too_many_requests", message, retry_after_s=1)
        self._deadlines.add(deadline)

    def leave(self, deadline: asyncio.Timeout) -> None:
        self._deadlines.discard(deadline)
        if self._is_closed and not self._deadlines:
            self._none_left.set()

    async def close(self, grace_s: float) -> None:
        """Take no more, and wait for the rest. Those that outlast the grace end as if timed out."""
        self._is_closed = True
        if self._deadlines:
            await wait_at_most(self._none_left, grace_s)
        self.were_cut = True
        for deadline in self._deadlines:
            end_now(deadline)


def end_now(deadline: asyncio.Timeout) -> None:
    if not deadline.expired():
        deadline.reschedule(0)
