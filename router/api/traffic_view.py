"""The reply of /admin/traffic, and the sum of those of a router's processes."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, TypeVar

from kvrouter.router.pipeline.periods import Period, Step
from kvrouter.router.scheduling.census import Census
from kvrouter.router.stats.latency import Histogram

Key = TypeVar("Key")


@dataclass
class WorkerHits:
    id: str
    prompt_tokens: int
    cached_tokens: int
    predicted_cached_tokens: int


@dataclass
class TrafficView:
    uptime_seconds: float
    ttft_target_seconds: float
    requests: dict[str, int]
    open_requests: int
    held_requests: int
    latency_bounds_seconds: list[float]
    latency: dict[str, Histogram]
    workers: list[WorkerHits]
    conversations: list[Census]
    period: Period
    incomplete: str | None = None
    """Why the traffic of some of this replica's processes is missing, if it is."""


def summed(views: Iterable[TrafficView]) -> TrafficView:
    """Adds the others to the one that has run longest, since its period covers theirs."""
    total, *others = sorted(views, key=lambda view: view.uptime_seconds, reverse=True)
    workers = {each.id: each for each in total.workers}
    censuses = {each.model: each for each in total.conversations}
    for view in others:
        total.open_requests += view.open_requests
        total.held_requests += view.held_requests
        _add(total.requests, view.requests)
        _add(total.latency, view.latency)
        for hits in view.workers:
            if ours := workers.get(hits.id):
                ours.prompt_tokens += hits.prompt_tokens
                ours.cached_tokens += hits.cached_tokens
                ours.predicted_cached_tokens += hits.predicted_cached_tokens
        for census in view.conversations:
            if census.model in censuses:
                _add(censuses[census.model].waiting_here, census.waiting_here)
        _add_period(total.period, view.period)
    return total


def _add_period(total: Period, other: Period) -> None:
    _add_counts(total, other)
    total.open_requests += other.open_requests
    for name in total.workers.keys() & other.workers.keys():
        _add(total.workers[name], other.workers[name])
    # The processes sample at different moments, so each step goes to the one of ours that holds its middle.
    newest_first, age_s = total.trend[::-1], 0.0
    starts_ago_s, counted = list(accumulate(step.seconds for step in newest_first)), set()
    for step in reversed(other.trend):
        if (position := bisect_left(starts_ago_s, age_s + step.seconds / 2)) < len(newest_first):
            _add_counts(newest_first[position], step)
            if position not in counted:
                newest_first[position].open_requests += step.open_requests
            counted.add(position)
        age_s += step.seconds


def _add_counts(total: Step, other: Step) -> None:
    _add(total.requests, other.requests)
    _add(total.fleet_failures, other.fleet_failures)
    _add(total.hits, other.hits)
    _add(total.latency, other.latency)


def _add(totals: dict[Key, Any], more: dict[Key, Any]) -> None:
    for key, value in more.items():
        totals[key] = totals[key] + value if key in totals else value
