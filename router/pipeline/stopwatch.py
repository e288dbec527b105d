"""Records one request's latencies and finish reasons."""

from collections import Counter
from collections.abc import Iterable

from kvrouter.router.pipeline.request_entry import Timings
from kvrouter.router.protocol.stream import Chunk
from kvrouter.router.stats.latency import Latencies


class Stopwatch:
    """Each attempt has its own, but only the first to send the client output records anything."""

    def __init__(
        self,
        latencies: Latencies,
        finish_reasons: Counter[str],
        arrived_at: float,
        booked_at: float,
        timings: Timings,
    ) -> None:
        self._timings = timings
        self._latencies = latencies
        self._gaps = latencies["inter_token_latency"]
        self._finish_reasons = finish_reasons
        self._arrived_at = arrived_at
        self._booked_at = booked_at
        self._first_output_at = self._last_output_at = 0.0
        self._deltas = 0
        self._ending: tuple[str, ...] = ()
        self._is_one_sequence = False

    def stream_began(self, now: float, prefilled_at: float | None, is_one_sequence: bool) -> None:
        """`prefilled_at` is when the prefill worker replied, if it has. Call `streamed` next."""
        latencies, timings = self._latencies, self._timings
        timings.first_token_seconds = now - self._arrived_at
        timings.prefill_seconds = (prefilled_at or now) - self._booked_at
        latencies["time_to_first_token"].observe(timings.first_token_seconds)
        latencies["request_prefill_time"].observe(timings.prefill_seconds)
        if prefilled_at:
            timings.handoff_seconds = now - prefilled_at
            latencies["request_handoff_time"].observe(timings.handoff_seconds)
        self._first_output_at = self._last_output_at = now
        self._is_one_sequence = is_one_sequence

    def streamed(self, chunk: Chunk, now: float) -> None:
        if chunk.deltas:
            self.tokens_came(chunk.deltas, now)
        if chunk.finish_reasons:
            self._ending += chunk.finish_reasons

    def tokens_came(self, tokens: int, now: float) -> None:
        if self._is_one_sequence:  # The gaps between interleaved choices would mean nothing.
            if self._deltas:
                self._gaps.observe((now - self._last_output_at) / tokens, tokens)
            else:  # The first token has no gap, and the others came with it.
                self._gaps.observe(0.0, tokens - 1)
        self._deltas += tokens
        self._last_output_at = now

    def stream_resumed(self) -> None:
        """The client was not sent the old engine's ending, if that had one."""
        self._ending = ()

    def stream_ended(self, output_tokens: int | None, now: float) -> None:
        """`output_tokens` is from the stream's usage, if it had any."""
        self._count(self._ending)
        latencies, tokens = self._latencies, max(output_tokens or 0, self._deltas)
        # Usage also counts tokens that show no text, such as the one that ends the sequence.
        decode_s = (now if tokens > self._deltas else self._last_output_at) - self._first_output_at
        latencies["e2e_request_latency"].observe(now - self._arrived_at)
        latencies["request_decode_time"].observe(decode_s)
        if self._is_one_sequence and tokens > 1:
            latencies["time_per_output_token"].observe(decode_s / (tokens - 1))

    def answered(self, finish_reasons: Iterable[str], prefilled_at: float | None, now: float) -> None:
        """An unstreamed reply has been sent."""
        self._latencies["e2e_request_latency"].observe(now - self._arrived_at)
        if prefilled_at:
            timings = self._timings
            timings.prefill_seconds, timings.decode_seconds = (
                prefilled_at - self._booked_at,
                now - prefilled_at,
            )
            self._latencies["request_prefill_time"].observe(timings.prefill_seconds)
        self._count(finish_reasons)

    def _count(self, finish_reasons: Iterable[str]) -> None:
        for reason in finish_reasons:
            self._finish_reasons[reason] += 1
