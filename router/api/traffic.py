"""What this replica's requests have met: totals for the dashboard, and the latest decisions."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, replace

from fastapi import Request

from kvrouter.router.api.admin import Authorized, admin_routes
from kvrouter.router.pipeline.decisions import Choice, PastDecision
from kvrouter.router.pipeline.traffic_stats import TrafficStats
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


@dataclass
class DecisionList:
    decisions: list[PastDecision]


@traffic.get("/traffic")
async def show_traffic(router: Authorized, request: Request) -> TrafficView:
    """Totals since this replica started, over all models. The last bucket has no upper bound."""
    stats: TrafficStats = request.app.state.stats
    return TrafficView(
        time.monotonic() - stats.started_at,
        router.settings.ttft_target,
        dict(router.outcomes),
        len(router.open_requests),
        router.admission.dispatcher.held,
        list(BOUNDS_S),
        {name: _merged(each[name] for each in stats.latencies.values()) for name in MEASURES},
        [_hits_of(worker) for worker in router.fleet.workers],
    )


@traffic.get("/decisions")
async def list_decisions(router: Authorized, request: Request) -> DecisionList:
    """This replica's latest, newest first. Each retry is a decision of its own."""
    stats: TrafficStats = request.app.state.stats
    return DecisionList(
        [
            replace(each, prefill=_brief(each.prefill), decode=each.decode and _brief(each.decode))
            for each in stats.decisions.newest_first
        ]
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


def _brief(choice: Choice) -> Choice:
    return replace(choice, terms={name: value for name, value in choice.terms.items() if value})
