"""Finds a request's true cache hit, puts it into the reply's usage, and adds it to the hit rate.

A vLLM decode worker may report every transferred token as cached, and none as written to the cache.
The figures that a single engine would have reported are those of the prefill worker.
"""

from collections import Counter
from collections.abc import Callable

from kvrouter.router.health.predictions import Predictions
from kvrouter.router.protocol.outputs import read_output
from kvrouter.router.protocol.sse import edit_payloads
from kvrouter.router.protocol.stream import Chunk
from kvrouter.router.protocol.usage import Usage, with_hit
from kvrouter.router.scheduling.candidates import Candidate
from kvrouter.router.stats.handoff_fallbacks import HandoffFallback


class Hits:
    """One for each attempt. It changes no usage until `prefill_reported` has been called."""

    def __init__(
        self, prefill: Candidate, fallbacks: Counter[HandoffFallback], is_predicted: bool = True
    ) -> None:
        """`is_predicted` means that our prediction is for all that the engine will report."""
        self._is_predicted = is_predicted and not prefill.prompt.has_stand_ins
        self.usage: Usage | None = None
        """The latest usage that either leg reported."""
        self.prefill_hit: int | None = None
        """The cached tokens that the prefill worker of a split request reported."""
        self._prefill = prefill
        self._fallbacks = fallbacks
        self._is_transferred = self._has_omitted_figures = False
        self._prefill_usage: Usage | None = None
        self.edits: list[tuple[bytes, Callable[[bytes], bytes]]] = []

    def prefill_reported(self, usage: Usage | None) -> None:
        self._is_transferred = True
        self.usage = self._prefill_usage = usage
        self.prefill_hit = usage.cached_tokens if usage else None

    def edit_events(self, marker: bytes, edit: Callable[[bytes], bytes]) -> None:
        """Lets a connector rewrite the payload of each streamed event that contains `marker`."""
        self.edits.append((marker, edit))

    def may_edit(self, events: bytes) -> bool:
        return any(marker in events for marker, _ in self.edits)

    def corrected_events(self, chunk: Chunk) -> bytes:
        events = chunk.data
        if chunk.has_usage and self._is_transferred:
            events = edit_payloads(events, b'"usage"', self.corrected)
        for marker, edit in self.edits:
            events = edit_payloads(events, marker, edit)
        return events

    def corrected(self, payload: bytes, usage: Usage | None = None) -> bytes:
        """Takes a whole reply or one event's payload, and its usage if the caller has already decoded it."""
        if (usage := usage or read_output(payload).usage) is None:
            return payload
        self.usage = usage
        if not self._is_transferred or (usage.cached_tokens is None and usage.written_tokens is None):
            return payload
        # People bill from these figures, so one that prefill has not measured is left out.
        hit = _at_most(self.prefill_hit, usage.prompt_tokens)
        written = self._prefill_usage.written_tokens if self._prefill_usage else None
        written = _at_most(written, usage.prompt_tokens - (hit or 0))
        omits_figures = hit is None or (written is None and usage.written_tokens is not None)
        if omits_figures and not self._has_omitted_figures:
            self._has_omitted_figures = True
            self._fallbacks[HandoffFallback.USAGE_UNMEASURED] += 1
        return with_hit(payload, hit, written)

    @property
    def cached_tokens(self) -> int | None:
        """The request's hit, if an engine has reported it."""
        reported = self._hit_in(self._prefill_usage if self._is_transferred else self.usage)
        return reported if self.prefill_hit is None else self.prefill_hit

    def count(self, predictions: Predictions) -> None:
        """Add the request to its prefill rank's hit rate, if its hit is known."""
        if (hit := self.cached_tokens) is not None and self.usage is not None:
            rank, prompt_tokens = self._prefill.rank, max(0, self.usage.prompt_tokens)
            hit, predicted = max(0, min(hit, prompt_tokens)), min(self._prefill.cached_tokens, prompt_tokens)
            rank.prompt_tokens += prompt_tokens
            rank.cached_tokens += hit
            rank.predicted_tokens += predicted
            if self._is_predicted:
                predictions.check(rank.worker, prompt_tokens, predicted, hit)

    def _hit_in(self, usage: Usage | None) -> int | None:
        """A missing figure means 0 only from a worker that has been seen to report hits."""
        worker = self._prefill.rank.worker
        if usage is None:
            return None
        if usage.cached_tokens is not None:
            worker.reports_hits = True
        return usage.cached_tokens or (0 if worker.reports_hits else None)


def _at_most(tokens: int | None, limit: int) -> int | None:
    return None if tokens is None else max(0, min(tokens, limit))
