"""A one-token request that shows whether a rank's scheduler is running."""

import asyncio

import msgspec

from events.types import EngineKind
from router.config.worker_spec import Role
from router.proxy.apis import CHAT, COMPLETIONS, EMBEDDINGS, Api
from router.proxy.errors import OutOfSocketsError, UpstreamError
from router.proxy.headers import RANK, Headers
from router.proxy.pool import Pool
from router.workers.worker import Rank

_TRIALS: dict[Api, dict[str, object]] = {
    COMPLETIONS: {"prompt": [1], "max_tokens": 1},
    CHAT: {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
    EMBEDDINGS: {"input": [1]},
}
_NOT_FOR_THIS_MODEL = (400, 404, 405, 422, 501)


def takes_trials(rank: Rank) -> bool:
    """A request without a receiver kills an LMCache prefill engine."""
    worker = rank.worker
    return not (worker.role_problem or (worker.connector == "lmcache" and worker.spec.role is Role.PREFILL))


async def passes_trial(pool: Pool, rank: Rank, credentials: Headers, patience_s: float) -> bool:
    worker = rank.worker
    model = {"model": worker.facts.base_model} if worker.facts.models else {}
    headers = credentials + ([] if rank.pin is None else [(RANK, b"%d" % rank.pin)])
    # It is the scheduler that refuses a request without a room.
    needs_room = worker.facts.kind is EngineKind.SGLANG and worker.spec.role is not Role.WORKER
    for api, fields in _TRIALS.items():
        try:
            async with asyncio.timeout(patience_s):
                body = msgspec.json.encode(model | fields)
                status, _ = await pool.fetch(worker.spec.address, api.path, headers, body)
        except (TimeoutError, UpstreamError) as error:
            return isinstance(error, OutOfSocketsError)
        if status == 200 or (status == 400 and needs_room):
            return True
        if status not in _NOT_FOR_THIS_MODEL:
            break
    # A hung engine's front still refuses requests, so that counts only where there are no counters to go by.
    return status in (429, 503, *_NOT_FOR_THIS_MODEL) and rank.work_done is None
