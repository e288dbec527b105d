"""Sends the client its reply. No event goes out before the engine's first output, to allow a retry."""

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
from kvrouter.router.protocol.outputs import read_output
from kvrouter.router.protocol.sse import KEEP_ALIVE
from kvrouter.router.protocol.stream import Chunk, StreamReader

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_RETRY_AFTER = b"retry-after"


class Reply:
    def __init__(self, call: Call, api: Api, headers: Headers) -> None:
        self.headers = headers
        """The router's own headers, which are added to the engine's."""
        self._call = call
        self._api = api
        self._stream: StreamReader | None = None
        self._keep_alive: asyncio.TimerHandle | None = None
        self._written_at = 0.0

    @property
    def has_output(self) -> bool:
        """Whether the client has been sent an event, which rules out a retry. Keep-alives do not count."""
        return self._stream is not None

    @property
    def has_error_event(self) -> bool:
        """Whether the engine ended the stream with an error event, which the client got unchanged."""
        return self._stream is not None and self._stream.error is not None

    @property
    def was_aborted(self) -> bool:
        """Whether the stream's finish reason says that the engine gave up on the request."""
        return self._stream is not None and "abort" in self._stream.finish_reasons

    def keep_alive(self, interval_s: float) -> None:
        """Sends an SSE comment after each silence this long, since load balancers cut idle connections."""
        self._written_at = self._written_at or time.monotonic()
        delay_s = self._written_at + interval_s - time.monotonic()
        self._keep_alive = asyncio.get_running_loop().call_later(delay_s, self._on_timer, interval_s)

    def end_keep_alive(self) -> None:
        if self._keep_alive:
            self._keep_alive.cancel()

    def _on_timer(self, interval_s: float) -> None:
        now = time.monotonic()
        if now >= self._written_at + 0.99 * interval_s:  # Timers can fire a little early.
            self._written_at = now
            if not self._call.is_congested:
                self._write(_STREAM_HEADERS + self.headers, KEEP_ALIVE)
        self.keep_alive(interval_s)

    async def relay(self, leg: Leg, exchange: Exchange, stopwatch: Stopwatch) -> None:
        """Sends the leg's whole reply to the client. Raises LegError if a stream breaks or has an error."""
        headers = for_client(leg.response.headers) + self.headers
        if leg.is_stream:
            await self._relay_stream(leg, exchange, headers, stopwatch)
        elif self._call.status is None:
            self._relay_body(leg.first, exchange, headers, stopwatch)
        else:  # A keep-alive has already begun a stream.
            raise LegError(leg.rank, Fault.BROKEN, "its reply is not a stream")

    def _relay_body(self, body: bytes, exchange: Exchange, headers: Headers, stopwatch: Stopwatch) -> None:
        output = read_output(body)
        usage = output.usage
        self._call.answer(200, headers, exchange.hits.corrected(body, usage) if usage else body)
        now = time.monotonic()
        stopwatch.answered(output.finish_reasons, exchange.prefilled_at, now)
        exchange.booking.completed(usage.output_tokens if usage else None, now)

    async def _relay_stream(
        self, leg: Leg, exchange: Exchange, headers: Headers, stopwatch: Stopwatch
    ) -> None:
        call, hits, booking = self._call, exchange.hits, exchange.booking
        stream = self._stream = leg.reader

        def record(chunk: Chunk, now: float) -> None:
            self._written_at = now
            if chunk.events:
                leg.note_output(now)
                booking.streamed(chunk.events, now)
                stopwatch.streamed(chunk, now)

        def on_data(data: bytes) -> bool:
            """The hot path. It runs in the engine socket's callback, so no task wakes for a chunk."""
            chunk = stream.feed(data)
            if chunk.data:
                call.stream_more(hits.corrected_events(chunk))
                record(chunk, time.monotonic())
            return not call.is_congested

        self._write(headers, hits.corrected_events(leg.first_chunk))
        now = time.monotonic()
        stopwatch.stream_began(now, exchange.prefilled_at, exchange.request.is_one_sequence)
        record(leg.first_chunk, now)
        if not exchange.is_retry:  # The clean-up after a failed attempt may still need to send the body.
            exchange.request.body.release()
        try:
            while not await leg.response.forward(on_data):
                await call.flush()
                leg.note_resumed(time.monotonic())
        except UpstreamError as error:
            if not stream.has_final_event:
                raise LegError.of(leg.rank, error) from None
        except asyncio.CancelledError:
            # Many clients hang up at the final event, which can be before the engine has ended its body.
            if not (call.client_has_left and stream.has_final_event):
                raise
        self._end_stream(leg, exchange.request.is_one_sequence)
        now, hits.usage = time.monotonic(), stream.usage or hits.usage
        stopwatch.stream_ended(stream.output_tokens, now)
        booking.completed(stream.output_tokens, now)

    def _end_stream(self, leg: Leg, is_one_sequence: bool) -> None:
        stream = leg.reader
        rest = stream.finish().data
        if error := stream.error:
            closing = self._api.errors.after_engine_error(error.message, stream)
            self._call.end_stream(rest + b"\n\n" + closing if rest and closing else rest + closing)
            # An error after output is the worker's fault whatever its status. vLLM gives many of them a 400.
            raise LegError(leg.rank, Fault.SERVER_ERROR, error.message)
        # A clean end of the body proves nothing: a proxy also sends one when the engine behind it dies.
        if not (stream.has_final_event or (is_one_sequence and stream.finish_reasons and not rest.strip())):
            raise LegError(leg.rank, Fault.BROKEN, "its stream ended in the middle of the reply")
        self._call.end_stream(rest)

    def _write(self, headers: Headers, events: bytes) -> None:
        if self._call.status is None:
            self._call.stream(headers, events)
        else:
            self._call.stream_more(events)

    def fail(self, error: ApiError) -> None:
        """Tells the client of the error, as a whole reply or as the end of a stream that has begun."""
        call, answer = self._call, error.answer if isinstance(error, LegError) else None
        if call.is_answered:
            return
        if call.status is not None:
            if answer is not None:  # It is too late to pass on the engine's status, but not its message.
                status, reported = answer[0].status, read_output(answer[1]).error
                error = ApiError(
                    status, error.code, reported.message if reported else f"it answered {status}"
                )
            call.end_stream(self._api.errors.events(error, self._stream or StreamReader()))
            return
        if answer is not None:
            status, headers, body = answer[0].status, for_client(answer[0].headers), answer[1]
        else:
            status, body = error.status, self._api.errors.body(error)
            headers = [(b"content-type", b"application/json")]
        retry_after_s = error.retry_after_s or (1 if status == 503 else None)
        if retry_after_s and _RETRY_AFTER not in dict(headers):
            headers.append((_RETRY_AFTER, b"%d" % retry_after_s))
        call.answer(status, headers + self.headers, body)
