"""A canary: a one-token request that shows whether a rank's scheduler is running."""

import asyncio

import msgspec

from kvrouter.router.http.errors import OutOfSocketsError, UpstreamError
from kvrouter.router.http.headers import Headers
from kvrouter.router.http.pool import ConnectionPool
from kvrouter.router.protocol.apis import CHAT, COMPLETIONS, EMBEDDINGS, Api
from kvrouter.router.protocol.other_apis import ENCODE, POOLING
from kvrouter.router.workers.roles import takes_plain_requests
from kvrouter.router.workers.worker import Rank, Worker

# Tried in this order, until one is an API that the model serves.
_BODIES: dict[Api, dict[str, object]] = {
    COMPLETIONS: {"prompt": [1], "max_tokens": 1},
    CHAT: {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
    EMBEDDINGS: {"input": [1]},
    POOLING: {"input": [1]},
    ENCODE: {"input_ids": [1]},
}
_API_NOT_SERVED = (400, 404, 405, 422, 501)
_BUSY = (429, 503)
# Longer than the 20 s after which SGLang's /health_generate gives up by itself.
_CANARY_ROUTE_TIMEOUT_S = 25.0


def takes_canaries(worker: Worker) -> bool:
    """False where a canary is unsafe. A request that names no receiver can kill an LMCache sender."""
    return takes_plain_requests(worker.spec, worker.facts) or (
        worker.engine.scheduler_refuses_plain_requests(worker.spec.role) and not worker.role_problem
    )


async def passes_canary(
    connections: ConnectionPool, rank: Rank, credentials: Headers, timeout_s: float
) -> bool:
    worker = rank.worker
    route = worker.engine.canary_route(worker.facts, worker.spec.role)
    try:
        if route is None:
            return await _generates(connections, rank, credentials, timeout_s)
        async with asyncio.timeout(_CANARY_ROUTE_TIMEOUT_S):
            status, _ = await connections.fetch(worker.spec.address, route, credentials)
        return status in (200, 404)
    except (TimeoutError, UpstreamError) as error:
        return isinstance(error, OutOfSocketsError)  # The router's own trouble does not count against it.


async def _generates(connections: ConnectionPool, rank: Rank, credentials: Headers, timeout_s: float) -> bool:
    worker = rank.worker
    model = {"model": worker.facts.base_model} if worker.facts.models else {}
    headers = credentials + ([] if rank.pin is None else [(worker.engine.rank_header, b"%d" % rank.pin)])
    for api, fields in _BODIES.items():
        if not worker.engine.offers(api, worker.facts):
            continue
        async with asyncio.timeout(timeout_s):
            status, _ = await connections.fetch(
                worker.spec.address, api.path, headers, msgspec.json.encode(model | fields)
            )
        if status == 200 or (
            status == 400 and worker.engine.scheduler_refuses_plain_requests(worker.spec.role)
        ):
            return True
        if status not in _API_NOT_SERVED:
            break
    # The HTTP front end of a hung engine can still refuse a request. So a refusal passes only if the rank
    # has no counters that would show its progress, or no requests to make progress on.
    return status in (*_BUSY, *_API_NOT_SERVED) and (rank.work_done is None or rank.progress.is_idle)
