"""The prefill work that we have sent to one rank and that it has not finished."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

BATCH_TOKENS = 8192
"""What engines prefill in one step by default. Prompts that share a step all end with it."""
_STALLED_AFTER_ESTIMATES = 2


class PrefillEnd(IntEnum):
    """How a prefill left the backlog. Replicas send each other these numbers."""

    SEEN = 1
    """The rank replied, so the time of its end is known."""
    UNSEEN = 2
    """The request was cancelled, or its prefill is assumed to be over."""
    REFUSED = 3
    """The engine rejected the request without computing anything."""


_SEEN, _UNSEEN, _REFUSED = PrefillEnd  # Python 3.11 is slow to look up an enum's member.


@dataclass(eq=False, slots=True)
class Prefill:
    tokens: int
    estimate_s: float
    sent_at: float
    due_at: float
    is_ours: bool
    number: int
    """Its place in the order of sending."""
    cached_tokens: int
    may_end_unseen: bool
    """The rank may finish it without a sign, as for a reply that is not streamed or not ours."""
    reloaded_tokens: float = 0.0
    """Loading its cached blocks from lower tiers takes as long as computing this many tokens."""
    is_timed: bool = False
    """Its work has been counted towards the rank's speed."""


class Backlog:
    def __init__(self) -> None:
        self.prefills: dict[Prefill, None] = {}
        self.pending_tokens = 0
        self.free_at = 0.0
        """When the rank should have finished every pending prefill."""
        self.changes = 0
        """Rises with every change, so that a cost computed earlier can be seen to be stale."""
        self.confirmed_at = -math.inf
        """When another replica last confirmed that a prefill of its own is still pending."""
        self.horizon_s = 30.0
        self.on_relief: Callable[[], None] = lambda: None
        """Called when the rank may have room for another prefill."""
        self.on_end: Callable[[Prefill, PrefillEnd, float], None] = lambda prefill, how, now: None
        self.on_change: Callable[[], None] | None = None
        """Called when this or any other part of the rank's load has changed, but not as replies grow."""
        self._own_count = 0
        self._pending_s = 0.0
        self._stalls_at = math.inf
        self._last_finish_at = -math.inf
        self._work_s = 0.0
        self._work_at = 0.0

    def wait(self, now: float) -> float:
        """Estimated seconds before a new prefill would start."""
        if not self.prefills:
            return 0.0
        # A rank that is overdue is taken to need as long again.
        # A replica that has fallen silent must not make a rank look ever busier.
        overdue_s = (now if self._own_count else self.confirmed_at) - min(self.free_at, self._stalls_at)
        return max(self.free_at - now, overdue_s, 0.0)

    def wait_line(self, now: float) -> tuple[int, float, float]:
        """`wait` as a straight line in time: its slope, its value at time 0, and when it bends."""
        if not self.prefills:
            return 0, 0.0, math.inf
        due_at = min(self.free_at, self._stalls_at)
        least_s = (self.free_at - due_at) / 2 if self._own_count else max(self.confirmed_at - due_at, 0.0)
        if now < self.free_at - least_s:
            return -1, self.free_at, self.free_at - least_s
        return (1, -due_at, math.inf) if self._own_count else (0, least_s, math.inf)

    def is_stalled(self, now: float) -> bool:
        """The oldest prefill is so late that estimates for the rest mean little."""
        return (now if self._own_count else self.confirmed_at) > self._stalls_at

    def recent_work(self, now: float) -> float:
        """Estimated prefill seconds sent here, fading over `horizon_s`."""
        return self._work_s and self._work_s * math.exp((self._work_at - now) / self.horizon_s)

    def add(
        self, tokens: int, estimate_s: float, now: float, is_ours: bool, cached_tokens: int = 0
    ) -> Prefill:
        self.free_at = (max(self.free_at, now) if self.prefills else now) + estimate_s
        self._work_s, self._work_at = self.recent_work(now) + estimate_s, now
        self._own_count += is_ours
        self._pending_s += estimate_s
        self.pending_tokens += tokens
        prefill = Prefill(
            tokens, estimate_s, now, self.free_at, is_ours, self.changes, cached_tokens, not is_ours
        )
        self.prefills[prefill] = None
        self._note_change()
        return prefill

    def end(self, prefill: Prefill, how: PrefillEnd, now: float) -> None:
        if how is _UNSEEN and prefill is next(iter(self.prefills)):
            self._last_finish_at = now  # The next one has only waited until now.
        del self.prefills[prefill]
        self._own_count -= prefill.is_ours
        self._pending_s = self._pending_s - prefill.estimate_s if self.prefills else 0.0
        self.pending_tokens -= prefill.tokens
        if how is _SEEN:
            self._last_finish_at, self.free_at = now, now + self._pending_s
        else:
            # Such an end says nothing about the progress of the other prefills.
            self.free_at = min(self.free_at, now + self._pending_s)
        if how is _REFUSED:
            counted = prefill.estimate_s * math.exp((prefill.sent_at - now) / self.horizon_s)
            self._work_s, self._work_at = max(0.0, self.recent_work(now) - counted), now
        self._note_change()
        self.on_end(prefill, how, now)
        self.on_relief()

    def _note_change(self) -> None:
        self.changes += 1
        if self.on_change:
            self.on_change()
        self._stalls_at = math.inf
        if oldest := next(iter(self.prefills), None):
            # The oldest prefill began when the one before it ended, whether or not we saw that.
            began_at = max(oldest.due_at - oldest.estimate_s, self._last_finish_at)
            same_step = BATCH_TOKENS / max(BATCH_TOKENS, self.pending_tokens - oldest.tokens)
            others_s = same_step * (self._pending_s - oldest.estimate_s)
            self._stalls_at = began_at + _STALLED_AFTER_ESTIMATES * oldest.estimate_s + others_s
