"""The liveness and readiness probes. They need no key."""

from fastapi import APIRouter

from kvrouter.router.api.parts import WhyNotReadyDep
from kvrouter.router.errors import ApiError

probes = APIRouter(tags=["probes"])


@probes.head("/health", include_in_schema=False)
@probes.get("/health")
async def health() -> dict[str, str]:
    """The process lives."""
    return {"status": "ok"}


@probes.head("/ready", include_in_schema=False)
@probes.get("/ready")
async def ready(why_not_ready: WhyNotReadyDep) -> dict[str, str]:
    """Some model can be served, and start-up has ended."""
    if reason := why_not_ready():
        raise ApiError(503, "not_ready", f"Not ready: {reason}.")
    return {"status": "ready"}
