"""Keeps samples of the traffic totals, so that a page that has just opened can show the last few minutes."""

import time
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from kvrouter.router.pipeline.traffic_stats import TrafficStats
from kvrouter.router.stats.latency import MEASURES, Histogram, Latencies
from kvrouter.router.workers.worker import Worker


class _Scale(NamedTuple):
    every_s: int
    kept_s: int


_FINE, _COARSE = _Scale(2, 60), _Scale(20, 900)
_TRENDS = ("time_to_first_token", "inter_token_latency")


class Hits(NamedTuple):
    prompt_tokens: int = 0
    cached_tokens: int = 0
    predicted_cached_tokens: int = 0

    def since(self, earlier: "Hits") -> "Hits":
        """A worker that was removed and added again counts from zero."""
        gains = Hits(self[0] - earlier[0], self[1] - earlier[1], self[2] - earlier[2])
        return self if min(gains) < 0 else gains


@dataclass
class Totals:
    uptime_s: float = 0.0
    outcomes: Counter[str] = field(default_factory=Counter)
    fleet_failures: Counter[str] = field(default_factory=Counter)
    latency: Latencies = field(default_factory=lambda: {name: Histogram() for name in MEASURES})
    workers: dict[str, Hits] = field(default_factory=dict)
    hits: Hits = field(default_factory=Hits)
    """Also of the workers that have left."""
    open_requests: int = 0


@dataclass
class Step:
    seconds: float
    requests: dict[str, int]
    fleet_failures: dict[str, int]
    """The part of `requests` that was not the clients' fault."""
    hits: dict[str, int]
    latency: Latencies
    open_requests: int
    """At its end."""


@dataclass
class Period(Step):
    is_since_start: bool
    workers: dict[str, dict[str, int]]
    trend: list[Step]


class Periods:
    def __init__(self, stats: TrafficStats) -> None:
        self._stats = stats
        self._samples = {
            scale: deque([Totals()], maxlen=scale.kept_s // scale.every_s + 1) for scale in (_FINE, _COARSE)
        }
        self._latest = Totals()

    def tick(self, now: float, workers: Iterable[Worker]) -> None:
        uptime_s = now - self._stats.started_at
        if due := [
            each for scale, each in self._samples.items() if uptime_s >= each[-1].uptime_s + scale.every_s
        ]:
            self._latest = self.totals(workers)
            for samples in due:
                samples.append(self._latest)

    def totals(self, workers: Iterable[Worker]) -> Totals:
        stats, latest = self._stats, self._latest
        by_worker = {worker.id: _hits_of(worker) for worker in workers}
        gains = [hits.since(latest.workers.get(name, Hits())) for name, hits in by_worker.items()]
        return Totals(
            time.monotonic() - stats.started_at,
            stats.outcomes.copy(),
            stats.fleet_failures.copy(),
            stats.all_latencies(),
            by_worker,
            Hits(*map(sum, zip(latest.hits, *gains, strict=True))),
            stats.history.open_requests,
        )

    def last(self, seconds: float, now: Totals) -> Period:
        """As much of those seconds as the samples cover, or all the time since the start if that is less."""
        samples = self._samples[_FINE if min(seconds, now.uptime_s) <= _FINE.kept_s else _COARSE]
        marks = [each for each in samples if each.uptime_s >= now.uptime_s - seconds] or [self._latest]
        first = Totals() if seconds >= now.uptime_s else marks[0]
        return Period(
            **vars(_step(first, now, MEASURES)),
            is_since_start=not first.uptime_s,
            workers={
                name: hits.since(first.workers.get(name, Hits()))._asdict()
                for name, hits in now.workers.items()
            },
            trend=[_step(before, after, _TRENDS) for before, after in pairwise(marks)],
        )


def _step(before: Totals, after: Totals, measures: Iterable[str]) -> Step:
    return Step(
        after.uptime_s - before.uptime_s,
        dict(after.outcomes - before.outcomes),
        dict(after.fleet_failures - before.fleet_failures),
        after.hits.since(before.hits)._asdict(),
        {name: after.latency[name] - before.latency[name] for name in measures},
        after.open_requests,
    )


def _hits_of(worker: Worker) -> Hits:
    return Hits(
        sum(rank.prompt_tokens for rank in worker.ranks),
        sum(rank.cached_tokens for rank in worker.ranks),
        sum(rank.predicted_tokens for rank in worker.ranks),
    )
