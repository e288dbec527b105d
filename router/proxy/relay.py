"""Carries an engine's reply to the client."""

import re
import time

from starlette.types import Send

from router.errors import ApiError
from router.proxy.connection import Headers, Response
from router.proxy.headers import for_client
from router.proxy.sse import EventFramer
from router.scheduling.booking import Booking

_MAX_REPLY_BYTES = 512 * 2**20
_COMPLETION_TOKENS = re.compile(rb'"completion_tokens": ?(\d{1,9})')


class Reply:
    """What the client is sent. Nothing goes out before the engine's first bytes, to allow a retry."""

    __slots__ = ("_send", "headers", "is_finished", "status")

    def __init__(self, send: Send, headers: Headers) -> None:
        self.headers = headers
        self.status: int | None = None
        self.is_finished = False
        self._send = send

    async def relay(self, response: Response, booking: Booking) -> None:
        """Raises UpstreamError if the engine's reply breaks off."""
        if response.status == 200 and response.header(b"content-type").startswith(b"text/event-stream"):
            await self._relay_stream(response, booking)
            return
        body = await response.read_all(_MAX_REPLY_BYTES)
        if response.status == 200:
            found = _COMPLETION_TOKENS.match(body, max(0, body.rfind(b'"completion_tokens":')))
            booking.completed(found and int(found[1]), time.monotonic())
        elif response.status < 500 and response.status != 429:
            booking.refused(time.monotonic())
        # The engine is done, however slowly the client reads.
        booking.release(time.monotonic())
        await self.whole(response.status, for_client(response.headers), body)

    async def _relay_stream(self, response: Response, booking: Booking) -> None:
        framer, send = EventFramer(), self._send
        while data := await response.read():
            if events := framer.feed(data):
                booking.streamed(events.count(b"data:"), time.monotonic())
                if self.status is None:
                    await self._start(200, for_client(response.headers))
                await send({"type": "http.response.body", "body": events, "more_body": True})
        booking.completed(None, time.monotonic())
        booking.release(time.monotonic())
        if self.status is None:
            await self._start(200, for_client(response.headers))
        await self._finish(framer.rest())

    async def whole(self, status: int, headers: Headers, body: bytes) -> None:
        await self._start(status, [*headers, (b"content-length", b"%d" % len(body))])
        await self._finish(body)

    async def fail(self, error: ApiError) -> None:
        if self.status is None:
            await self.whole(error.status, [(b"content-type", b"application/json")], error.body())
        elif not self.is_finished:
            await self._finish(b"data: %b\n\ndata: [DONE]\n\n" % error.body())

    async def _start(self, status: int, headers: Headers) -> None:
        self.status = status
        await self._send({"type": "http.response.start", "status": status, "headers": headers + self.headers})

    async def _finish(self, body: bytes) -> None:
        self.is_finished = True
        await self._send({"type": "http.response.body", "body": body})
