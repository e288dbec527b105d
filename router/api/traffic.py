"""This replica's own traffic, for the dashboard."""

import time
from typing import Annotated

from fastapi import Query, Response

from kvrouter.router.api.admin import admin_routes
from kvrouter.router.api.parts import AdmissionDep, FleetDep, OpenRequestsDep, PeriodsDep, SettingsDep
from kvrouter.router.api.traffic_view import TrafficView, WorkerHits, summed
from kvrouter.router.api.views import as_json
from kvrouter.router.stats.latency import BOUNDS_S

traffic = admin_routes()

TOPIC = "traffic"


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
    answers = await fleet.store.questions.ask_processes(TOPIC, str(period), TrafficView)
    own = await own_traffic(periods, settings, open_requests, admission, fleet, period)
    view = summed([own, *answers.by_replica.values()])
    view.incomplete = answers.problem
    return as_json(view)


async def own_traffic(
    periods: PeriodsDep,
    settings: SettingsDep,
    open_requests: OpenRequestsDep,
    admission: AdmissionDep,
    fleet: FleetDep,
    period: float | str,
) -> TrafficView:
    totals = periods.totals(fleet.workers)
    return TrafficView(
        totals.uptime_s,
        settings.ttft_target,
        dict(totals.outcomes),
        len(open_requests),
        admission.dispatcher.held,
        list(BOUNDS_S),
        dict(totals.latency),
        [WorkerHits(name, *hits) for name, hits in totals.workers.items()],
        admission.dispatcher.gate.census(time.monotonic()),
        periods.last(float(period), totals),
    )
