"""A one-token request that shows whether a rank's scheduler is running."""

import asyncio

import msgspec

from kvrouter.router.config.worker_spec import Role
from kvrouter.router.engines.facts import release_of
from kvrouter.router.http.errors import OutOfSocketsError, UpstreamError
from kvrouter.router.http.headers import Headers
from kvrouter.router.http.pool import ConnectionPool
from kvrouter.router.protocol.apis import CHAT, COMPLETIONS, EMBEDDINGS, Api
from kvrouter.router.workers.roles import takes_plain_requests
from kvrouter.router.workers.worker import Rank, Worker

_BODIES: dict[Api, dict[str, object]] = {
    COMPLETIONS: {"prompt": [1], "max_tokens": 1},
    CHAT: {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
    EMBEDDINGS: {"input": [1]},
}
_NOT_FOR_THIS_MODEL = (400, 404, 405, 422, 501)
# It answers on a one-second tick, and gives up after 20 s.
_HEALTH_GENERATE_TIMEOUT_S = 25.0


def takes_canaries(worker: Worker) -> bool:
    """Not an LMCache sender, for one, which a request without a receiver can kill."""
    return takes_plain_requests(worker.spec, worker.facts) or (
        _needs_room(worker) and not worker.role_problem
    )


def uses_health_generate(worker: Worker) -> bool:
    """Before 1.0, a request without a bootstrap room crashes a data-parallel SGLang prefill.

    Later releases get such a request, since it tests the one rank, and /health_generate passes if any
    rank works.
    """
    return _needs_room(worker) and (release_of(worker.facts.version) or (0,)) < (1,)


async def passes_canary(
    connections: ConnectionPool, rank: Rank, credentials: Headers, timeout_s: float
) -> bool:
    try:
        if not uses_health_generate(rank.worker):
            return await _generates(connections, rank, credentials, timeout_s)
        async with asyncio.timeout(_HEALTH_GENERATE_TIMEOUT_S):
            status, _ = await connections.fetch(rank.worker.spec.address, "/health_generate", credentials)
        return status in (200, 404)
    except (TimeoutError, UpstreamError) as error:
        return isinstance(error, OutOfSocketsError)


async def _generates(connections: ConnectionPool, rank: Rank, credentials: Headers, timeout_s: float) -> bool:
    worker = rank.worker
    model = {"model": worker.facts.base_model} if worker.facts.models else {}
    headers = credentials + ([] if rank.pin is None else [(worker.engine.rank_header, b"%d" % rank.pin)])
    for api, fields in _BODIES.items():
        async with asyncio.timeout(timeout_s):
            status, _ = await connections.fetch(
                worker.spec.address, api.path, headers, msgspec.json.encode(model | fields)
            )
        # It is SGLang's scheduler that refuses a request without a room, so that refusal is a pass.
        if status == 200 or (status == 400 and _needs_room(worker)):
            return True
        if status not in _NOT_FOR_THIS_MODEL:
            break
    # A hung engine's front still refuses requests, so that counts only where nothing better can be had.
    return status in (429, 503, *_NOT_FOR_THIS_MODEL) and (rank.work_done is None or rank.progress.is_idle)


def _needs_room(worker: Worker) -> bool:
    return worker.facts.kind == "sglang" and worker.spec.role is not Role.WORKER
