"""The inference requests open now: limits on their number, size and life, and their end at shutdown."""

import asyncio
import time
from itertools import takewhile

from events.pacing import wait_at_most
from router.config.settings import Settings
from router.errors import ApiError
from router.server.call import Call

_SMALL_BYTES = 64 * 1024


class OpenRequests:
    def __init__(self, settings: Settings) -> None:
        self._limit = settings.max_open_requests
        self._timeout_s = settings.request_timeout
        self._max_bytes = settings.max_open_bytes
        self._due_at: dict[Call, float] = {}
        """Oldest first."""
        self._large: dict[Call, None] = {}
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
        if call.body_bytes > _SMALL_BYTES or not call.has_body:
            self._large[call] = None

    def leave(self, call: Call) -> None:
        self._due_at.pop(call, None)
        self._large.pop(call, None)
        if self._is_closed and not self._due_at:
            self._none_left.set()

    def enforce(self, now: float) -> None:
        for call, _ in takewhile(lambda each: each[1] < now, self._due_at.items()):
            call.interrupt(ApiError(504, "timeout", f"No complete answer within {self._timeout_s:g} s."))
        room = self._max_bytes
        for call in self._large:
            room -= call.body_bytes
            if room < 0 and not call.has_body:
                message = f"The open requests' bodies are at their limit of {self._max_bytes} bytes."
                call.interrupt(ApiError(503, "too_many_requests", message, retry_after_s=1))

    async def close(self, grace_s: float) -> None:
        """Take no more, and wait for the rest. Those that outlast the grace end in an error."""
        self._is_closed = True
        if self._due_at:
            await wait_at_most(self._none_left, grace_s)
        for call in self._due_at:
            call.interrupt(ApiError(503, "shutting_down", "The router shut down before the reply ended."))
