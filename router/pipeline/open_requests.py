"""The inference requests open now: limits on their number, size and life, and their end at shutdown."""

import asyncio
import math
import time
from collections import Counter
from itertools import takewhile

from kvrouter.events.time_slicer import TimeSlicer
from kvrouter.router.config.settings import Settings
from kvrouter.router.errors import ApiError
from kvrouter.router.http.descriptors import Descriptors
from kvrouter.router.pipeline.body_budget import BodyBudget, Share, check_own_part
from kvrouter.router.pipeline.call import Call
from kvrouter.router.protocol.apis import Api
from kvrouter.router.protocol.body import Body
from kvrouter.router.protocol.form import Form

_LINGER_S = 2.0
_POLL_S = 0.005


class OpenRequests:
    def __init__(self, settings: Settings, descriptors: Descriptors) -> None:
        self.is_stopping = False
        """The router has been told to stop, though it may still take requests for a while."""
        self._upload_timeout_s = settings.upload_timeout
        self._limit = settings.max_open_requests
        self._timeout_s = settings.request_timeout
        self._max_body_bytes = min(settings.max_body_bytes, settings.max_open_bytes)
        self._max_json_depth = settings.max_json_depth
        self._slicer = TimeSlicer()
        self.bodies = BodyBudget(settings.max_open_bytes)
        self._descriptors = descriptors
        self._due_at: dict[Call, float] = {}
        """Oldest first."""
        self._shares: dict[Call, Share] = {}
        self._tenants: dict[Call, str] = {}
        self._open_by_tenant: Counter[str] = Counter()
        self._is_closed = False
        self._is_in_grace = False
        self._left_open_at = -math.inf
        """When a reply last ended during the stop without telling its client to close the connection."""

    def __len__(self) -> int:
        return len(self._due_at)

    def part_of_room(self, body_bytes: int) -> float:
        """How much of the limits on open requests one such request takes, from 0 to 1."""
        return max(1 / self._most_requests, body_bytes / self.bodies.limit)

    @property
    def _most_requests(self) -> int:
        return max(1, min(self._limit, self._descriptors.max_requests))

    def enter(self, call: Call, tenant: str | None = None) -> None:
        """`tenant` is given where there are several, so that it cannot take the room of the others."""
        # A load balancer cannot move an open connection, so it gets one more reply, which closes it.
        if self._is_closed and not (self._is_in_grace and call.connection.is_reused):
            raise ApiError(503, "shutting_down", "The router is shutting down.")
        if len(self._due_at) >= self._descriptors.max_requests:
            call.connection.close_after_reply()  # The next client needs its descriptor.
            message = f"The router's limit of {self._descriptors.limit} open files allows no more requests."
            raise ApiError(503, "out_of_sockets", message)
        if len(self._due_at) >= self._limit:
            message = f"The router is at its limit of {self._limit} open requests."
            raise ApiError(503, "too_many_requests", message)
        if tenant:
            free = self._most_requests - len(self._due_at) - 1
            check_own_part(tenant, self._open_by_tenant[tenant], free, "requests")
            self._tenants[call] = tenant
            self._open_by_tenant[tenant] += 1
        self._due_at[call] = time.monotonic() + self._timeout_s

    async def read_bytes(self, call: Call, limit: int) -> bytes:
        """The body counts against `max_open_bytes` until `leave`."""
        share = self._shares[call] = Share(self.bodies, self._tenants.get(call))
        return await call.read_body(limit, self._upload_timeout_s, share, self._slicer)

    async def read_body(self, call: Call, api: Api | None = None) -> Body:
        """A stream releases its share of `max_open_bytes` earlier, once no retry can need the body."""
        raw = await self.read_bytes(call, self._max_body_bytes)
        if api and api.takes_form:
            content_type = call.header(b"content-type", b"")
            return await Form.parse(raw, content_type, self._slicer, self._shares[call].release)
        return await self.parse_body(call, raw)

    def make_room(self, call: Call, size: int) -> None:
        """For a body that grows by its stored history. Raises ApiError if that does not fit."""
        if size > self._max_body_bytes:
            message = f"With its history, the request is over the limit of {self._max_body_bytes} bytes."
            raise ApiError(413, "body_too_large", message)
        self._shares[call].arrived(size)

    async def parse_body(self, call: Call, raw: bytes) -> Body:
        return await Body.read(raw, self._max_json_depth, self._slicer, self._shares[call].release)

    def leave(self, call: Call) -> None:
        self._due_at.pop(call, None)
        if tenant := self._tenants.pop(call, None):
            self._open_by_tenant[tenant] -= 1
            if not self._open_by_tenant[tenant]:
                del self._open_by_tenant[tenant]
        if share := self._shares.pop(call, None):
            share.release()
        if self.is_stopping and call.is_answered and call.connection.keeps_alive:
            self._left_open_at = time.monotonic()

    def enforce(self, now: float) -> None:
        for call, _ in takewhile(lambda each: each[1] < now, self._due_at.items()):
            call.interrupt(ApiError(504, "timeout", f"No complete answer within {self._timeout_s:g} s."))
        self.bodies.tick(now)
        self._descriptors.read_limit()

    async def close(self, grace_s: float) -> None:
        """Refuse new requests, and wait for the open ones. Those that outlast the grace end in an error."""
        self._is_closed = self._is_in_grace = True
        give_up_at = time.monotonic() + grace_s
        while self._expects_more() and time.monotonic() < give_up_at:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)
        self._is_in_grace = False
        for call in self._due_at:
            call.interrupt(ApiError(503, "shutting_down", "The router shut down before the reply ended."))

    def _expects_more(self) -> bool:
        """A client often sends its next request as soon as a reply ends, before it could see us close."""
        return bool(self._due_at) or time.monotonic() < self._left_open_at + _LINGER_S
