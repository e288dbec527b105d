"""Outlier detection. A worker that fails at once looks idle, and would otherwise attract every request."""

_SCORE_TO_EJECT = 3
_SCORE_BACK_PER_SUCCESS = 0.25
_MAX_DOUBLINGS = 4
_FIRST_EJECTION_S = 5.0
_MAX_EJECTION_S = 60.0
_FAILURES_FOR_PROBATION = 3
_PAUSE_S = 1.0


class OutlierDetector:
    def __init__(self) -> None:
        self.failures_in_a_row = 0
        """Attempts that failed before any output. The requests may have been at fault, not the worker."""
        self.ejected_until: float | None = None
        """While this is set, the worker gets only requests that no other worker can take."""
        self.paused_until: float | None = None
        """While this is set, other workers of the same role are preferred. Used during probation."""
        self._score = 0.0
        """One point for each failure known to be the worker's own, less a fraction for each success."""

    @property
    def is_on_probation(self) -> bool:
        return self.failures_in_a_row >= _FAILURES_FOR_PROBATION or self._score >= _SCORE_TO_EJECT

    def served(self) -> None:
        if self._score:
            self._score = max(0.0, self._score - _SCORE_BACK_PER_SUCCESS)

    def pause(self, now: float) -> None:
        self.paused_until = now + _PAUSE_S

    def count_failure(self, now: float) -> bool:
        """True if this failure ejects the worker. Each further failure doubles the next ejection."""
        if self.ejected_until is not None:
            return False
        self._score = min(self._score + 1, _SCORE_TO_EJECT + _MAX_DOUBLINGS)
        if self._score >= _SCORE_TO_EJECT:
            doublings = int(self._score - _SCORE_TO_EJECT)
            self.ejected_until = now + min(_FIRST_EJECTION_S * 2**doublings, _MAX_EJECTION_S)
        return self.ejected_until is not None

    def expire(self, now: float) -> bool:
        """True if an ejection or a pause has just ended."""
        before = self.ejected_until, self.paused_until
        self.ejected_until, self.paused_until = (each if each and now <= each else None for each in before)
        return before != (self.ejected_until, self.paused_until)
