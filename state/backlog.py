"""The prefill work that we have sent to one rank and that it has not finished."""

import math
from dataclasses import dataclass

WORK_HORIZON_S = 30.0
# A rank that should have finished and has not is busy for some unknown time longer.
_OVERDUE_WAIT_S = 0.031


@dataclass(eq=False, slots=True)
class Prefill:
    tokens: int
    estimate_s: float
    sent_at: float
    due_at: float


class Backlog:
    def __init__(self) -> None:
        self.pending_tokens = 0
        self._count = 0
        self._pending_s = 0.0
        self._free_at = 0.0
        self._last_finish_at = -math.inf
        self._work_s = 0.0
        self._work_at = 0.0

    def wait(self, now: float) -> float:
        if not self._count:
            return 0.0
        return self._free_at - now if self._free_at >= now else _OVERDUE_WAIT_S + now - self._free_at

    def recent_work(self, now: float) -> float:
        """Estimated prefill seconds sent here, fading over WORK_HORIZON_S."""
        return self._work_s and self._work_s * math.exp((self._work_at - now) / WORK_HORIZON_S)

    def add(self, tokens: int, estimate_s: float, now: float) -> Prefill:
        self._free_at = (max(self._free_at, now) if self._count else now) + estimate_s
        self._work_s, self._work_at = self.recent_work(now) + estimate_s, now
        self._count += 1
        self._pending_s += estimate_s
        self.pending_tokens += tokens
        return Prefill(tokens, estimate_s, now, self._free_at)

    def finish(self, prefill: Prefill, now: float) -> float:
        """Returns how long the rank spent on it."""
        spent = now - max(prefill.sent_at, self._last_finish_at)
        self._last_finish_at = now
        self._remove(prefill)
        self._free_at = now + self._pending_s
        return spent

    def abandon(self, prefill: Prefill, now: float) -> None:
        """Take out a prefill whose end we have not seen. It says nothing about the others' progress."""
        self._remove(prefill)
        self._free_at = min(self._free_at, now + self._pending_s)

    def _remove(self, prefill: Prefill) -> None:
        self._count -= 1
        self._pending_s = self._pending_s - prefill.estimate_s if self._count else 0.0
        self.pending_tokens -= prefill.tokens
