"""A request's true cache hit. A vLLM decode worker may count every transferred token as cached."""

from collections import Counter

from router.proxy.outputs import output_tokens_in
from router.proxy.usage import Usage, read_usage, with_hit
from router.scheduling.candidates import Candidate
from router.telemetry.predictions import Predictions


class Hits:
    __slots__ = ("_fallbacks", "_is_transferred", "_prefill", "_prefill_hit", "usage")

    def __init__(self, prefill: Candidate, fallbacks: Counter[str]) -> None:
        self.usage: Usage | None = None
        """The latest that the client was sent."""
        self._prefill = prefill
        self._fallbacks = fallbacks
        self._is_transferred = False
        self._prefill_hit: int | None = None

    def prefill_reported(self, usage: Usage | None, hit_in_params: int | None = None) -> None:
        self._is_transferred = True
        self.usage = self.usage or usage
        self._prefill_hit = self._hit_in(usage) if hit_in_params is None else hit_in_params

    def corrected(self, payload: bytes) -> bytes:
        """Takes a whole reply, or the data of one event."""
        usage = read_usage(payload)
        if usage is None:
            if self.usage and b"message_delta" in payload and (tokens := output_tokens_in(payload)):
                self.usage.output_tokens = tokens
            return payload
        self.usage = usage
        if not self._is_transferred or usage.cached_tokens is None:
            return payload
        if self._prefill_hit is None:
            self._fallbacks["predicted_usage"] += 1
            self._prefill_hit = self._prefill.held_tokens
        hit = max(0, min(self._prefill_hit, usage.prompt_tokens))
        return payload if hit == usage.cached_tokens else with_hit(payload, hit)

    def count(self, predictions: Predictions) -> None:
        """Add the request to its prefill rank's hit rate, if its hit is known."""
        hit = self._prefill_hit if self._is_transferred else self._hit_in(self.usage)
        if self.usage is not None and hit is not None:
            rank, prompt_tokens = self._prefill.rank, max(0, self.usage.prompt_tokens)
            hit, predicted = max(0, min(hit, prompt_tokens)), min(self._prefill.cached_tokens, prompt_tokens)
            rank.prompt_tokens += prompt_tokens
            rank.cached_tokens += hit
            rank.predicted_tokens += predicted
            predictions.check(rank.worker, prompt_tokens, predicted, hit)

    def _hit_in(self, usage: Usage | None) -> int | None:
        worker = self._prefill.rank.worker
        if usage is None:
            return None
        if usage.cached_tokens is not None:
            worker.reports_hits = True
        return usage.cached_tokens or (0 if worker.reports_hits else None)
