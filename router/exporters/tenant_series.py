"""The series of each tenant."""

from kvrouter.router.exporters.metrics import Series
from kvrouter.router.pipeline.accounts import Account
from kvrouter.router.pipeline.limits import Limit
from kvrouter.router.scheduling.fair_queue import FairQueue, TurnOutcome

TENANT_SERIES: list[Series[Account]] = [
    Series("tenant_requests_total", "Requests that passed the limits and have ended.", lambda a: a.requests),
    Series("tenant_inflight_requests", "Requests that are open.", lambda a: a.limiter.open_requests),
    Series("tenant_prompt_tokens_total", "Prompt tokens, cached or not.", lambda a: a.prompt_tokens),
    Series("tenant_cached_tokens_total", "Prompt tokens that were cached.", lambda a: a.cached_tokens),
    Series("tenant_completion_tokens_total", "Generated tokens.", lambda a: a.completion_tokens),
    Series("tenant_gpu_seconds_total", "GPU time, as the cost model estimates it.", lambda a: a.gpu_s),
    Series(
        "tenant_refusals_total",
        "Requests refused at one of the tenant's limits.",
        lambda a: a.refusals,
        ("limit",),
        tuple(Limit),
    ),
    Series(
        "tenant_lowered_priorities_total",
        "Requests that asked for more than the tenant's max_priority.",
        lambda a: a.lowered_priorities,
    ),
]
FAIR_QUEUE_SERIES: list[Series[FairQueue]] = [
    Series(
        "tenant_waiting_requests",
        "Requests that wait for their tenant's turn.",
        FairQueue.waiting_by_tenant,
        ("tenant",),
    ),
    Series(
        "tenant_waits_total",
        "Waits for a tenant's turn that have ended.",
        lambda q: q.outcomes,
        ("outcome",),
        tuple(TurnOutcome),
    ),
]
