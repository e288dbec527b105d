"""What each tenant has used."""

from dataclasses import dataclass
from itertools import chain

from fastapi import Response

from kvrouter.router.api.admin import admin_routes
from kvrouter.router.api.parts import AdmissionDep, StoreDep, TenantsDep
from kvrouter.router.api.views import as_json
from kvrouter.router.pipeline.tenant_usage import TOPIC, TenantUsage, own_usage, summed

tenants = admin_routes()


@dataclass
class TenantList:
    tenants: list[TenantUsage]
    are_listed: bool
    """Whether the config file lists tenants. If not, all clients are the tenant `default`."""
    incomplete: str | None
    """Why some replica's usage is missing, if it is."""


@tenants.get("/tenants", response_model=TenantList)
async def list_tenants(store: StoreDep, directory: TenantsDep, admission: AdmissionDep) -> Response:
    """Each tenant's usage through all replicas, since each of them started."""
    answers = await store.questions.ask(TOPIC, "", list[TenantUsage])
    own = own_usage(directory, admission.dispatcher.fair_queue)
    usage = summed(chain(own, *answers.by_replica.values()))
    return as_json(TenantList(usage, directory.are_listed, answers.problem))
