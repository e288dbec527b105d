"""Times one request's phases, and notes how its reply ended."""

import time
from collections import Counter

from kvrouter.router.protocol.apis import Api
from kvrouter.router.protocol.outputs import read_output
from kvrouter.router.protocol.stream_events import payloads
from kvrouter.router.stats.latency import Latencies


class Stopwatch:
    """Each attempt at a request has its own. Only the one that answers gets as far as observing."""

    __slots__ = (
        "_api",
        "_arrived_at",
        "_booked_at",
        "_finish_reasons",
        "_first_at",
        "_is_one_sequence",
        "_last_at",
        "_latencies",
        "_pieces",
    )

    def __init__(
        self,
        api: Api,
        latencies: Latencies,
        finish_reasons: Counter[str],
        arrived_at: float,
        booked_at: float,
    ) -> None:
        self._api = api
        self._latencies = latencies
        self._finish_reasons = finish_reasons
        self._arrived_at = arrived_at
        self._booked_at = booked_at
        self._first_at = self._last_at = 0.0
        self._pieces = 0
        self._is_one_sequence = False

    def stream_began(self, events: bytes, prefilled_at: float | None, is_one_sequence: bool) -> None:
        """`prefilled_at` is when a prefill worker replied, if one has."""
        latencies, now = self._latencies, time.monotonic()
        latencies["time_to_first_token"].observe(now - self._arrived_at)
        latencies["request_prefill_time"].observe((prefilled_at or now) - self._booked_at)
        if prefilled_at:
            latencies["request_handoff_time"].observe(now - prefilled_at)
        self._first_at = self._last_at = now
        self._is_one_sequence = is_one_sequence
        self._pieces = self._read(events)
        if self._pieces > 1 and is_one_sequence:
            latencies["inter_token_latency"].observe(0.0, self._pieces - 1)

    def streamed(self, events: bytes) -> None:
        """Runs for every chunk, so it parses only those in which something ends."""
        api = self._api
        if pieces := self._read(events) if api.ending.search(events) else events.count(api.output_mark):
            now = time.monotonic()
            if self._pieces and self._is_one_sequence:
                self._latencies["inter_token_latency"].observe((now - self._last_at) / pieces, pieces)
            elif self._is_one_sequence:  # So far it had only opened a block of output.
                self._latencies["inter_token_latency"].observe(0.0, pieces - 1)
            self._pieces += pieces
            self._last_at = now

    def stream_ended(self, output_tokens: int | None) -> None:
        """A stream without usage of its own leaves `output_tokens` at the prefill leg's 1."""
        latencies, now, tokens = self._latencies, time.monotonic(), max(output_tokens or 0, self._pieces)
        # Usage also counts tokens that show no text, such as the one that ends the sequence.
        decode_s = (now if tokens > self._pieces else self._last_at) - self._first_at
        latencies["e2e_request_latency"].observe(now - self._arrived_at)
        latencies["request_decode_time"].observe(decode_s)
        if self._is_one_sequence and tokens > 1:
            latencies["time_per_output_token"].observe(decode_s / (tokens - 1))

    def answered(self, body: bytes, prefilled_at: float | None) -> None:
        """The reply was not streamed."""
        self._latencies["e2e_request_latency"].observe(time.monotonic() - self._arrived_at)
        if prefilled_at:
            self._latencies["request_prefill_time"].observe(prefilled_at - self._booked_at)
        if self._api.limits:
            for reason in read_output(body).finish_reasons:
                self._finish_reasons[reason] += 1

    def _read(self, events: bytes) -> int:
        pieces = 0
        for output in map(read_output, payloads(events)):
            pieces += output.pieces
            for reason in output.finish_reasons:
                self._finish_reasons[reason] += 1
        return pieces
