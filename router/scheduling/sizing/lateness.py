"""Checks the queueing model against the requests that really were late.

An engine can have a limit that the router does not know of, such as a low one on running requests.
"""

from collections.abc import Sequence
from typing import NamedTuple

from kvrouter.router.config.worker_spec import Role
from kvrouter.router.scheduling.sizing.costs import Costs
from kvrouter.router.scheduling.sizing.needs import LATE_SHARE, Steps
from kvrouter.router.scheduling.sizing.queueing import Targets
from kvrouter.router.scheduling.sizing.traffic import PERIOD_S, Period, Reply, Unserved

SPAN_S = 120
_LEAST_LATE_REQUESTS = 10
# A request is not blamed on the fleet unless it took this many times as long as its whole prefill would.
_PREFILL_ALLOWANCE = 1.5
_STILL_AS_LATE = 0.7
# Chance alone can take a fleet that is just large enough a little past the allowed share.
_CLEARLY_LATE_SHARE = 1.25 * LATE_SHARE
# A reply whose tokens came in less than this share of their decode steps' time came all at once.
_UNSTREAMED_SHARE = 0.1
# Slow clients also make replies late, and no number of workers helps with that.
_LARGEST_CORRECTION = 4
# Lateness on a fleet far above its need is an incident, and says nothing of the model.
_NEAR_THE_NEED = 1.25
_HALF_LIFE_S = 86_400


class Lateness(NamedTuple):
    share: float = 0.0
    """Of requests that were turned away, or missed a target."""
    is_at_prefill: bool = False
    """Most of those were already late when they left a prefill rank, or never reached one."""

    @property
    def is_high(self) -> bool:
        return self.share > LATE_SHARE

    def lasts_since(self, before: "Lateness") -> bool:
        """Not if the fleet is working off its queues."""
        return (
            min(self.share, before.share) > _CLEARLY_LATE_SHARE and self.share > _STILL_AS_LATE * before.share
        )

    def blames(self, role: Role) -> bool:
        return role is not (Role.DECODE if self.is_at_prefill else Role.PREFILL)


def lateness_in(
    periods: Sequence[Period], unserved: Sequence[Unserved], ago_s: int, costs: Costs, targets: Targets
) -> Steps[Lateness]:
    """Over the span that ended `ago_s` ago."""
    refused = sum([each.requests for each in unserved if 0 <= each.ago_s - ago_s - PERIOD_S < SPAN_S])
    total, late, late_prefills = float(refused), float(refused), float(refused)
    for period in periods[ago_s // PERIOD_S : (ago_s + SPAN_S) // PERIOD_S]:
        replies, prefills = (
            legs.weight * sum([_is_late(each, costs, targets) for each in legs.items])
            for legs in (period.replies, period.prefills)
        )
        # A split request has a leg of each kind, and an embedding has no reply.
        total += max(period.replies.count, period.prefills.count)
        late, late_prefills = late + max(replies, prefills), late_prefills + prefills
        yield
    return Lateness(late / total, 2 * late_prefills > late) if late >= _LEAST_LATE_REQUESTS else Lateness()


def _is_late(reply: Reply, costs: Costs, targets: Targets) -> bool:
    prompt_tokens, tokens, first_s, rest_s = reply
    first_allowed_s = max(targets.ttft_s, _PREFILL_ALLOWANCE * costs.prefill_s(0, prompt_tokens))
    rest_allowed_s = tokens * targets.reachable_gap_s(costs, prompt_tokens + tokens)
    if rest_s <= _UNSTREAMED_SHARE * tokens * costs.decode_fixed:
        return first_s > first_allowed_s + rest_allowed_s
    return first_s > first_allowed_s or (tokens > 1 and rest_s > rest_allowed_s)


class Corrections:
    """By role, a factor on the model's need. It is learnt when a fleet of the advised size stays late."""

    def __init__(self, now: float) -> None:
        self._factors: dict[Role, float] = {}
        self._faded_at = now

    def of(self, role: Role) -> float:
        return self._factors.get(role, 1.0)

    def fade(self, now: float) -> None:
        fading, self._faded_at = 0.5 ** ((now - self._faded_at) / _HALF_LIFE_S), now
        self._factors = {role: 1 + (factor - 1) * fading for role, factor in self._factors.items()}

    def raise_above(self, role: Role, workers: int, need: float, late: Lateness) -> None:
        """So many workers were too few, when the model's own need was this."""
        near = _NEAR_THE_NEED * self.of(role)
        if need and workers <= near * need + 1:
            factor = (1 + late.share / 2) * min(workers / need, near)
            self._factors[role] = max(self.of(role), min(_LARGEST_CORRECTION, factor))
