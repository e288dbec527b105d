"""Makes decode's reply say what one engine would have said, and counts the request's true cache hit.

A vLLM decode worker may count every transferred token as cached, and none as written to the cache.
"""

import re
from collections import Counter
from collections.abc import Callable

from kvrouter.router.health.predictions import Predictions
from kvrouter.router.protocol.outputs import output_tokens_in
from kvrouter.router.protocol.usage import Usage, read_usage, with_hit
from kvrouter.router.scheduling.candidates import Candidate
from kvrouter.router.stats.handoff_fallbacks import HandoffFallback

_HAS_USAGE = b't_tokens":'  # The end of prompt_tokens, and of input_tokens.
_DATA_LINE = re.compile(rb"(?<=data: )(\{[^\r\n]*)")


class Hits:
    __slots__ = (
        "_edits",
        "_fallbacks",
        "_is_omitting",
        "_is_transferred",
        "_prefill",
        "_prefill_usage",
        "prefill_hit",
        "usage",
    )

    def __init__(self, prefill: Candidate, fallbacks: Counter[HandoffFallback]) -> None:
        self.usage: Usage | None = None
        """The latest that an engine reported."""
        self.prefill_hit: int | None = None
        """As the prefill worker of a pair measured it."""
        self._prefill = prefill
        self._fallbacks = fallbacks
        self._is_transferred = self._is_omitting = False
        self._prefill_usage: Usage | None = None
        self._edits: list[tuple[bytes, Callable[[bytes], bytes]]] = []

    def prefill_reported(self, usage: Usage | None) -> None:
        self._is_transferred = True
        self.usage = self._prefill_usage = usage
        self.prefill_hit = usage.cached_tokens if usage else None

    def edit_events(self, mark: bytes, edit: Callable[[bytes], bytes]) -> None:
        """Have the data of each streamed event that contains `mark` pass through `edit`."""
        self._edits.append((mark, edit))

    def corrected_events(self, events: bytes) -> bytes:
        if _HAS_USAGE in events:
            events = _edited(events, _HAS_USAGE, self.corrected)
        for mark, edit in self._edits:
            if mark in events:
                events = _edited(events, mark, edit)
        return events

    def corrected(self, payload: bytes) -> bytes:
        """Takes a whole reply, or the data of one event."""
        usage = read_usage(payload)
        if usage is None:
            if self.usage and b"message_delta" in payload and (tokens := output_tokens_in(payload)):
                self.usage.output_tokens = tokens
            return payload
        self.usage = usage
        if not self._is_transferred or (usage.cached_tokens is None and usage.written_tokens is None):
            return payload
        # People bill from these, so a figure that prefill has not measured is left out.
        hit = _at_most(self.prefill_hit, usage.prompt_tokens)
        written = self._prefill_usage.written_tokens if self._prefill_usage else None
        written = _at_most(written, usage.prompt_tokens - (hit or 0))
        is_omitting = hit is None or (written is None and usage.written_tokens is not None)
        if is_omitting and not self._is_omitting:
            self._is_omitting = True
            self._fallbacks[HandoffFallback.USAGE_UNMEASURED] += 1
        return with_hit(payload, hit, written)

    def count(self, predictions: Predictions) -> None:
        """Add the request to its prefill rank's hit rate, if its hit is known."""
        reported = self._hit_in(self._prefill_usage if self._is_transferred else self.usage)
        hit = reported if self.prefill_hit is None else self.prefill_hit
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


def _at_most(tokens: int | None, limit: int) -> int | None:
    return None if tokens is None else max(0, min(tokens, limit))


def _edited(events: bytes, mark: bytes, edit: Callable[[bytes], bytes]) -> bytes:
    parts = _DATA_LINE.split(events)
    for at in range(1, len(parts), 2):
        if mark in parts[at]:
            parts[at] = edit(parts[at])
    return b"".join(parts)
