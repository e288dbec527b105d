"""Each tenant's usage, as /admin/tenants and the other replicas are given it."""

from collections.abc import Iterable
from dataclasses import dataclass, fields

from kvrouter.router.pipeline.tenants import Tenants
from kvrouter.router.scheduling.fair_queue import FairQueue

TOPIC = "tenants"


@dataclass
class TenantUsage:
    name: str
    share: float
    requests: int = 0
    """Those that have ended, without the refused."""
    refused_requests: int = 0
    inflight_requests: int = 0
    waiting_requests: int = 0
    """Those in flight that wait for the tenant's turn."""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    gpu_seconds: float = 0.0


_SUMMED = [each.name for each in fields(TenantUsage) if each.name not in ("name", "share")]


def own_usage(tenants: Tenants, queue: FairQueue) -> list[TenantUsage]:
    waiting = queue.waiting_by_tenant()
    return [
        TenantUsage(
            name,
            account.limiter.tenant.share,
            account.requests,
            account.refusals.total(),
            account.limiter.open_requests,
            waiting[name],
            account.prompt_tokens,
            account.cached_tokens,
            account.completion_tokens,
            account.gpu_s,
        )
        for name, account in tenants.accounts.items()
    ]


def summed(usages: Iterable[TenantUsage]) -> list[TenantUsage]:
    by_name: dict[str, TenantUsage] = {}
    for usage in usages:
        total = by_name.setdefault(usage.name, TenantUsage(usage.name, usage.share))
        for name in _SUMMED:
            setattr(total, name, getattr(total, name) + getattr(usage, name))
    return list(by_name.values())
