"""The routes that Prometheus scrapes. They need no key."""

import re
import zlib
from asyncio import Task, create_task, shield, to_thread
from collections.abc import AsyncIterator

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from kvrouter.events.time_slicer import TimeSlicer
from kvrouter.router.api.parts import FleetDep, OwnMetricsDep
from kvrouter.router.exporters.engine_series import Layouts, unified_text
from kvrouter.router.exporters.exposition import as_text
from kvrouter.router.workers.worker import Worker

metrics = APIRouter(tags=["metrics"])

# Matches gzip, unless it is given q=0.
_GZIP = re.compile(r"\bgzip\b(?!\s*;\s*q=0(?![.0]*[1-9]))", re.IGNORECASE)
_GZIP_FORMAT = 16 + zlib.MAX_WBITS
_LARGEST_WRITE = 2**20


@metrics.get("/metrics", response_class=Response)
async def scrape(own_metrics: OwnMetricsDep) -> Response:
    """The router's own series."""
    return _reply(await as_text(await own_metrics.families()), {})


@metrics.get("/metrics/engines", response_class=Response)
async def scrape_engines(request: Request, fleet: FleetDep) -> Response:
    """Every worker's last scrape, under one set of names."""
    state = request.app.state
    compress = bool(_GZIP.search(request.headers.get("accept-encoding", "")))
    if not hasattr(state, "engine_renders"):
        state.engine_renders, state.engine_layouts = {}, {}
    # Rendering a large fleet takes much time and memory, so scrapes that overlap share one rendering.
    renders: dict[bool, Task[list[bytes]]] = state.engine_renders
    if compress not in renders:
        renders[compress] = create_task(render_engines(fleet.workers, state.engine_layouts, compress))
        renders[compress].add_done_callback(lambda _: renders.pop(compress))
    headers = {"vary": "accept-encoding"} | ({"content-encoding": "gzip"} if compress else {})
    return _reply(await shield(renders[compress]), headers)


async def render_engines(workers: list[Worker], layouts: Layouts, compress: bool) -> list[bytes]:
    parts = await unified_text(workers, layouts)
    # Compressing releases the GIL, so a thread keeps it off the event loop.
    return await to_thread(_gzipped, parts) if compress else parts


def _gzipped(parts: list[bytes]) -> list[bytes]:
    packer = zlib.compressobj(1, wbits=_GZIP_FORMAT)
    return [*filter(None, map(packer.compress, parts)), packer.flush()]


def _reply(pieces: list[bytes], headers: dict[str, str]) -> Response:
    """A large one is sent in pieces, since joining or writing it would copy it all in one step."""
    if (size := sum(map(len, pieces))) <= _LARGEST_WRITE:
        return Response(b"".join(pieces), 200, headers, CONTENT_TYPE_PLAIN_0_0_4)
    headers = headers | {"content-length": str(size)}
    return StreamingResponse(_one_by_one(pieces), 200, headers, CONTENT_TYPE_PLAIN_0_0_4)


async def _one_by_one(pieces: list[bytes]) -> AsyncIterator[bytes]:
    slicer = TimeSlicer()
    for piece in pieces:
        yield piece
        await slicer.pause()
