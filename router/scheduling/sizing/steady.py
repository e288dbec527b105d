"""Turns a need that wavers into a number of workers that an autoscaler can follow."""

import math
from collections import deque

HOLD_S = 600
"""The figure falls only to the highest need of so long a time."""
# The need must fall this far below a whole number, so that one that wavers around it changes nothing.
_MARGIN = 1.03
# A worker that leaves takes its cache along, so the others are given time to learn its prefixes.
_LARGEST_FALL = 0.25
_FALL_INTERVAL_S = 60


class SteadyCount:
    def __init__(self) -> None:
        self.workers: int | None = None
        self._needs: deque[tuple[float, float]] = deque()
        self._fell_at = self._raised_at = -math.inf

    def note(self, need: float, now: float) -> None:
        self._needs.append((now, need))
        while self._needs[0][0] < now - HOLD_S:
            self._needs.popleft()

    def hold(self, up: int, present: int, now: float) -> None:
        """The need may be higher than it looks, so nothing is to be taken away for a while."""
        self.workers = self.workers and max(self.workers, up)
        self.note((self.workers or present) / _MARGIN, now)

    def raise_to(self, need: float, now: float) -> None:
        self.workers, self._raised_at = max(self.workers or 1, math.ceil(need)), now

    def withdraw_if_over(self, present: int, now: float) -> None:
        """A figure that was only a call to grow ends when it is met, or when its cause is long past."""
        if (self.workers or 0) <= present or now > self._raised_at + HOLD_S:
            self.workers = None

    def follow(self, need: float, present: int, now: float) -> None:
        """Call after `note`. The first figure starts from the workers that are `present`."""
        workers = max(self.workers or present, math.ceil(need), 1)
        enough = math.ceil(round(_MARGIN * max([each for _, each in self._needs]), 6))
        if 1 < workers > enough and now >= self._fell_at + _FALL_INTERVAL_S:
            workers, self._fell_at = max(enough, workers - max(1, int(_LARGEST_FALL * workers))), now
        self.workers = workers
