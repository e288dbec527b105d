"""The routes that Prometheus scrapes. They need no key."""

import gzip
import re
from asyncio import Task, create_task, shield, to_thread

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from kvrouter.router.api.parts import FleetDep, OwnMetricsDep
from kvrouter.router.exporters.engine_series import unified_text
from kvrouter.router.exporters.own_metrics import as_text
from kvrouter.router.workers.worker import Worker

metrics = APIRouter(tags=["metrics"])

# Matches gzip, unless it is given q=0.
_GZIP = re.compile(r"\bgzip\b(?!\s*;\s*q=0(?![.0]*[1-9]))", re.IGNORECASE)


@metrics.get("/metrics", response_class=Response)
async def scrape(own_metrics: OwnMetricsDep) -> Response:
    """The router's own series."""
    return Response(await as_text(await own_metrics.families()), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@metrics.get("/metrics/engines", response_class=Response)
async def scrape_engines(request: Request, fleet: FleetDep) -> Response:
    """Every worker's last scrape, under one set of names."""
    state = request.app.state
    compress = bool(_GZIP.search(request.headers.get("accept-encoding", "")))
    if not hasattr(state, "engine_renders"):
        state.engine_renders = {}
    # Rendering a large fleet takes seconds and much memory, so scrapes that overlap share one rendering.
    renders: dict[bool, Task[bytes]] = state.engine_renders
    if compress not in renders:
        renders[compress] = create_task(_render(fleet.workers, compress))
        renders[compress].add_done_callback(lambda _: renders.pop(compress))
    headers = {"vary": "accept-encoding"} | ({"content-encoding": "gzip"} if compress else {})
    return Response(await shield(renders[compress]), 200, headers, CONTENT_TYPE_PLAIN_0_0_4)


async def _render(workers: list[Worker], compress: bool) -> bytes:
    # Joining and compressing both release the GIL, so threads keep them off the event loop.
    body = await to_thread(b"".join, await unified_text(workers))
    return await to_thread(gzip.compress, body, 1) if compress else body
