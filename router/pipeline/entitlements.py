"""Holds a request to its tenant's models and highest priority."""

from kvrouter.router.config.tenants import Tenant
from kvrouter.router.handoff.exchange import Request
from kvrouter.router.protocol.body import Body
from kvrouter.router.scheduling.priority import cap_engine_priority, priority_of
from kvrouter.router.workers.catalog import Catalog
from kvrouter.router.workers.model_pool import ModelPool

ENGINE_ID_FIELDS = ("rid", "request_id")
"""SGLang aborts every request whose id begins with that of one that is aborted, so tenants may not set it."""


def check_models(tenant: Tenant, body: Body, catalog: Catalog) -> None:
    """Raises ApiError. A request that names no model gets the fleet's only one."""
    only_model = catalog.pool(None).model if len(catalog.base_models) == 1 and not body.text("model") else ""
    tenant.check_model(body.text("model") or only_model)
    if adapter := body.get("lora_path"):  # SGLang's other way to name one.
        tenant.check_model(str(adapter))


def lower_priority(tenant: Tenant, request: Request, pool: ModelPool) -> bool:
    """Edits what the engines will get. Returns whether the request had asked for too much."""
    if tenant.max_priority is None:
        return False
    asked = priority_of(request.headers, request.body, pool)
    cap_engine_priority(request.headers, request.body, tenant.max_priority)
    return asked > max(0, tenant.max_priority)
