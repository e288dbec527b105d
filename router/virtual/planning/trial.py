"""One run of a workload at one load, to see whether a split sustains it."""

import math
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

from kvrouter.router.scheduling.sizing.needs import LATE_SHARE
from kvrouter.router.virtual import runner
from kvrouter.router.virtual.fleet import VirtualFleet
from kvrouter.router.virtual.planning.thinning import Listed, thinned
from kvrouter.simulator.loadgen.outcome import Outcome
from kvrouter.simulator.loadgen.summary import Summary, split_warm_up, summarize
from kvrouter.simulator.workloads.agents import AgentWorkload
from kvrouter.simulator.workloads.parameters import NO_LIMIT
from kvrouter.simulator.workloads.request import Request
from kvrouter.simulator.workloads.stage import Stage
from kvrouter.simulator.workloads.trace import TraceWorkload
from kvrouter.simulator.workloads.workload import GeneratedWorkload, Workload

WARM_UP_SHARE = 0.3
# Cold caches at the full load would leave a queue that outlasts the warm-up.
_RAMP_SHARE = 0.15
# An overloaded fleet can keep most requests in target for a while, by letting the long prompts pile up.
_LARGEST_PILE_UP = 0.04
# So many generated requests are near their mean rate, and slow to draw twice.
_STEADY_REQUESTS = 50_000
_LOWEST_RATE = 1e-6
HIGHEST_RATE = 1e6


class Split(NamedTuple):
    prefill: int
    """0 if the workers are unsplit."""
    others: int

    def __str__(self) -> str:
        return f"{self.prefill} prefill + {self.others} decode" if self.prefill else f"{self.others} unsplit"


@dataclass(frozen=True)
class Setting:
    """What all trials have in common."""

    workload: Workload
    engine: VirtualFleet
    """Its numbers of workers are replaced."""
    ttft_target_s: float
    gap_target_s: float
    seed: int = 0
    share: float = 1.0
    """Of the fleet and its traffic, that a trial runs."""

    @property
    def has_agents(self) -> bool:
        return isinstance(self.workload, AgentWorkload)

    def fleet(self, split: Split) -> VirtualFleet:
        if split.prefill:
            return replace(self.engine, prefill=split.prefill, decode=split.others, unsplit=0)
        return replace(self.engine, prefill=0, decode=0, unsplit=split.others)

    def stage(self, load: float, requests: int) -> Stage:
        """The load is the whole fleet's, in agents or else in requests per second."""
        workload, whole = self.workload, round(requests / self.share)
        if isinstance(workload, AgentWorkload):
            agents = max(1, round(load * self.share))
            chat_rate = workload.chat_rate * agents / workload.agents
            return Stage(replace(workload, agents=agents, chat_rate=chat_rate), requests)
        if isinstance(workload, TraceWorkload):
            workload = replace(workload, lines=workload.lines[:whole], request_rate=load, speedup=None)
            workload = _with_start_again(list(workload.requests(self.seed)), load)
        elif isinstance(workload, GeneratedWorkload):
            workload = replace(workload, request_rate=load, ramp_requests=int(_RAMP_SHARE * whole))
            if whole < _STEADY_REQUESTS:
                workload = _at_its_rate(workload, whole, self.seed)
        if self.share < 1:
            workload = thinned(list(islice(workload.requests(self.seed), whole)), self.share, self.seed)
        return Stage(workload, requests, max_concurrent_requests=NO_LIMIT)


def requests_to_measure(count: float) -> int:
    """The length of a trial that has so many requests after its warm-up."""
    return math.ceil(count / (1 - WARM_UP_SHARE))


def _with_start_again(trace: list[Request], rate: float) -> Listed:
    """The start warms the fleet up, but can be the hardest part. So it follows the end, as new conversations.

    A prefix that is still in use near the end, such as a system prompt, stays the same.
    """
    ending = trace[int((1 - WARM_UP_SHARE) * len(trace)) :]
    lasting = {segment.key for each in ending for segment in each.segments}
    again = [
        replace(
            each,
            arrival_s=each.arrival_s + len(trace) / rate,
            segments=tuple(
                part if part.key in lasting else part._replace(key=f"{part.key}/again")
                for part in each.segments
            ),
        )
        for each in trace[: requests_to_measure(len(trace)) - len(trace)]
    ]
    return Listed(kept=(*trace, *again))


def _at_its_rate(workload: GeneratedWorkload, requests: int, seed: int) -> GeneratedWorkload:
    """By chance, a few hundred conversations can come a tenth slower or faster than their mean rate."""
    times = [each.arrival_s for each in islice(workload.requests(seed), requests)]
    measured, wanted = times[int(WARM_UP_SHARE * requests) :], workload.request_rate
    drawn = (len(measured) - 1) / (measured[-1] - measured[0])
    return replace(workload, request_rate=min(max(wanted * wanted / drawn, _LOWEST_RATE), HIGHEST_RATE))


class _TooManyLateError(Exception):
    """The trial cannot pass any more."""


def sustained(setting: Setting, split: Split, load: float, requests: int) -> Summary | None:
    """The run's figures, or None if the split does not sustain the load."""
    stage, ttft_s, gap_s = setting.stage(load, requests), setting.ttft_target_s, setting.gap_target_s
    total = stage.most_requests or requests
    ended, late, warm_at = 0, 0, 0.0

    def give_up_early(outcome: Outcome) -> None:
        nonlocal ended, late, warm_at
        ended += 1
        if ended <= WARM_UP_SHARE * total:
            warm_at = outcome.end_s or 0.0
        elif outcome.arrival_s > warm_at and not outcome.meets(ttft_s, gap_s):
            late += 1
            if late > LATE_SHARE * (1 - WARM_UP_SHARE) * total + 1:
                raise _TooManyLateError

    try:
        outcomes = runner.run(
            "kv_aware", setting.fleet(split), [stage], ttft_s, setting.seed, on_progress=give_up_early
        )
    except _TooManyLateError:
        return None
    summary = summarize(outcomes, ttft_s, gap_target_s=gap_s, warm_up_share=WARM_UP_SHARE)
    if (summary.in_target or 0) < 1 - LATE_SHARE or _piles_up(outcomes, ttft_s):
        return None
    return summary


def _piles_up(outcomes: list[Outcome], ttft_target_s: float) -> bool:
    """Whether more overdue prefill work was left at the last arrival than at the end of the warm-up."""
    _, measured = split_warm_up(outcomes, WARM_UP_SHARE)

    def overdue_s(now: float) -> float:
        return sum(
            each.prefill_s or 0
            for each in outcomes
            if each.sent_s + ttft_target_s + (each.prefill_s or 0) < now < (each.first_token_s or 0)
        )

    work_s = sum(each.prefill_s or 0 for each in measured)
    return overdue_s(measured[-1].sent_s) - overdue_s(measured[0].sent_s) > _LARGEST_PILE_UP * work_s
