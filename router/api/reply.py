"""What the client is sent. Nothing goes out before the engine's first output, to allow a retry."""

import re
import time

from starlette.types import Send

from router.errors import ApiError
from router.handoff.exchange import Exchange
from router.handoff.hits import Hits
from router.handoff.leg import Fault, Leg, LegError
from router.proxy.apis import Api
from router.proxy.connection import Headers
from router.proxy.headers import for_client
from router.proxy.stream_events import error_among

_HAS_USAGE = b't_tokens":'  # The end of prompt_tokens, and of input_tokens.
_DATA_LINE = re.compile(rb"(?<=data: )(\{[^\r\n]*)")


class Reply:
    __slots__ = ("_api", "_last_events", "_send", "has_error_event", "headers", "is_finished", "status")

    def __init__(self, send: Send, api: Api, headers: Headers) -> None:
        self.headers = headers
        self.status: int | None = None
        self.is_finished = False
        self.has_error_event = False
        self._send = send
        self._api = api
        self._last_events = b""

    async def relay(self, leg: Leg, exchange: Exchange) -> None:
        """Raises LegError if a stream breaks off."""
        booking, hits = exchange.booking, exchange.hits
        headers = for_client(leg.response.headers)
        if leg.is_stream:
            await self._start(200, headers)
            rest = await self._relay_events(leg, exchange)
        else:
            rest = hits.corrected(leg.first)
        now = time.monotonic()
        booking.completed(hits.usage.output_tokens if hits.usage else None, now)
        # The engine is done, however slowly the client reads.
        booking.release(now)
        leg.close()
        hits.count()
        await (self._finish(rest) if leg.is_stream else self._whole(200, headers, rest))

    async def _relay_events(self, leg: Leg, exchange: Exchange) -> bytes:
        """Returns what follows the last whole event."""
        booking, send = exchange.booking, self._send
        events, earlier = leg.first, b""
        while events:
            booking.streamed(events.count(b"data:"), time.monotonic())
            if _HAS_USAGE in events:
                events = _with_true_hit(events, exchange.hits)
            earlier, self._last_events = self._last_events, events
            await send({"type": "http.response.body", "body": events, "more_body": True})
            events = await leg.more()
        ending = earlier + self._last_events + leg.framer.rest()
        self.has_error_event = error_among(ending) is not None
        # Without a length or chunks, only the last event tells a whole stream from a broken one.
        if leg.response.ends_at_close and not (self.has_error_event or self._api.stream_end.search(ending)):
            raise LegError(leg.rank, Fault.BROKEN, "the connection closed in the middle of the reply")
        return leg.framer.rest()

    async def fail(self, error: ApiError) -> None:
        if self.status is not None:
            if not self.is_finished:
                await self._finish(self._api.error_event(error, self._last_events))
        elif isinstance(error, LegError) and error.answer is not None:
            response, body = error.answer
            await self._whole(response.status, for_client(response.headers), body)
        else:
            headers = [(b"content-type", b"application/json")]
            if error.retry_after_s is not None:
                headers.append((b"retry-after", b"%d" % error.retry_after_s))
            if error.status == 408:  # The rest of its body would be taken for the next request.
                headers.append((b"connection", b"close"))
            await self._whole(error.status, headers, self._api.error_body(error))

    async def _whole(self, status: int, headers: Headers, body: bytes) -> None:
        await self._start(status, [*headers, (b"content-length", b"%d" % len(body))])
        await self._finish(body)

    async def _start(self, status: int, headers: Headers) -> None:
        self.status = status
        await self._send({"type": "http.response.start", "status": status, "headers": headers + self.headers})

    async def _finish(self, body: bytes) -> None:
        self.is_finished = True
        await self._send({"type": "http.response.body", "body": body})


def _with_true_hit(events: bytes, hits: Hits) -> bytes:
    parts = _DATA_LINE.split(events)
    for at in range(1, len(parts), 2):
        if _HAS_USAGE in parts[at]:
            parts[at] = hits.corrected(parts[at])
    return b"".join(parts)
