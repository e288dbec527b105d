"""Works out how long a rank took over how much prefill work, from the times at which prefills end.

The time between two ends is not simply the second prompt's. Prompts that share an engine step end together,
and an unstreamed request on an unsplit rank is prefilled without any sign of it.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from kvrouter.router.scheduling.decaying_ratio import DecayingRatio, RatioSample
from kvrouter.state.load.backlog import Prefill, PrefillEnd

# The replies of one engine step follow each other within this time, and within this share of the step.
_SAME_STEP_S = 0.05
_SAME_STEP_SHARE = 0.25
# A prompt may overtake one this many times longer, while the engine is still tokenizing the longer one.
_OVERTAKING_RATIO = 4
_MAX_UNSEEN = 256


@dataclass(eq=False, slots=True)
class BusyPeriod:
    """A stretch of time in which a rank was prefilling, and the work that it finished in it."""

    began_at: float
    first_end_at: float
    ended_at: float
    reference_s: float
    earliest_start: float
    """None of the work can have begun before this."""
    was_idle: bool
    is_ours: bool
    """It ends with one of this replica's prefills. We hear of other replicas' too late to time them."""
    is_reliable: bool
    """False if it counts a long prompt that may have been overtaken, and so not be finished."""
    samples: dict[DecayingRatio, RatioSample] = field(default_factory=dict)
    """What has been learnt from the period so far. Each further reply of its last step replaces these."""


class PrefillTimer:
    """Times one rank."""

    def __init__(self, work_s: Callable[[Prefill], float], step_s: float) -> None:
        """A period's reference time is one `step_s`, plus the `work_s` of each prefill in it."""
        self._work_s = work_s
        self._step_s = step_s
        self._unseen: deque[Prefill] = deque(maxlen=_MAX_UNSEEN)
        """Prefills that left the backlog without a visible end. Their work counts towards the next one."""
        self._period: BusyPeriod | None = None
        self._free_at = -math.inf

    def note_end(
        self, prefill: Prefill, how: PrefillEnd, now: float, pending: Iterable[Prefill]
    ) -> BusyPeriod | None:
        """Returns the period that this end began or extended, if there is something to learn from it."""
        if how is PrefillEnd.UNSEEN and prefill.may_end_unseen:
            self._unseen.append(prefill)
            return None
        earlier = []
        for each in pending:
            if each.number >= prefill.number:
                break
            earlier.append(each)
        if how is not PrefillEnd.SEEN:
            if how is PrefillEnd.UNSEEN and not earlier:  # Aborted while running, so the next one starts now.
                self._take_finished(prefill, [])
                self._free_at, self._period = now, None
            return None
        finished, period = self._take_finished(prefill, earlier), self._period
        if period and _shared_last_step(prefill, period, now):
            period.ended_at = now
            period.reference_s += sum(map(self._work_s, finished))
            period.is_ours |= prefill.is_ours
        else:
            period = self._period = self._new_period(finished, prefill.is_ours, now)
        self._free_at = now
        return period if period and period.is_ours and period.is_reliable else None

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

    def _new_period(self, finished: list[Prefill], is_ours: bool, now: float) -> BusyPeriod | None:
        """The rank has been busy since one of the finished prefills was sent, but we cannot see which.

        Starting from too early a one would count idle time, and from too late a one would leave out work.
        Both make the rank look slower, so the start that gives the highest speed is the true one.
        """
        fastest, lowest_scale, reference_s, longest = None, math.inf, self._step_s, 0
        not_before = self._period.began_at if self._period else self._free_at
        for prefill in finished:
            reference_s += self._work_s(prefill)
            longest = max(longest, prefill.tokens)
            began_at = max(prefill.sent_at, self._free_at)
            if (scale := (now - began_at) / reference_s) < lowest_scale:
                earliest_start, was_idle = max(prefill.sent_at, not_before), began_at > self._free_at
                is_reliable = longest <= _OVERTAKING_RATIO * finished[0].tokens
                fastest = BusyPeriod(
                    began_at, now, now, reference_s, earliest_start, was_idle, is_ours, is_reliable
                )
                lowest_scale = scale
        return fastest


def _shared_last_step(prefill: Prefill, period: BusyPeriod, now: float) -> bool:
    if prefill.sent_at >= period.first_end_at:
        return False
    step_s = period.first_end_at - period.began_at
    return now - period.ended_at <= min(_SAME_STEP_S, _SAME_STEP_SHARE * step_s)
