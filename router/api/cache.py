"""What the caches are doing."""

import msgspec
from fastapi import APIRouter, Depends, Response
from fastapi.security import HTTPBearer

from router.api.admin import Authorized
from router.telemetry.cache_report import CacheReport, fill_report

cache = APIRouter(prefix="/admin", tags=["admin"], dependencies=[Depends(HTTPBearer(auto_error=False))])


@cache.get("/cache", response_model=CacheReport)
async def show_cache(router: Authorized) -> Response:
    """The ages of hits and evictions in each tier, what a larger tier would gain, and a verdict."""
    report = CacheReport()
    await router.store.pacer.run(fill_report(report, router.fleet.workers))
    # FastAPI's own encoder would stall the event loop on a large fleet.
    return Response(msgspec.json.encode(report), media_type="application/json")
