"""The admin API."""

import re
import time
from contextlib import suppress
from typing import Annotated, Literal

import msgspec
from fastapi import APIRouter, Depends, Query, Request, Response

from kvrouter.events.types import Tier
from kvrouter.router.api import views, worker_notes
from kvrouter.router.api.openapi import ADMIN_KEY, takes_json
from kvrouter.router.api.parts import (
    AdmissionDep,
    AliasesDep,
    DiscoveryDep,
    FleetDep,
    OpenRequestsDep,
    PlannerDep,
    ReconcilerDep,
    SettingsDep,
    StoreDep,
    StoreStatusDep,
    TenantsDep,
)
from kvrouter.router.config import values
from kvrouter.router.config.tenants import DEFAULT_NAME
from kvrouter.router.discovery.status import DiscoveryStatus
from kvrouter.router.errors import ApiError
from kvrouter.router.pipeline.access import check_admin
from kvrouter.router.pipeline.call import Call
from kvrouter.router.protocol.apis import CHAT, COMPLETIONS, RESPONSES
from kvrouter.router.scheduling.forecast import forecast
from kvrouter.state.listing import BlockInfo, scan_blocks
from kvrouter.state.store import StoreStatus

_MAX_SPEC_BYTES = 2**16
_LONGEST_DEADLINE_S = 7 * 86_400  # More is likely to be a date in Unix seconds.
_CURSOR = re.compile(r"(\d{1,9}):([0-9a-f]{16})")


async def _check_admin(request: Request, settings: SettingsDep) -> None:
    check_admin(request.scope["headers"], request.scope["http_version"], settings)


def admin_routes() -> APIRouter:
    return APIRouter(
        prefix="/admin", tags=["admin"], dependencies=[Depends(ADMIN_KEY), Depends(_check_admin)]
    )


admin = admin_routes()


@admin.get("/workers", response_model=views.WorkerList)
async def list_workers(
    fleet: FleetDep,
    store: StoreDep,
    settings: SettingsDep,
    store_status: StoreStatusDep,
    discovery: DiscoveryDep,
    tenants: TenantsDep,
    aliases: AliasesDep,
) -> Response:
    workers = []
    for worker in fleet.workers:
        workers.append(views.worker_view(worker, store))
        await store.slicer.pause()
    await worker_notes.add_other_processes(store.questions, workers)
    return views.as_json(
        views.WorkerList(
            workers,
            settings.policy,
            store_status(),
            discovery.status(),
            aliases.statuses(),
            views.drain_note(store),
            tenants.are_listed,
        )
    )


@admin.get("/store")
async def show_store(store_status: StoreStatusDep) -> StoreStatus:
    """The store's state and lag, and the live replicas. /admin/workers names each lease's holder."""
    return store_status()


@admin.get("/discovery")
async def show_discovery(discovery: DiscoveryDep) -> DiscoveryStatus:
    """The state of each selector and of the config file, and the pods that match but are not workers."""
    return discovery.status()


@admin.post(
    "/workers", status_code=201, openapi_extra=takes_json({"url": "http://host:8000", "role": "decode"})
)
async def add_worker(
    open_requests: OpenRequestsDep, reconciler: ReconcilerDep, store: StoreDep, request: Request
) -> views.WorkerView:
    """Takes `url`, `role` and any key of a worker SPEC. The worker need not be up yet."""
    call = Call(request.scope, request.receive)
    try:
        with call:
            raw = await open_requests.read_bytes(call, _MAX_SPEC_BYTES)
    finally:
        open_requests.leave(call)
    try:
        keys = msgspec.json.decode(
            raw.decode("utf-8-sig"), type=dict[str, str | int | float | list[int] | None]
        )
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ApiError(
            400, "invalid_worker", f"The body must be a JSON object of SPEC keys: {error}"
        ) from None
    monitor = await reconciler.add({key: _as_text(value) for key, value in keys.items()})
    await reconciler.until_probed([monitor.worker.spec])
    return views.worker_view(monitor.worker, store)


@admin.get("/workers/{worker_id}")
async def show_worker(fleet: FleetDep, store: StoreDep, worker_id: str) -> views.WorkerView:
    view = views.worker_view(fleet.monitor(worker_id).worker, store)
    await worker_notes.add_other_processes(store.questions, [view], worker_id)
    return view


