"""What the client is sent. No event goes out before the engine's first output, to allow a retry."""

import asyncio
import time

from kvrouter.router.errors import ApiError
from kvrouter.router.handoff.exchange import Exchange
from kvrouter.router.handoff.leg import Fault, Leg, LegError
from kvrouter.router.http.errors import UpstreamError
from kvrouter.router.http.headers import Headers, for_client
from kvrouter.router.pipeline.call import Call
from kvrouter.router.pipeline.stopwatch import Stopwatch
from kvrouter.router.protocol.apis import Api
from kvrouter.router.protocol.stream_events import (
    StreamError,
    count_events,
    error_among,
    error_in_body,
    finish_reasons,
    has_last_event,
)

_KEEP_ALIVE = b": keep-alive\n\n"
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_RETRY_AFTER = b"retry-after"


class Reply:
    __slots__ = (
        "_api",
        "_call",
        "_earlier_events",
        "_engine_error",
        "_first_events",
        "_keep_alive",
        "_last_events",
        "_written_at",
        "headers",
        "was_aborted",
    )

    def __init__(self, call: Call, api: Api, headers: Headers) -> None:
        self.headers = headers
        self.was_aborted = False
        """The engine gave up on the stream, and said so in its finish reason."""
        self._call = call
        self._api = api
        self._first_events = self._earlier_events = self._last_events = b""
        self._engine_error: StreamError | None = None
        self._keep_alive: asyncio.TimerHandle | None = None
        self._written_at = 0.0

    @property
    def has_output(self) -> bool:
        """Until it has, the request can be tried again, even if keep-alives have gone out."""
        return bool(self._first_events)

    @property
    def has_error_event(self) -> bool:
        """The engine itself ended the stream with an error, which the client got as it came."""
        return self._engine_error is not None

    def keep_alive(self, interval_s: float) -> None:
        """Load balancers cut a connection that is idle for a minute, so fill each silence with a comment."""

        def on_timer() -> None:
            call, now = self._call, time.monotonic()
            if now >= self._written_at + 0.99 * interval_s:  # Timers can fire a little early.
                self._written_at = now
                if not call.is_congested:
                    self._write(_STREAM_HEADERS + self.headers, _KEEP_ALIVE)
            self.keep_alive(interval_s)

        self._written_at = self._written_at or time.monotonic()
        delay_s = self._written_at + interval_s - time.monotonic()
        self._keep_alive = asyncio.get_running_loop().call_later(delay_s, on_timer)

    def end_keep_alive(self) -> None:
        if self._keep_alive:
            self._keep_alive.cancel()

    async def relay(self, leg: Leg, exchange: Exchange, stopwatch: Stopwatch) -> None:
        """Raises LegError if a stream breaks off or ends in an error."""
        hits, headers = exchange.hits, for_client(leg.response.headers) + self.headers
        if leg.is_stream:
            await self._relay_stream(leg, exchange, headers, stopwatch)
            stopwatch.stream_ended(hits.usage.output_tokens if hits.usage else None)
        elif self._call.status is None:
            self._call.answer(200, headers, hits.corrected(leg.first))
            stopwatch.answered(leg.first, exchange.prefilled_at)
        else:
            raise LegError(leg.rank, Fault.BROKEN, "its reply is not a stream")
        exchange.booking.completed(hits.usage.output_tokens if hits.usage else None, time.monotonic())

    async def _relay_stream(
        self, leg: Leg, exchange: Exchange, headers: Headers, stopwatch: Stopwatch
    ) -> None:
        call, feed, streamed = self._call, leg.framer.feed, exchange.booking.streamed

        def noted(events: bytes) -> bytes:
            self._written_at = now = time.monotonic()
            if count := count_events(events):
                leg.note_output(now)
                streamed(count, now)
                self._engine_error = self._engine_error or error_among(events)
                events = exchange.hits.corrected_events(events)
                self._earlier_events, self._last_events = self._last_events, events
            return events

        def pass_on(data: bytes) -> bool:
            if events := feed(data):
                call.stream_more(noted(events))
                stopwatch.streamed(events)
            return not call.is_congested

        self._first_events = leg.first
        self._write(headers, noted(leg.first))
        if not exchange.is_retry:  # The clean-up after a failed attempt may have yet to send the body.
            exchange.request.body.release()
        is_one_sequence = exchange.request.is_one_sequence
        stopwatch.stream_began(leg.first, exchange.prefilled_at, is_one_sequence)
        try:
            while not await leg.response.forward(pass_on):
                await call.until_uncongested()
                leg.note_resumed(time.monotonic())
        except UpstreamError as error:
            if not self._has_ended():
                raise LegError.of(leg.rank, error) from None
        except asyncio.CancelledError:
            # Many clients hang up at the last event, which can be before the engine has ended its body.
            if not (call.client_has_left and self._has_ended()):
                raise
        self._end_stream(leg, is_one_sequence)

    def _end_stream(self, leg: Leg, is_one_sequence: bool) -> None:
        rest = leg.framer.rest()
        ending = self._earlier_events + self._last_events + rest
        self._engine_error = error = self._engine_error or error_among(rest)
        if error:
            closing = self._api.after_error(error.message, self._first_events, ending)
            self._call.end_stream(rest + b"\n\n" + closing if rest and closing else rest + closing)
            # After output, it is the worker's failure whatever its code. vLLM gives many a 400.
            raise LegError(leg.rank, Fault.SERVER_ERROR, error.message)
        # The end of the body proves nothing: a proxy ends it cleanly when the engine behind it dies.
        if not (has_last_event(ending) or (is_one_sequence and not rest.strip() and finish_reasons(ending))):
            raise LegError(leg.rank, Fault.BROKEN, "its stream ended in the middle of the reply")
        self.was_aborted = b'"abort"' in ending and "abort" in finish_reasons(ending)
        self._call.end_stream(rest)

    def _has_ended(self) -> bool:
        return self.has_error_event or has_last_event(self._earlier_events + self._last_events)

    def _write(self, headers: Headers, events: bytes) -> None:
        if self._call.status is None:
            self._call.stream(headers, events)
        else:
            self._call.stream_more(events)

    def fail(self, error: ApiError) -> None:
        call, answer = self._call, error.answer if isinstance(error, LegError) else None
        if call.is_answered:
            return
        if call.status is not None:
            if answer is not None:  # It is too late for the engine's status, but not for its words.
                refusal = error_in_body(answer[0].status, answer[1])
                error = ApiError(refusal.status, error.code, refusal.message)
            call.end_stream(self._api.error_event(error, self._first_events, self._last_events))
            return
        if answer is not None:
            status, headers, body = answer[0].status, for_client(answer[0].headers), answer[1]
        else:
            status, body = error.status, self._api.error_body(error)
            headers = [(b"content-type", b"application/json")]
        retry_after_s = error.retry_after_s or (1 if status == 503 else None)
        if retry_after_s and _RETRY_AFTER not in dict(headers):
            headers.append((_RETRY_AFTER, b"%d" % retry_after_s))
        call.answer(status, headers + self.headers, body)
