"""Whether a worker has been failing requests that others could serve."""

_STRIKES = 3
_FIRST_PAUSE_S = 5.0
_LONGEST_PAUSE_S = 60.0


class Standing:
    def __init__(self) -> None:
        self.shunned_until: float | None = None
        """While this is set, it gets only requests that no other worker can take."""
        self._strikes = 0

    def served(self) -> None:
        self._strikes = 0

    def blame(self, now: float) -> bool:
        """True if that has got it shunned. After a pause, one more failure brings a longer one."""
        if self.shunned_until is not None:
            return False
        self._strikes += 1
        if self._strikes >= _STRIKES:
            doublings = min(self._strikes - _STRIKES, 8)
            self.shunned_until = now + min(_FIRST_PAUSE_S * 2**doublings, _LONGEST_PAUSE_S)
        return self.shunned_until is not None