@admin.delete("/workers/{worker_id}")
async def remove_worker(reconciler: ReconcilerDep, worker_id: str) -> dict[str, str]:
    """Requests that it is serving run to their end."""
    await reconciler.remove(worker_id)
    return {"removed": worker_id}


@admin.post("/workers/{worker_id}/drain")
async def drain_worker(
    reconciler: ReconcilerDep, store: StoreDep, request: Request, worker_id: str, deadline: str | None = None
) -> views.WorkerView:
    """Send it no new requests. It is idle once `inflight_requests` is 0.

    After `deadline`, a time from now such as `30s`, `2m` or `0`, its running requests move to other workers.
    Without Redis, a drain lasts only until the router restarts.
    """
    # A deadline that was given in another way would be ignored, and the engine then stopped too soon.
    if request.query_params.keys() - {"deadline"} or int(request.headers.get("content-length", 0)) > len(
        "{}"
    ):
        message = "A drain takes no body, and no parameter but its deadline, as in drain?deadline=30s."
        raise ApiError(400, "invalid_parameter", message, "deadline")
    within_s = None if deadline is None else _seconds_until(deadline)
    return views.worker_view(await reconciler.set_draining(worker_id, True, within_s), store)


@admin.delete("/workers/{worker_id}/drain")
async def undrain_worker(reconciler: ReconcilerDep, store: StoreDep, worker_id: str) -> views.WorkerView:
    return views.worker_view(await reconciler.set_draining(worker_id, False), store)


@admin.post("/workers/{worker_id}/resync")
async def resync_worker(reconciler: ReconcilerDep, store: StoreDep, worker_id: str) -> views.WorkerView:
    """Forget its blocks, probe it again, and read what the engine can replay."""
    return views.worker_view(await reconciler.resync(worker_id), store)


@admin.get("/workers/{worker_id}/blocks")
async def list_blocks(
    fleet: FleetDep,
    store: StoreDep,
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
    for rank in fleet.monitor(worker_id).worker.ranks:
        if rank.number >= first_rank and len(blocks) <= limit:
            page: list[BlockInfo] = []
            after = last_hash if rank.number == first_rank else -1
            room, only_tier = limit + 1 - len(blocks), Tier(tier) if tier else None
            await store.slicer.run(scan_blocks(rank.state, page, room, after, only_tier, active))
            blocks += [views.block_view(rank, block) for block in page]
    last = blocks[limit - 1] if len(blocks) > limit else None
    return views.BlockPage(blocks[:limit], f"{last.rank}:{last.hash}" if last else None)


@admin.post("/explain", openapi_extra=takes_json({"messages": [{"role": "user", "content": "Hello"}]}))
async def explain(
    request: Request,
    open_requests: OpenRequestsDep,
    aliases: AliasesDep,
    planner: PlannerDep,
    admission: AdmissionDep,
    tenants: TenantsDep,
    tenant: str = DEFAULT_NAME,
) -> views.Explanation:
    """Where a completion, chat or Responses request would go, and why. It books nothing.

    Each `tenant` has a cache of its own.
    """
    if tenant != DEFAULT_NAME and tenant not in tenants.by_name:
        raise ApiError(404, "unknown_tenant", "No tenant has this name; see /admin/tenants.", "tenant")
    call = Call(request.scope, request.receive)
    try:
        with call:
            body = await open_requests.read_body(call)
        api = next((api for api in (CHAT, COMPLETIONS, RESPONSES) if api.prompt_field in body), None)
        if api is None:
            raise ApiError(400, "invalid_request", "The body needs 'input', 'messages' or 'prompt'.")
        aliases.resolve(api, body, call.headers, is_counted=False)
        shape = await planner.shape_of(api, body, call.headers, tenants.by_name.get(tenant))
        return views.explanation(
            forecast(admission.dispatcher, shape, planner.pool_for(shape, body), time.monotonic())
        )
    finally:
        open_requests.leave(call)


def _seconds_until(deadline: str) -> float:
    with suppress(ValueError):
        if (seconds := values.seconds_or_zero(deadline)) <= _LONGEST_DEADLINE_S:
            return seconds
    message = f"deadline must be a time from now of 0 to 7 days, such as 30s or 2m, but is '{deadline[:40]}'."
    raise ApiError(400, "invalid_parameter", message, "deadline")


def _as_text(value: str | float | list[int] | None) -> str:
    return ":".join(map(str, value)) if isinstance(value, list) else "" if value is None else str(value)
