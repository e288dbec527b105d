"""Prices one booking in GPU time, for its tenant's bill."""

import math

from kvrouter.router.scheduling.candidates import Candidate
from kvrouter.router.scheduling.decode_timer import DecodeTimer
from kvrouter.router.scheduling.shares import Bill
from kvrouter.router.scheduling.speed import SpeedModel
from kvrouter.state.load.backlog import BATCH_TOKENS


class Meter:
    def __init__(
        self,
        bill: Bill,
        prefill: Candidate,
        decode: Candidate,
        sequences: int,
        speed: SpeedModel,
        timer: DecodeTimer,
    ) -> None:
        self._bill = bill
        self._prefill = prefill
        self._decode = decode
        self._sequences = sequences
        self._speed = speed
        self._timer = timer
        self._prefill_s = self._compute_s(prefill.credit, prefill.prompt.length)
        self._reported_tokens = 0

    def open(self, max_tokens: int | None, now: float) -> None:
        rank = self._decode.rank
        rank.extra_sequences += self._sequences - 1
        self._totals_before = self._timer.read(now)
        tokens = self._sequences * self._bill.reply_tokens(max_tokens)
        self._bill.expect(self._prefill_s + self._decode_s(tokens, rank.state.load.ledger.requests))

    def report(self, prompt_tokens: int | None, cached_tokens: int | None, output_tokens: int | None) -> None:
        """The engine's counts, where it gave them. They differ from ours for images, pairs and logprobs."""
        self._reported_tokens = output_tokens or 0
        prefill = self._prefill
        length = prompt_tokens or prefill.prompt.length
        cached = min(length, prefill.cached_tokens if cached_tokens is None else cached_tokens)
        if (length, cached) != (prefill.prompt.length, prefill.cached_tokens):
            # More tokens than a context holds must be several prompts, which do not attend to each other.
            parts = math.ceil(length / (prefill.rank.worker.facts.max_model_len or length or 1)) or 1
            self._prefill_s = parts * self._compute_s(cached / parts, length / parts)

    def close(self, counted_tokens: int, was_refused: bool, now: float) -> None:
        """Call it once, before the request leaves its rank's ledger."""
        rank, before, after = self._decode.rank, self._totals_before, self._timer.read(now)
        rank.extra_sequences -= self._sequences - 1
        tokens = max(self._reported_tokens, counted_tokens)
        batch: float = rank.state.load.ledger.requests
        if (decoding_s := after.decoding_s - before.decoding_s) > 0:
            batch = (after.request_s - before.request_s) / decoding_s
        spent_s = 0.0 if was_refused else self._prefill_s + self._decode_s(tokens, batch)
        self._bill.spend(spent_s, tokens / self._sequences)

    def _compute_s(self, cached: float, length: float) -> float:
        """A short prompt is charged at most a decode step of the fixed time.

        On a full rank, the learnt fixed time includes the wait for a slot, which costs the GPU nothing.
        """
        speed, missing = self._speed, length - cached
        excess_s = max(0.0, speed.prefill_s(0, 0) - speed.step_on_s(self._decode.rank))
        return speed.prefill_s(cached, missing) - excess_s * max(0.0, 1 - missing / BATCH_TOKENS)

    def _decode_s(self, tokens: float, requests: float) -> float:
        """A step's fixed time is split over the sequences that share it."""
        batch = max(1.0, requests) + self._sequences - 1
        context = self._decode.prompt.length + tokens / self._sequences / 2
        return tokens * self._speed.decode_step_s(batch, batch * context) / batch
