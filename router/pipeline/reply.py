"""What the client is sent. No event goes out before the engine's first output, to allow a retry."""

import asyncio
import time

from kvrouter.router.errors import ApiError
from kvrouter.router.handoff.exchange import Exchange
from kvrouter.router.handoff.leg import LegError
from kvrouter.router.http.headers import Headers, for_client
from kvrouter.router.pipeline.call import Call
from kvrouter.router.pipeline.request_entry import RequestEntry
from kvrouter.router.pipeline.resume.resumption import Resumption
from kvrouter.router.pipeline.stopwatch import Stopwatch
from kvrouter.router.protocol.apis import Api
from kvrouter.router.protocol.hidden_usage import HiddenUsage
from kvrouter.router.protocol.outputs import read_output
from kvrouter.router.protocol.sse import KEEP_ALIVE
from kvrouter.router.protocol.stream import StreamReader

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_RETRY_AFTER = b"retry-after"


class Reply:
    def __init__(self, call: Call, api: Api, headers: Headers, entry: RequestEntry) -> None:
        self.entry = entry
        self.headers = self._standing_headers = headers
        """The router's own headers, which are added to the engine's."""
        self.call = call
        self._api = api
        self.stream: StreamReader | None = None
        """Has read the events that the client was sent."""
        self.hidden_usage: HiddenUsage | None = None
        self.exchange: Exchange | None = None
        """The attempt that began the output or, until one has, the latest."""
        self.stopwatch: Stopwatch | None = None
        self.resumption: Resumption | None = None
        self._keep_alive: asyncio.TimerHandle | None = None
        self.written_at = 0.0

    @property
    def has_output(self) -> bool:
        """Whether the client has been sent an event, which rules out a retry. Keep-alives do not count."""
        return self.stream is not None

    @property
    def has_error_event(self) -> bool:
        """Whether the engine ended the stream with an error event, which the client got unchanged."""
        return self.stream is not None and self.stream.error is not None

    @property
    def was_aborted(self) -> bool:
        """Whether the stream's finish reason says that the engine gave up on the request."""
        return self.stream is not None and "abort" in self.stream.finish_reasons

    def set_limit_headers(self, headers: Headers) -> None:
        self.headers = self._standing_headers = [self._standing_headers[0], *headers]

    def set_routing_headers(self, headers: Headers) -> None:
        self.headers = self._standing_headers + headers

    def visible(self, events: bytes) -> bytes:
        """The events without any usage that the client did not ask for."""
        if self.hidden_usage and self.stream and self.stream.usage:
            return self.hidden_usage.strip(events)
        return events

    def keep_alive(self, interval_s: float) -> None:
        """Sends an SSE comment after each silence this long, since load balancers cut idle connections."""
        self.written_at = self.written_at or time.monotonic()
        delay_s = self.written_at + interval_s - time.monotonic()
        self._keep_alive = asyncio.get_running_loop().call_later(delay_s, self._on_timer, interval_s)

    def close(self) -> None:
        if self._keep_alive:
            self._keep_alive.cancel()
        if self.resumption:
            self.resumption.kept.release()
        exchange, call = self.exchange, self.call
        if exchange and (self.stream or call.is_answered or (call.client_has_left and exchange.last_reached)):
            self._count_tokens(exchange)

    def _count_tokens(self, exchange: Exchange) -> None:
        """The engine's figures. For a reply that was cut short, our own fill in what it had not reported."""
        entry, stream, prefill = self.entry, self.stream, exchange.booking.prefill
        usage = (stream and stream.usage) or exchange.hits.usage
        is_whole = bool(stream.has_final_event and not stream.has_failed) if stream else self.call.is_answered
        entry.prompt_tokens = (usage and usage.prompt_tokens) or prefill.prompt.length
        if not (is_whole or exchange.request.is_one_sequence):  # Running usage is that of one sequence.
            entry.prompt_tokens = max(entry.prompt_tokens, prefill.prompt.length)
        entry.cached_tokens = exchange.hits.cached_tokens
        if not (is_whole or entry.cached_tokens) and exchange.hits.prefill_hit is None:
            entry.cached_tokens = min(prefill.cached_tokens, entry.prompt_tokens)
        if stream:
            reported = stream.output_tokens or 0
            entry.completion_tokens = reported if is_whole and reported else max(reported, stream.deltas)
        else:
            entry.completion_tokens = (usage.output_tokens if usage and is_whole else None) or 0

    def _on_timer(self, interval_s: float) -> None:
        now = time.monotonic()
        if now >= self.written_at + 0.99 * interval_s:  # Timers can fire a little early.
            self.written_at = now
            if not self.call.is_congested:
                self.write(_STREAM_HEADERS + self.headers, KEEP_ALIVE)
        self.keep_alive(interval_s)

    def write(self, headers: Headers, events: bytes) -> None:
        self.written_at = time.monotonic()
        if self.call.status is None:
            self.call.stream(headers, events)
        else:
            self.call.stream_more(events)

    def fail(self, error: ApiError) -> None:
        """Tells the client of the error, as a whole reply or as the end of a stream that has begun."""
        call, answer = self.call, error.answer if isinstance(error, LegError) else None
        if call.is_answered:
            return
        if call.status is not None:
            if answer is not None:  # It is too late to pass on the engine's status, but not its message.
                status, reported = answer[0].status, read_output(answer[1]).error
                error = ApiError(
                    status, error.code, reported.message if reported else f"it answered {status}"
                )
            call.end_stream(self._api.errors.events(error, self.stream or StreamReader()))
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
