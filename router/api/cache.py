"""What the caches are doing."""

from fastapi import Response

from kvrouter.router.api.admin import admin_routes
from kvrouter.router.api.parts import FleetDep, StoreDep
from kvrouter.router.api.views import as_json
from kvrouter.router.exporters.cache_report import CacheReport, fill_report

cache = admin_routes()


@cache.get("/cache", response_model=CacheReport)
async def show_cache(store: StoreDep, fleet: FleetDep) -> Response:
    """The ages of hits and evictions in each tier, what a larger tier would gain, and a verdict."""
    report = CacheReport()
    await store.slicer.run(fill_report(report, fleet.workers))
    return as_json(report)
