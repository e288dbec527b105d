"""Narrows a model's ranks to those that have a request's route, and a context that is long enough."""

from kvrouter.router.errors import ApiError
from kvrouter.router.protocol.body import Body
from kvrouter.router.scheduling.booking import RequestShape
from kvrouter.router.workers.model_pool import ModelPool

# A reply with no limit of its own would be cut off where a short context ends, so we look for this much room.
_USUAL_REPLY_TOKENS = 1024


def fitting_pool(pool: ModelPool, shape: RequestShape, body: Body) -> ModelPool:
    if shape.kinds:
        pool = pool.of_kinds(shape.kinds)
    if len(pool.context_lengths) < 2:
        return pool
    is_exact = all(each.is_exact for each in shape.prompts.values())
    # A prompt that we could not count has at most one token for each byte.
    length = max([each.length for each in shape.prompts.values()] + ([] if is_exact else [len(body.raw)]))
    needed = length + (shape.max_tokens or 1)
    fitting = pool.fitting(needed)
    for each in (pool.fitting(length + (shape.max_tokens or _USUAL_REPLY_TOKENS)), fitting):
        if each.serves(shape.can_split):
            return each
    if is_exact and needed <= pool.context_lengths[-1] and not all(each.is_up for each in fitting.members):
        raise ApiError(503, "no_worker", "No worker with a context long enough for this request is ready.")
    return pool
