"""The prefill work that we have sent to one rank and that it has not finished."""

import math
from dataclasses import dataclass
from enum import IntEnum

WORK_HORIZON_S = 30.0
# A rank that should have finished and has not is busy for some unknown time longer.
_OVERDUE_WAIT_S = 0.031


class PrefillEnd(IntEnum):
    """Replicas send each other these numbers."""

    SEEN = 1
    UNSEEN = 2
    REFUSED = 3


@dataclass(eq=False, slots=True)
class Prefill:
    tokens: int
    estimate_s: float
    sent_at: float
    due_at: float
    is_ours: bool


class Backlog:
    def __init__(self) -> None:
        self.pending_tokens = 0
        self.vouched_at = -math.inf
        """When another replica last confirmed that a prefill of its own is still pending."""
        self.prefills = self._own_count = 0
        self._pending_s = 0.0
        self._free_at = 0.0
        self._last_finish_at = -math.inf
        self._work_s = 0.0
        self._work_at = 0.0

    def wait(self, now: float) -> float:
        if self.prefills and self._free_at >= now:
            return self._free_at - now
        # A replica that has fallen silent must not make a rank look ever busier.
        overdue_s = (now if self._own_count else self.vouched_at) - self._free_at
        return _OVERDUE_WAIT_S + overdue_s if self.prefills and overdue_s > 0 else 0.0

    def recent_work(self, now: float) -> float:
        """Estimated prefill seconds sent here, fading over WORK_HORIZON_S."""
        return self._work_s and self._work_s * math.exp((self._work_at - now) / WORK_HORIZON_S)

    def add(self, tokens: int, estimate_s: float, now: float, is_ours: bool) -> Prefill:
        self._free_at = (max(self._free_at, now) if self.prefills else now) + estimate_s
        self._work_s, self._work_at = self.recent_work(now) + estimate_s, now
        self.prefills += 1
        self._own_count += is_ours
        self._pending_s += estimate_s
        self.pending_tokens += tokens
        return Prefill(tokens, estimate_s, now, self._free_at, is_ours)

    def end(self, prefill: Prefill, how: PrefillEnd, now: float) -> float | None:
        """If its end was seen, returns how long the rank spent on it."""
        self.prefills -= 1
        self._own_count -= prefill.is_ours
        self._pending_s = self._pending_s - prefill.estimate_s if self.prefills else 0.0
        self.pending_tokens -= prefill.tokens
        if how is PrefillEnd.SEEN:
            began_at, self._last_finish_at = max(prefill.sent_at, self._last_finish_at), now
            self._free_at = now + self._pending_s
            return now - began_at
        # This says nothing about the others' progress.
        self._free_at = min(self._free_at, now + self._pending_s)
        if how is PrefillEnd.REFUSED:
            counted = prefill.estimate_s * math.exp((prefill.sent_at - now) / WORK_HORIZON_S)
            self._work_s, self._work_at = max(0.0, self.recent_work(now) - counted), now
        return None
