"""Passes one attempt's output to the client."""

import asyncio
import math
import time

from kvrouter.router.errors import ApiError
from kvrouter.router.handoff.exchange import Exchange
from kvrouter.router.handoff.leg import Fault, Leg, LegError
from kvrouter.router.http.errors import UpstreamError
from kvrouter.router.http.headers import for_client
from kvrouter.router.pipeline.reply import Reply
from kvrouter.router.pipeline.resume.splice import Splice
from kvrouter.router.pipeline.resume.taps import Tap
from kvrouter.router.pipeline.stopwatch import Stopwatch
from kvrouter.router.protocol.outputs import read_output
from kvrouter.router.protocol.stream import Chunk, StreamReader


class Relay:
    """Owns the attempt's booking and its leg until `close`, which is safe to repeat."""

    leg: Leg
    _has_leg = False
    _spliced: StreamReader | None = None
    """Reads what the client is sent, where that is not what the engine sent."""
    _unsent: bytes | None = None
    _may_resume = _is_over = False
    _broken_by: UpstreamError | None = None
    _moved_by: UpstreamError | None = None
    _may_move_at = 0.0
    _move_delay_s = 0.5
    _rest = b""

    def __init__(self, exchange: Exchange, stopwatch: Stopwatch, reply: Reply) -> None:
        self.exchange = exchange
        self._stopwatch = stopwatch
        self._reply = reply
        self._tap: Tap | None = None
        self._attempt = reply.entry.attempts[-1]
        self._client_body = exchange.request.body
        if not reply.has_output:
            reply.exchange = exchange
        if reply.resumption:
            reply.resumption.prepare(exchange)

    @property
    def is_running(self) -> bool:
        """Whether its engine could still finish the reply."""
        return self._failure() is None

    async def begin(self, leg: Leg) -> None:
        """Returns once there is something new for the client. Until then, a LegError allows a retry."""
        self.leg, self._has_leg, reply = leg, True, self._reply
        if not leg.is_stream:
            if reply.call.status is not None:  # A keep-alive has already begun a stream.
                raise LegError(leg.rank, Fault.BROKEN, "its reply is not a stream")
            return
        chunk, now, resumption = leg.first_chunk, time.monotonic(), reply.resumption
        self._may_resume = resumption is not None
        if resumption and (tap := resumption.new_tap(self.exchange)):
            self._tap = tap
            chunk.data = leg.first = tap.take_prompt_ids(chunk.data)
        if isinstance(self._tap, Splice):
            self._unsent = await self._skip_overlap(chunk)
            self._take_over()
        else:
            self._stopwatch.stream_began(
                now, self.exchange.prefilled_at, self.exchange.request.is_one_sequence
            )
            reply.stream, reply.stopwatch = leg.reader, self._stopwatch
            self._unsent = self._for_client(chunk, now)
            self._stopwatch.streamed(chunk, now)
            if not self.exchange.is_retry:  # The clean-up after a failed attempt may still need to send it.
                self._client_body.release()
            if resumption and self._tap:
                resumption.keep()
        if resumption and self._tap:
            leg.on_move(self._ask_to_move)
            self.exchange.request.body.release()  # It is this attempt's own.

    async def _skip_overlap(self, chunk: Chunk) -> bytes:
        """Reads a continuation until it has got past what the client already has."""
        leg = self.leg
        leg.on_move(lambda cause: leg.response.fail(cause) if self.exchange.can_move() else None)
        while not (events := self._for_client(chunk, time.monotonic())):
            if failure := self._failure():
                raise failure
            if self._is_over:
                return self._last_events()
            try:
                data = await leg.response.read()
                chunk = leg.reader.feed(data)
            except UpstreamError as error:
                raise LegError.of(leg.rank, error) from None
            if not data:
                self._body_ended()
        return events

    def _take_over(self) -> None:
        reply = self._reply
        assert reply.resumption and reply.stream and reply.stopwatch  # noqa: PT018
        self._spliced = StreamReader()
        self._spliced.first_payload, self._spliced.deltas = reply.stream.first_payload, reply.stream.deltas
        self._spliced.usage = reply.stream.usage
        reply.stream, reply.resumption.tap, self._stopwatch = self._spliced, self._tap, reply.stopwatch
        self._stopwatch.stream_resumed()

    async def run(self) -> LegError | None:
        """Sends the reply to its end. Returns the cause instead, if another worker might finish it.

        Raises LegError if a stream fails for good.
        """
        if not self.leg.is_stream:
            self._answer()
            return None
        if self._unsent is not None:
            events, self._unsent = self._unsent, None
            self._write(events)
        await self._forward()
        failure = self._failure()
        if self._may_resume and (cause := failure or self._moved_by):
            return cause if isinstance(cause, LegError) else LegError.of(self.leg.rank, cause)
        self._end(failure)
        return None

    def stay(self, may_move_later: bool) -> None:
        """No other worker has taken over. A stream that is running may still be resumed if it breaks."""
        now = time.monotonic()
        self._may_move_at = now + self._move_delay_s if may_move_later else math.inf
        self._move_delay_s *= 2  # Each try is a pause for the client.
        self.leg.note_resumed(now)
        self._moved_by, self._may_resume = None, self.is_running
        if self._tap and not (self._may_resume or self._spliced):
            self._unsent = self._tap.finish(b"")

    def close(self, error: BaseException | None = None) -> None:
        if (meter := self.exchange.booking.meter) and self._has_leg:
            hits, stream = self.exchange.hits, self.leg.reader if self.leg.is_stream else None
            usage = (stream and stream.usage) or hits.usage
            # Until its end, a stream with several sequences reports only one of them.
            if not stream or stream.has_final_event or self.exchange.request.is_one_sequence:
                output_tokens = stream.output_tokens if stream else None
                meter.report(usage.prompt_tokens if usage else None, hits.cached_tokens, output_tokens)
        self.exchange.booking.release(time.monotonic())
        self._attempt.end(error)
        if self._has_leg:
            self.leg.close(error.fault if isinstance(error, LegError) else None)

    def _answer(self) -> None:
        exchange, body = self.exchange, self.leg.first
        output = read_output(body)
        usage, headers = output.usage, for_client(self.leg.response.headers) + self._reply.headers
        self._reply.call.answer(200, headers, exchange.hits.corrected(body, usage) if usage else body)
        now = time.monotonic()
        self._stopwatch.answered(output.finish_reasons, exchange.prefilled_at, now)
        exchange.booking.completed(usage.output_tokens if usage else None, now)

    def _ask_to_move(self, cause: UpstreamError) -> None:
        resumption, reader = self._reply.resumption, self.leg.reader
        if self._moved_by or reader.has_final_event or reader.finish_reasons or self.leg.response.has_ended:
            return
        if resumption and time.monotonic() >= self._may_move_at and resumption.can_move(resumption):
            self._moved_by = cause
            self.leg.response.interrupt()

    async def _forward(self) -> None:
        leg, reply = self.leg, self._reply
        call, stream = reply.call, leg.reader
        on_data = self._relay_events if self._spliced else self._relay_token
        try:
            while not self._must_stop():
                if await leg.response.forward(on_data):
                    self._body_ended()
                else:
                    await call.flush()
                    leg.note_resumed(time.monotonic())
        except UpstreamError as error:
            self._is_over, self._broken_by = True, None if stream.has_final_event else error
        except asyncio.CancelledError:
            # Many clients hang up at the final event, which can be before the engine has ended its body.
            if not (call.client_has_left and stream.has_final_event):
                raise
            self._is_over, self._may_resume = True, False

    # These two run outside the request's task, so no task wakes for a chunk. False means stop.

    def _relay_token(self, data: bytes) -> bool:
        """The hot path: what `_relay_events` does, for a read that is only one more token."""
        leg, reply, exchange, tap = self.leg, self._reply, self.exchange, self._tap
        if (exchange.hits.edits and exchange.hits.may_edit(data)) or not leg.reader.read_token(data):
            return self._relay_events(data)
        now = time.monotonic()
        leg.note_output(now)
        exchange.booking.streamed(1, now)
        self._stopwatch.tokens_came(1, now)
        if tap:
            data = tap.feed(data, False, now)
        if data := reply.visible(data) if leg.reader.usage else data:
            reply.call.stream_more(data)
            reply.written_at = now
        return not reply.call.is_congested

    def _relay_events(self, data: bytes) -> bool:
        reply, spliced = self._reply, self._spliced
        chunk = self.leg.reader.feed(data)
        if chunk.data:
            now = time.monotonic()
            events = self._for_client(chunk, now)
            self._stopwatch.streamed(spliced.feed(events) if spliced else chunk, now)
            if events := reply.visible(events):
                reply.call.stream_more(events)
                reply.written_at = now
            if (chunk.needs_holdback or spliced) and self._must_stop():
                return False
        return not reply.call.is_congested

    def _must_stop(self) -> bool:
        has_failed = (self._may_resume or self._spliced) and self.leg.reader.has_failed
        return bool(self._is_over or self._moved_by or has_failed or (self._tap and self._tap.misfit))

    def _for_client(self, chunk: Chunk, now: float) -> bytes:
        exchange, tap = self.exchange, self._tap
        if chunk.events:
            self.leg.note_output(now)
            exchange.booking.streamed(chunk.events, now)
        events = exchange.hits.corrected_events(chunk)
        if tap is None:
            return events
        if chunk.needs_holdback and (reader := self.leg.reader).has_final_event and not reader.has_failed:
            return tap.finish(events)
        return tap.feed(events, chunk.needs_holdback, now)

    def _write(self, events: bytes) -> None:
        if self._spliced:
            self._stopwatch.streamed(self._spliced.feed(events), time.monotonic())
        reply = self._reply
        reply.write(for_client(self.leg.response.headers) + reply.headers, reply.visible(events))

    def _body_ended(self) -> None:
        self._is_over, self._rest = True, self.leg.reader.finish().data

    def _last_events(self) -> bytes:
        rest, self._rest = self._rest, b""
        return self._tap.finish(rest) if self._tap else rest

    def _failure(self) -> LegError | None:
        rank, stream = self.leg.rank, self.leg.reader
        if self._broken_by:
            return LegError.of(rank, self._broken_by)
        if stream.error:
            # An error after output is the worker's fault whatever its status. vLLM gives many of them a 400.
            return LegError(rank, Fault.SERVER_ERROR, stream.error.message)
        if self._tap and self._tap.misfit:
            return LegError(rank, Fault.BROKEN, "its stream does not fit the one that it took over")
        # A clean end of the body proves nothing: a proxy also sends one when the engine behind it dies.
        has_finished = (
            self.exchange.request.is_one_sequence and stream.finish_reasons and not self._rest.strip()
        )
        if self._is_over and not (stream.has_final_event or has_finished):
            return LegError(rank, Fault.BROKEN, "its stream ended in the middle of the reply")
        return LegError(rank, Fault.SERVER_ERROR, "it aborted the request") if stream.has_failed else None

    def _end(self, failure: LegError | None) -> None:
        exchange, call, stream = self.exchange, self._reply.call, self.leg.reader
        if failure and self._spliced:  # The engine's own ending may not even be in the client's API.
            raise self._final(failure)
        if failure and failure.fault is not Fault.SERVER_ERROR:
            raise failure
        rest, now = self._last_events(), time.monotonic()
        if not self._spliced:
            rest = self._reply.visible(rest)
        if failure and stream.error:
            closing = exchange.request.api.errors.after_engine_error(stream.error.message, stream)
            is_whole = not (rest and closing) or rest.endswith(b"\n\n")
            call.end_stream(rest + closing if is_whole else rest + b"\n\n" + closing)
            raise failure
        if self._spliced:
            self._write(rest)
            if failure := self._failure():
                raise self._final(failure)
        call.end_stream(b"" if self._spliced else rest)
        exchange.hits.usage = stream.usage or exchange.hits.usage
        self._stopwatch.stream_ended((self._spliced or stream).output_tokens, now)
        exchange.booking.completed(stream.output_tokens, now)

    def _final(self, failure: LegError) -> ApiError:
        """A misfit is no fault of the worker's."""
        return ApiError(502, failure.code, str(failure)) if self._tap and self._tap.misfit else failure
