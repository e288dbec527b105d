"""Whether taking turns could do more good than harm. It makes every request that waits miss its target."""

from kvrouter.router.scheduling.decaying_ratio import DECAY

# A fleet with fewer late turns than this can afford to compute its evicted contexts again.
_LATE_SHARE = 0.1
# Turns raise throughput by at most the ratio of a context's prefill time to that of what a turn adds.
_LEAST_GAIN = 8
# Turns end below this, which is lower so that traffic near one limit does not go in and out.
_LOW_GAIN = _LEAST_GAIN / 2


class Stakes:
    def __init__(self) -> None:
        self._turns = self._late = self._context_s = self._added_s = 0.0

    @property
    def are_high(self) -> bool:
        return self._late > _LATE_SHARE * self._turns and self._context_s > _LEAST_GAIN * self._added_s

    @property
    def are_low(self) -> bool:
        """Late turns say nothing here, since taking turns makes them late."""
        return self._context_s < _LOW_GAIN * self._added_s

    def note_wait(self, is_late: bool) -> None:
        self._turns = DECAY * self._turns + 1
        self._late = DECAY * self._late + is_late

    def note_return(self, context_s: float, added_s: float) -> None:
        """The times to prefill the conversation's own context, and only the part that this turn adds."""
        self._context_s = DECAY * self._context_s + context_s
        self._added_s = DECAY * self._added_s + added_s
