"""Runs several tenants' workloads at once, in virtual time."""

from dataclasses import dataclass, replace
from itertools import count
from random import Random

from kvrouter.router.scheduling.scheduler import Scheduler
from kvrouter.router.scheduling.shares import Bill
from kvrouter.router.virtual.runner import Simulation
from kvrouter.simulator.workloads.feed import Feed
from kvrouter.simulator.workloads.parameters import NO_LIMIT
from kvrouter.simulator.workloads.request import Request, Segment
from kvrouter.simulator.workloads.stage import Stage
from kvrouter.simulator.workloads.workload import GeneratedWorkload, Workload

TTFT_TARGET_S = 5.0
_PROBE_INTERVAL_S = 1.0
_ROOM_FOR_REQUESTS = 2048


@dataclass(frozen=True, kw_only=True)
class Uniform(GeneratedWorkload):
    """Requests of about one size, which share their first `common_tokens`."""

    prompt_tokens: int
    output_tokens: int
    common_tokens: int = 0
    arrivals: str = "poisson"

    def requests(self, seed, stage=0):
        random = Random(seed)
        common = [Segment(f"{seed}/common", self.common_tokens)] if self.common_tokens else []
        for number, arrival_s in zip(count(), self.arrival_times(seed, stage)):
            own = Segment(f"{seed}/{number}", round(self.prompt_tokens * random.uniform(0.5, 1.5)))
            yield Request(arrival_s, round(self.output_tokens * random.uniform(0.5, 1.5)), (*common, own))


@dataclass(frozen=True)
class Team:
    workload: Workload
    share: float = 1.0
    replica: int | None = None
    """The one that all its requests reach, if they are not spread."""
    most_open: int = NO_LIMIT


class _Feeds:
    """An arrival's stage is the number of its tenant."""

    def __init__(self, feeds):
        self._feeds = feeds

    @property
    def running(self):
        return sum(feed.running for feed in self._feeds)

    @property
    def wake_s(self):
        return min((feed.wake_s for feed in self._feeds if feed.wake_s is not None), default=None)

    def take(self, now):
        for number, feed in enumerate(self._feeds):
            if arrival := feed.take(now):
                return arrival._replace(stage=number)
        return None

    def release(self, arrival, now, completed):
        self._feeds[arrival.stage].release(arrival, now, completed)


class _SharedFleet(Simulation):
    def __init__(self, fleet, teams, duration_s, seed, is_fair):
        stages = [
            Stage(each.workload, time_duration_sec=duration_s, max_concurrent_requests=each.most_open)
            for each in teams
        ]
        feeds = _Feeds([Feed([stage], 100 * seed + number) for number, stage in enumerate(stages)])
        schedulers = [Scheduler("kv_aware", TTFT_TARGET_S, True) for _ in range(fleet.replicas)]
        super().__init__(fleet, schedulers, False, feeds, seed)
        self._teams, self._is_fair = teams, is_fair
        for second in range(int(duration_s / _PROBE_INTERVAL_S)):
            self.clock.at(second * _PROBE_INTERVAL_S, self._probe)

    def submit(self, arrival, shape, replica, on_result):
        team = self._teams[arrival.stage]
        if self._is_fair:
            shape.bill = Bill(str(arrival.stage), team.share, 1 / _ROOM_FOR_REQUESTS)
        super().submit(
            arrival, shape, replica if team.replica is None else self._replicas[team.replica], on_result
        )

    def _probe(self):
        for replica in self._replicas:
            for name, rank in replica.ranks.items():
                rank.note_queue(self.engines[name].waiting, self.clock.now)


def run_teams(fleet, teams, duration_s, seed=1, is_fair=True):
    """Each team's outcomes. Requests that are open at the end stay unfinished."""
    simulation = _SharedFleet(fleet, teams, duration_s, seed, is_fair)
    simulation.clock.run(until=duration_s)
    return [[each for each in simulation.outcomes if each.stage == number] for number in range(len(teams))]


def at_rate(workload, rate):
    return replace(workload, request_rate=rate)


def p90_ttft_s(outcomes, duration_s):
    """A request that has had no token by the end counts with its wait so far."""
    waits = sorted((each.first_token_s or duration_s) - each.sent_s for each in outcomes if not each.shed)
    return waits[int(0.9 * len(waits))]


def served_after(outcomes, start_s):
    return [each for each in outcomes if each.completed and each.end_s >= start_s]
