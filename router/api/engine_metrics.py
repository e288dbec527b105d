"""The workers' own series."""

import gzip
import re
from asyncio import Task, create_task, shield, to_thread

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from kvrouter.router.exporters.engine_series import unified_text
from kvrouter.router.workers.worker import Worker

engine_metrics = APIRouter(tags=["metrics"])

_GZIP = re.compile(r"\bgzip\b(?!\s*;\s*q=0(?![.0]*[1-9]))", re.IGNORECASE)


@engine_metrics.get("/metrics/engines", response_class=Response)
async def scrape_engines(request: Request) -> Response:
    """Every worker's last scrape, under one set of names."""
    state = request.app.state
    compress = bool(_GZIP.search(request.headers.get("accept-encoding", "")))
    if not hasattr(state, "engine_renders"):
        state.engine_renders = {}
    # A large fleet's takes seconds and much memory, so those who ask meanwhile share it.
    renders: dict[bool, Task[bytes]] = state.engine_renders
    if compress not in renders:
        renders[compress] = create_task(_render(state.router.fleet.workers, compress))
        renders[compress].add_done_callback(lambda _: renders.pop(compress))
    headers = {"vary": "accept-encoding"} | ({"content-encoding": "gzip"} if compress else {})
    return Response(await shield(renders[compress]), 200, headers, CONTENT_TYPE_PLAIN_0_0_4)


async def _render(workers: list[Worker], compress: bool) -> bytes:
    # Both of these let go of the interpreter's lock.
    body = await to_thread(b"".join, await unified_text(workers))
    return await to_thread(gzip.compress, body, 1) if compress else body
