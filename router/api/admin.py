"""The admin API."""

import re
import time
from typing import Annotated, Any, Literal

import msgspec
from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.security import HTTPBearer

from kvrouter.events.types import Tier
from kvrouter.router.api import views
from kvrouter.router.api.access import check_admin
from kvrouter.router.app.router import Router
from kvrouter.router.discovery.status import DiscoveryStatus
from kvrouter.router.errors import ApiError
from kvrouter.router.http.headers import Headers
from kvrouter.router.protocol.apis import CHAT, COMPLETIONS, RESPONSES
from kvrouter.router.protocol.body import Body
from kvrouter.state.listing import BlockInfo, scan_blocks
from kvrouter.state.store import StoreStatus

_API_OF_FIELD = {"messages": CHAT, "prompt": COMPLETIONS, "input": RESPONSES}
_CURSOR = re.compile(r"(\d{1,9}):([0-9a-f]{16})")


async def _authorized_router(request: Request) -> Router:
    router: Router = request.app.state.router
    check_admin(request.scope["call"], router.settings)
    return router


def _takes(example: dict[str, Any]) -> dict[str, Any]:
    """Documents a body that the route reads by itself, so that curl needs no content-type."""
    content = {"application/json": {"schema": {"type": "object"}, "example": example}}
    return {"requestBody": {"required": True, "content": content}}


def admin_routes() -> APIRouter:
    # HTTPBearer only gives /docs its field for the key.
    return APIRouter(prefix="/admin", tags=["admin"], dependencies=[Depends(HTTPBearer(auto_error=False))])


Authorized = Annotated[Router, Depends(_authorized_router)]
admin = admin_routes()


@admin.get("/workers", response_model=views.WorkerList)
async def list_workers(router: Authorized) -> Response:
    workers, store = [], router.store
    for worker in router.fleet.workers:
        workers.append(views.worker_view(worker, store))
        await store.slicer.pause()
    policy, discovery = router.settings.policy, router.discovery.status()
    return views.as_json(views.WorkerList(workers, policy, router.store_status(), discovery))


@admin.get("/store")
async def show_store(router: Authorized) -> StoreStatus:
    """The store's state and lag, and the live replicas. /admin/workers names each lease's holder."""
    return router.store_status()


@admin.get("/discovery")
async def show_discovery(router: Authorized) -> DiscoveryStatus:
    """How each selector and the config file stand, and the pods that match but are not workers."""
    return router.discovery.status()


@admin.post("/workers", status_code=201, openapi_extra=_takes({"url": "http://host:8000", "role": "decode"}))
async def add_worker(router: Authorized, request: Request) -> views.WorkerView:
    """Takes `url`, `role` and any key of a worker SPEC. The worker need not be up yet."""
    with (call := request.scope["call"]):
        raw = await call.body(2**16)
    try:
        keys = msgspec.json.decode(raw.decode("utf-8-sig"), type=dict[str, str | int | list[int] | None])
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ApiError(
            400, "invalid_worker", f"The body must be a JSON object of SPEC keys: {error}"
        ) from None
    monitor = await router.reconciler.add({key: _as_text(value) for key, value in keys.items()})
    await router.reconciler.until_probed([monitor.worker.spec])
    return views.worker_view(monitor.worker, router.store)


@admin.get("/workers/{worker_id}")
async def show_worker(router: Authorized, worker_id: str) -> views.WorkerView:
    return views.worker_view(router.fleet.monitor(worker_id).worker, router.store)


@admin.delete("/workers/{worker_id}")
async def remove_worker(router: Authorized, worker_id: str) -> dict[str, str]:
    """Requests that it is serving run to their end."""
    await router.reconciler.remove(worker_id)
    return {"removed": worker_id}


@admin.post("/workers/{worker_id}/drain")
async def drain_worker(router: Authorized, worker_id: str) -> views.WorkerView:
    """Send it no new requests. It is idle once `inflight_requests` is 0."""
    return views.worker_view(await router.reconciler.set_draining(worker_id, True), router.store)


@admin.delete("/workers/{worker_id}/drain")
async def undrain_worker(router: Authorized, worker_id: str) -> views.WorkerView:
    return views.worker_view(await router.reconciler.set_draining(worker_id, False), router.store)


@admin.post("/workers/{worker_id}/resync")
async def resync_worker(router: Authorized, worker_id: str) -> views.WorkerView:
    """Forget its blocks, probe it again, and read what the engine can replay."""
    return views.worker_view(await router.reconciler.resync(worker_id), router.store)


@admin.get("/workers/{worker_id}/blocks")
async def list_blocks(
    router: Authorized,
    worker_id: str,
    state: Literal["active", "inactive", ""] = "",
    tier: Literal["device", "host", "storage", ""] = "",
    cursor: str = "",
    limit: Annotated[int, Query(ge=1, le=10_000)] = 1000,
) -> views.BlockPage:
    """By rank, then by hash. Pass `next_cursor` back as `cursor` until it is null."""
    position = _CURSOR.fullmatch(cursor)
    if cursor and not position:
        raise ApiError(
            400, "invalid_parameter", "cursor must be the next_cursor of an earlier page.", "cursor"
        )
    first_rank, last_hash = (int(position[1]), int(position[2], 16)) if position else (0, -1)
    active = state == "active" if state else None
    blocks: list[views.BlockView] = []
    for rank in router.fleet.monitor(worker_id).worker.ranks:
        if rank.number >= first_rank and len(blocks) <= limit:
            page: list[BlockInfo] = []
            after = last_hash if rank.number == first_rank else -1
            room, only_tier = limit + 1 - len(blocks), Tier(tier) if tier else None
            await router.store.slicer.run(scan_blocks(rank.state, page, room, after, only_tier, active))
            blocks += [views.block_view(rank, block) for block in page]
    last = blocks[limit - 1] if len(blocks) > limit else None
    return views.BlockPage(blocks[:limit], f"{last.rank}:{last.hash}" if last else None)


@admin.post("/explain", openapi_extra=_takes({"messages": [{"role": "user", "content": "Hello"}]}))
async def explain(router: Authorized, request: Request) -> views.Explanation:
    """Where a completion, chat or Responses request would go, and why. It books nothing."""
    try:
        with (call := request.scope["call"]):
            body = await router.open_requests.read_body(call)
        return await _explanation(router, body, call.headers)
    finally:
        router.open_requests.leave(call)


async def _explanation(router: Router, body: Body, headers: Headers) -> views.Explanation:
    api = next((api for field, api in _API_OF_FIELD.items() if field in body), None)
    if api is None:
        raise ApiError(400, "invalid_request", "The body needs 'input', 'messages' or 'prompt'.")
    job = await router.job_for(api, body, headers)
    pool = router.pool_for(job, body)
    return views.explanation(router.admission.dispatcher.forecast(job, pool, time.monotonic()))


def _as_text(value: str | int | list[int] | None) -> str:
    return ":".join(map(str, value)) if isinstance(value, list) else "" if value is None else str(value)
