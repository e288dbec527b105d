"""This replica's own traffic, for the dashboard."""

import time
from collections.abc import Iterable
from dataclasses import dataclass

from kvrouter.router.api.admin import admin_routes
from kvrouter.router.api.parts import AdmissionDep, FleetDep, OpenRequestsDep, SettingsDep, StatsDep
from kvrouter.router.scheduling.census import Census
from kvrouter.router.stats.latency import BOUNDS_S, MEASURES, Histogram
from kvrouter.router.workers.worker import Worker

traffic = admin_routes()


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


@traffic.get("/traffic")
async def show_traffic(
    stats: StatsDep,
    settings: SettingsDep,
    open_requests: OpenRequestsDep,
    admission: AdmissionDep,
    fleet: FleetDep,
) -> TrafficView:
    """Totals over the served models since this replica started. The last bucket has no upper bound."""
    return TrafficView(
        time.monotonic() - stats.started_at,
        settings.ttft_target,
        dict(stats.outcomes),
        len(open_requests),
        admission.dispatcher.held,
        list(BOUNDS_S),
        {name: _merged(each[name] for each in stats.latencies.values()) for name in MEASURES},
        [_hits_of(worker) for worker in fleet.workers],
        admission.dispatcher.gate.census(time.monotonic()),
    )


def _merged(histograms: Iterable[Histogram]) -> Histogram:
    total = Histogram()
    for each in histograms:
        total = Histogram(
            [a + b for a, b in zip(total.counts, each.counts, strict=True)], total.sum + each.sum
        )
    return total


def _hits_of(worker: Worker) -> WorkerHits:
    return WorkerHits(
        worker.id,
        sum(rank.prompt_tokens for rank in worker.ranks),
        sum(rank.cached_tokens for rank in worker.ranks),
        sum(rank.predicted_tokens for rank in worker.ranks),
    )
