"""Backs off from writing ranks while Redis has no room for them all. No I/O here."""

import math

from kvrouter.state.reasons import StoreProblem

_FIRST_PAUSE_S = 1.0
_LONGEST_PAUSE_S = 60.0
# Longer than any pause, so that a failed retry counts as the same shortage.
RECENT_S = 120.0
# A retry takes a moment to fail, during which the shortage should not look over.
_SHOWN_AFTER_PAUSE_S = 1.5

CAUSES = {
    StoreProblem.OUT_OF_MEMORY: "Redis is at its maxmemory and refuses writes (OOM)",
    StoreProblem.EVICTED: (
        "Redis keeps dropping keys, as it does at its maxmemory under a policy such as volatile-lru"
    ),
}


class MemoryPressure:
    """Each shortage starts a pause, twice as long as the last, in which no missing rank is written."""

    def __init__(self) -> None:
        self._cause: str | None = None
        self._pause_s = 0.0
        self._noted_at = self._resume_at = -math.inf

    def is_paused(self, now: float) -> bool:
        return now < self._resume_at

    def is_recent(self, now: float) -> bool:
        return now < self._noted_at + RECENT_S

    def cause(self, now: float) -> str | None:
        return self._cause if now < self._resume_at + _SHOWN_AFTER_PAUSE_S else None

    def note(self, problem: StoreProblem, now: float) -> bool:
        """True if this starts a pause."""
        if self.is_paused(now):
            return False
        self._pause_s = min(2 * self._pause_s, _LONGEST_PAUSE_S) if self.is_recent(now) else _FIRST_PAUSE_S
        self._noted_at, self._resume_at = now, now + self._pause_s
        self._cause = f"{CAUSES[problem]}; ranks that do not fit are not stored, so raise maxmemory"
        return True
