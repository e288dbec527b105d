"""Outlier detection. A worker that fails at once looks idle, and would otherwise attract every request."""

_STRIKES = 3
_STRIKE_BACK_PER_SUCCESS = 0.25
_MOST_DOUBLINGS = 4
_FIRST_PAUSE_S = 5.0
_LONGEST_PAUSE_S = 60.0
_FAILURES_IN_A_ROW = 3
_PASS_OVER_S = 1.0


class OutlierDetector:
    def __init__(self) -> None:
        self.failures_in_a_row = 0
        """Attempts that failed before any output. The requests may have been at fault."""
        self.ejected_until: float | None = None
        """While this is set, it gets only requests that no other worker can take."""
        self.passed_over_until: float | None = None
        """The same, but briefly, and only in favour of a worker of its own role."""
        self._strikes = 0.0
        """Failures that are known to be the worker's own, less a part for each success since."""

    @property
    def is_on_probation(self) -> bool:
        return self.failures_in_a_row >= _FAILURES_IN_A_ROW or self._strikes >= _STRIKES

    def served(self) -> None:
        if self._strikes:
            self._strikes = max(0.0, self._strikes - _STRIKE_BACK_PER_SUCCESS)

    def pass_over(self, now: float) -> None:
        self.passed_over_until = now + _PASS_OVER_S

    def count_failure(self, now: float) -> bool:
        """True if that has got it shunned. After a pause, one more failure brings a longer one."""
        if self.ejected_until is not None:
            return False
        self._strikes = min(self._strikes + 1, _STRIKES + _MOST_DOUBLINGS)
        if self._strikes >= _STRIKES:
            self.ejected_until = now + min(
                _FIRST_PAUSE_S * 2 ** int(self._strikes - _STRIKES), _LONGEST_PAUSE_S
            )
        return self.ejected_until is not None

    def expire(self, now: float) -> bool:
        """True if a pause has just ended."""
        before = self.ejected_until, self.passed_over_until
        self.ejected_until, self.passed_over_until = (
            each if each and now <= each else None for each in before
        )
        return before != (self.ejected_until, self.passed_over_until)
