"""What the client is sent. Nothing goes out before the engine's first output, to allow a retry."""

import asyncio
import re
import time

from router.errors import ApiError
from router.handoff.exchange import Exchange
from router.handoff.hits import Hits
from router.handoff.leg import Fault, Leg, LegError
from router.handoff.splitting import has_several_outputs
from router.proxy.apis import Api
from router.proxy.errors import UpstreamError
from router.proxy.headers import Headers, for_client
from router.proxy.stream_events import error_among, has_last_event
from router.server.call import Call
from router.telemetry.stopwatch import Stopwatch

_HAS_USAGE = b't_tokens":'  # The end of prompt_tokens, and of input_tokens.
_DATA_LINE = re.compile(rb"(?<=data: )(\{[^\r\n]*)")


class Reply:
    __slots__ = ("_api", "_call", "_earlier_events", "_last_events", "has_error_event", "headers")

    def __init__(self, call: Call, api: Api, headers: Headers) -> None:
        self.headers = headers
        self.has_error_event = False
        self._call = call
        self._api = api
        self._earlier_events = self._last_events = b""

    @property
    def has_begun(self) -> bool:
        return self._call.status is not None

    async def relay(self, leg: Leg, exchange: Exchange, stopwatch: Stopwatch) -> None:
        """Raises LegError if a stream breaks off."""
        hits, headers = exchange.hits, for_client(leg.response.headers) + self.headers
        if leg.is_stream:
            await self._relay_stream(leg, exchange, headers, stopwatch)
            if not self.has_error_event:
                stopwatch.stream_ended(hits.usage.output_tokens if hits.usage else None)
        else:
            self._call.answer(200, headers, hits.corrected(leg.first))
            stopwatch.answered(leg.first, exchange.prefilled_at)
        exchange.booking.completed(hits.usage.output_tokens if hits.usage else None, time.monotonic())

    async def _relay_stream(
        self, leg: Leg, exchange: Exchange, headers: Headers, stopwatch: Stopwatch
    ) -> None:
        call, response, feed, streamed = self._call, leg.response, leg.framer.feed, exchange.booking.streamed

        def noted(events: bytes) -> bytes:
            streamed(events.count(b"data:"), response.heard_at)
            if _HAS_USAGE in events:
                events = _with_true_hit(events, exchange.hits)
            self._earlier_events, self._last_events = self._last_events, events
            return events

        def pass_on(data: bytes) -> bool:
            if events := feed(data):
                call.stream_more(noted(events))
                stopwatch.streamed(events)
            return not call.is_congested

        call.stream(headers, noted(leg.first))
        stopwatch.stream_began(
            leg.first, exchange.prefilled_at, not has_several_outputs(exchange.request.body)
        )
        try:
            while not await response.forward(pass_on):
                await call.until_uncongested()
        except UpstreamError as error:
            raise LegError.of(leg.rank, error) from None
        except asyncio.CancelledError:
            # Many clients hang up at the last event, which can be before the engine has ended its body.
            if not (call.client_has_left and has_last_event(self._earlier_events + self._last_events)):
                raise
        ending = self._earlier_events + self._last_events + leg.framer.rest()
        self.has_error_event = error_among(ending) is not None
        # Without a length or chunks, only the last event tells a whole stream from a broken one.
        may_be_cut = response.ends_at_close or leg.framer.rest().strip()
        if may_be_cut and not has_last_event(ending):
            raise LegError(leg.rank, Fault.BROKEN, "the connection closed in the middle of the reply")
        call.end_stream(leg.framer.rest())

    def fail(self, error: ApiError) -> None:
        call = self._call
        if self.has_begun:
            if not call.is_answered:
                call.end_stream(self._api.error_event(error, self._last_events))
        elif isinstance(error, LegError) and error.answer is not None:
            response, body = error.answer
            call.answer(response.status, for_client(response.headers) + self.headers, body)
        else:
            headers = [(b"content-type", b"application/json"), *self.headers]
            if error.retry_after_s is not None:
                headers.append((b"retry-after", b"%d" % error.retry_after_s))
            call.answer(error.status, headers, self._api.error_body(error))


def _with_true_hit(events: bytes, hits: Hits) -> bytes:
    parts = _DATA_LINE.split(events)
    for at in range(1, len(parts), 2):
        if _HAS_USAGE in parts[at]:
            parts[at] = hits.corrected(parts[at])
    return b"".join(parts)
