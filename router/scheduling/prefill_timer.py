"""Works out how long a rank took over how much prefill work, from the times at which prefills end.

The time between two ends is not simply the second prompt's. Prompts share engine steps, and an unstreamed
request on an unsplit rank is prefilled without any sign of it.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from kvrouter.router.scheduling.time_fit import Amounts
from kvrouter.state.load.backlog import BATCH_TOKENS, Backlog, Prefill, PrefillEnd

# A period goes on until at most this share of it can be work that belongs to its neighbours.
_MAX_OVERLAP = 0.25
# A prompt may overtake one this many times longer, while the engine is still tokenizing the longer one.
_OVERTAKING_RATIO = 4
_MAX_UNSEEN = 256


@dataclass(slots=True)
class BusyPeriod:
    """A stretch of time in which a rank was prefilling, and the work that it finished in it."""

    spent_s: float
    tokens: float
    pairs: float
    """Of a computed token and an earlier one that it attends to."""
    was_idle: bool
    is_reliable: bool
    """False if it counts a long prompt that may have been overtaken, and so not be finished."""
    steps: int = 1
    is_ours: bool = False
    """It has one of this replica's prefills. We hear of other replicas' too late to time them alone."""
    is_complete: bool = False
    """No step that it shares with another period can have changed its time by much."""

    @property
    def amounts(self) -> Amounts:
        return self.steps, self.tokens, self.pairs, self.was_idle

    def extend(self, later: "BusyPeriod") -> None:
        # The replies of one step follow each other closely.
        self.steps += later.spent_s > _MAX_OVERLAP * self.spent_s / self.steps
        self.spent_s += later.spent_s
        self.tokens += later.tokens
        self.pairs += later.pairs
        self.is_reliable &= later.is_reliable


class PrefillTimer:
    """Times one rank."""

    def __init__(self, backlog: Backlog, predict_s: Callable[[Amounts], float]) -> None:
        self._backlog = backlog
        self._predict_s = predict_s
        self._unseen: deque[Prefill] = deque(maxlen=_MAX_UNSEEN)
        """Prefills that left the backlog without a visible end. Their work counts towards the next one."""
        self._period: BusyPeriod | None = None
        self._free_at = -math.inf
        self._head_start_s = 0.0
        """For how long before this period its work may have shared the steps of the one before."""

    def note_end(self, prefill: Prefill, how: PrefillEnd, now: float) -> BusyPeriod | None:
        """Returns the period that this end began or extended, if there is something to learn from it."""
        if how is PrefillEnd.UNSEEN and prefill.may_end_unseen:
            self._unseen.append(prefill)
            return None
        earlier = []
        for each in self._backlog.prefills:
            if each.number >= prefill.number:
                break
            earlier.append(each)
        if how is not PrefillEnd.SEEN:
            if how is PrefillEnd.UNSEEN and not earlier:  # Aborted while running, so the next one starts now.
                self._take_finished(prefill, [])
                self._free_at, self._period, self._head_start_s = now, None, self._overlap_s(now)
            return None
        period = self._fastest_period(self._take_finished(prefill, earlier), now)
        self._free_at = now
        if period is None:
            return None
        if period.was_idle:
            self._head_start_s = 0.0
        elif self._period:
            self._period.extend(period)
            period = self._period
        period.is_ours |= prefill.is_ours
        self._period, overlap_s = period, self._overlap_s(now)
        if not period.spent_s:
            return None
        # Only one step at each end can be shared.
        step_s = period.spent_s * BATCH_TOKENS / period.tokens
        if min(step_s, self._head_start_s) + min(step_s, overlap_s) <= _MAX_OVERLAP * period.spent_s:
            period.is_complete, self._period, self._head_start_s = True, None, overlap_s
        return period if period.is_ours and period.is_reliable else None

    def _overlap_s(self, now: float) -> float:
        """For how long the rank has had a prefill that has not ended."""
        return next((now - each.sent_at for each in self._backlog.prefills if not each.is_timed), 0.0)

    def _take_finished(self, prefill: Prefill, earlier: list[Prefill]) -> list[Prefill]:
        """The prefills that are now known to have ended and have not been timed, latest first."""
        finished = [prefill]
        if earlier or self._unseen:
            # Engines prefill in order of arrival, so earlier prompts that show no end have ended too.
            finished += [each for each in earlier if each.may_end_unseen]
            finished += [each for each in self._unseen if each.number < prefill.number]
            finished.sort(key=lambda each: -each.number)
            self._unseen = deque((each for each in self._unseen if each.number > prefill.number), _MAX_UNSEEN)
        untimed = [each for each in finished if not each.is_timed]
        for each in untimed:
            each.is_timed = True
        return untimed

    def _fastest_period(self, finished: list[Prefill], now: float) -> BusyPeriod | None:
        """The rank has been busy since one of the finished prefills was sent, but we cannot see which.

        Starting from too early a one would count idle time, and from too late a one would leave out work.
        Both make the rank look slower, so the start that gives the highest speed is the true one.
        """
        periods, tokens, pairs, longest = [], 0.0, 0.0, 0
        for prefill in finished:
            missing = max(1.0, prefill.tokens + prefill.reloaded_tokens)
            tokens += missing
            pairs += missing * (prefill.cached_tokens - prefill.reloaded_tokens + missing / 2)
            longest = max(longest, prefill.tokens)
            spent_s, was_idle = now - max(prefill.sent_at, self._free_at), prefill.sent_at > self._free_at
            is_reliable = longest <= _OVERTAKING_RATIO * finished[0].tokens
            periods.append(BusyPeriod(max(0.0, spent_s), tokens, pairs, was_idle, is_reliable))
        if len(periods) < 2:
            return periods[0] if periods else None
        return min(reversed(periods), key=lambda each: each.spent_s / self._predict_s(each.amounts))
