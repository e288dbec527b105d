"""The router's parts, as FastAPI dependencies. A route names those that it needs in its signature."""

from collections.abc import Callable
from typing import Annotated, Any

from fastapi import Depends, Request

from kvrouter.router.config.settings import Settings
from kvrouter.router.config.tenants import Tenant
from kvrouter.router.discovery.reconciler import WorkerReconciler
from kvrouter.router.discovery.sources import Discovery
from kvrouter.router.exporters.own_metrics import OwnMetrics
from kvrouter.router.health.fleet import Fleet
from kvrouter.router.pipeline.aliases import Aliases
from kvrouter.router.pipeline.open_requests import OpenRequests
from kvrouter.router.pipeline.periods import Periods
from kvrouter.router.pipeline.planner import Planner
from kvrouter.router.pipeline.stored_responses import StoredResponses
from kvrouter.router.pipeline.tenants import Tenants
from kvrouter.router.pipeline.traffic_stats import TrafficStats
from kvrouter.router.scheduling.admission import AdmissionQueue
from kvrouter.router.scheduling.sizing.service import Sizing
from kvrouter.state.store import Store, StoreStatus

PART_NAMES = ["pipeline"]
"""Attributes of `Router` that app/run.py copies to `app.state`. Each dependency below adds its name."""


def _part(name: str) -> Any:
    PART_NAMES.append(name)

    async def find(request: Request) -> object:
        return getattr(request.app.state, name)

    return Depends(find)


SettingsDep = Annotated[Settings, _part("settings")]
FleetDep = Annotated[Fleet, _part("fleet")]
StoreDep = Annotated[Store, _part("store")]
ReconcilerDep = Annotated[WorkerReconciler, _part("reconciler")]
DiscoveryDep = Annotated[Discovery, _part("discovery")]
OpenRequestsDep = Annotated[OpenRequests, _part("open_requests")]
TenantsDep = Annotated[Tenants, _part("tenants")]
PlannerDep = Annotated[Planner, _part("planner")]
StoredResponsesDep = Annotated[StoredResponses, _part("responses")]
AliasesDep = Annotated[Aliases, _part("aliases")]
AdmissionDep = Annotated[AdmissionQueue, _part("admission")]
SizingDep = Annotated[Sizing, _part("sizing")]
StatsDep = Annotated[TrafficStats, _part("stats")]
PeriodsDep = Annotated[Periods, _part("periods")]
OwnMetricsDep = Annotated[OwnMetrics, _part("own_metrics")]
StoreStatusDep = Annotated[Callable[[], StoreStatus], _part("store_status")]
WhyNotReadyDep = Annotated[Callable[[], str | None], _part("why_not_ready")]


async def _identify(request: Request, tenants: TenantsDep) -> Tenant:
    return tenants.identify(request.scope["headers"])


ClientDep = Annotated[Tenant, Depends(_identify)]
"""The caller's tenant. A route that names it refuses a wrong key."""
