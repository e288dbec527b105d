"""How long a rank took over how much prefill work, from the ends of prefill that we see.

The time between two ends is not the second prompt's own. Prompts that share an engine's step end together,
and one whose reply is not streamed takes its turn without showing an end.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import takewhile

from kvrouter.router.scheduling.fading import FadingRatio, Sample
from kvrouter.state.load.backlog import Prefill, PrefillEnd

# The replies of one step follow each other within this time, and within this share of the step.
_SAME_STEP_S = 0.05
_SAME_STEP_SHARE = 0.25
# A prompt may pass one that is so many times longer, while the engine tokenizes that.
_OVERTAKING_RATIO = 4
_MAX_UNSEEN = 256


@dataclass(eq=False, slots=True)
class BusyPeriod:
    """A stretch of time in which a rank was busy, and the work that it finished in it."""

    began_at: float
    first_end_at: float
    ended_at: float
    reference_s: float
    waiting_since: float
    """None of its work can have begun before this."""
    was_idle: bool
    is_ours: bool
    is_certain: bool = True
    samples: dict[FadingRatio, Sample] = field(default_factory=dict)
    """What has been learnt from it so far. It grows with each further reply of its last step."""


class PrefillTimer:
    def __init__(self, work_s: Callable[[Prefill], float], step_s: float) -> None:
        """A span's reference time is one `step_s`, and the `work_s` of each prefill."""
        self._work_s = work_s
        self._step_s = step_s
        self._unseen: deque[Prefill] = deque(maxlen=_MAX_UNSEEN)
        self._span: BusyPeriod | None = None
        self._free_at = -math.inf

    def note_end(
        self, prefill: Prefill, how: PrefillEnd, now: float, pending: Iterable[Prefill]
    ) -> BusyPeriod | None:
        """Returns the span that this end began or extended, if there is something to learn from it."""
        earlier = list(takewhile(lambda each: each.number < prefill.number, pending))
        if how is not PrefillEnd.SEEN:
            if how is PrefillEnd.UNSEEN and prefill.may_end_unseen:
                self._unseen.append(prefill)
            elif how is PrefillEnd.UNSEEN and not earlier:  # It was given up, and the next one's turn came.
                self._take_finished(prefill, [])
                self._free_at, self._span = now, None
            return None
        finished, span = self._take_finished(prefill, earlier), self._span
        if span and _shared_last_step(prefill, span, now):
            span.ended_at = now
            span.reference_s += sum(map(self._work_s, finished))
            span.is_ours |= prefill.is_ours
        elif finished:
            span = self._span = self._new_span(finished, now)
            span.is_ours = prefill.is_ours
        else:
            span = self._span = None
        self._free_at = now
        return span if span and span.is_ours and span.is_certain else None

    def _take_finished(self, prefill: Prefill, earlier: list[Prefill]) -> list[Prefill]:
        """Engines prefill in order of arrival, so those sent before it that show no end have ended too."""
        finished = [prefill, *(each for each in earlier if each.may_end_unseen)]
        if self._unseen:
            finished += [each for each in self._unseen if each.number < prefill.number]
            self._unseen = deque((each for each in self._unseen if each.number > prefill.number), _MAX_UNSEEN)
        finished = [each for each in finished if not each.is_timed]
        for each in finished:
            each.is_timed = True
        return sorted(finished, key=lambda each: -each.number)

    def _new_span(self, finished: list[Prefill], now: float) -> BusyPeriod:
        """`finished` has the latest first. The rank has been busy since one of them was sent.

        Starting from an earlier one would count idle time, and starting from a later one would leave out
        work. Both make the rank look slower, so the start that gives the highest speed is the true one.
        """
        spans, reference_s, longest = [], self._step_s, 0
        not_before = self._span.began_at if self._span else self._free_at
        for prefill in finished:
            reference_s += self._work_s(prefill)
            longest = max(longest, prefill.tokens)
            began_at, waiting_since = max(prefill.sent_at, self._free_at), max(prefill.sent_at, not_before)
            span = BusyPeriod(began_at, now, now, reference_s, waiting_since, began_at > self._free_at, False)
            span.is_certain = longest <= _OVERTAKING_RATIO * finished[0].tokens
            spans.append(span)
        return min(spans, key=lambda each: (now - each.began_at) / each.reference_s)


def _shared_last_step(prefill: Prefill, span: BusyPeriod, now: float) -> bool:
    within_s = min(_SAME_STEP_S, _SAME_STEP_SHARE * (span.first_end_at - span.began_at))
    return prefill.sent_at < span.first_end_at and now - span.ended_at <= within_s
