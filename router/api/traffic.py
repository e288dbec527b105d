"""This replica's own traffic, for the dashboard."""

import time
from dataclasses import dataclass
from typing import Annotated

from fastapi import Query, Response

from kvrouter.router.api.admin import admin_routes
from kvrouter.router.api.parts import AdmissionDep, FleetDep, OpenRequestsDep, PeriodsDep, SettingsDep
from kvrouter.router.api.views import as_json
from kvrouter.router.pipeline.periods import Period
from kvrouter.router.scheduling.census import Census
from kvrouter.router.stats.latency import BOUNDS_S, Histogram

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
    period: Period


@traffic.get("/traffic", response_model=TrafficView)
async def show_traffic(
    periods: PeriodsDep,
    settings: SettingsDep,
    open_requests: OpenRequestsDep,
    admission: AdmissionDep,
    fleet: FleetDep,
    period: Annotated[float, Query(gt=0)] = 60,
) -> Response:
    """Totals since this replica started, and over the last `period` seconds, of which it keeps 900.

    A histogram's last bucket has no upper bound.
    """
    totals = periods.totals(fleet.workers)
    return as_json(
        TrafficView(
            totals.uptime_s,
            settings.ttft_target,
            dict(totals.outcomes),
            len(open_requests),
            admission.dispatcher.held,
            list(BOUNDS_S),
            totals.latency,
            [WorkerHits(name, *hits) for name, hits in totals.workers.items()],
            admission.dispatcher.gate.census(time.monotonic()),
            periods.last(period, totals),
        )
    )
