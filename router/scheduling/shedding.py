"""When `--shed` refuses a request. Past saturation, serving every request makes nearly all of them late."""

import math
from enum import StrEnum, auto
from typing import NamedTuple

from kvrouter.router.errors import ApiError
from kvrouter.router.scheduling.booking import Decision
from kvrouter.router.scheduling.candidates import SchedulingContext
from kvrouter.router.scheduling.load import MAX_DECODE_SLOWDOWN, has_kv_room
from kvrouter.router.scheduling.queue import HeldRequest
from kvrouter.router.scheduling.scheduler import first_leg_ranks
from kvrouter.router.scheduling.speed import PREFILL_DEADLINE_TARGETS

# Just within the usual aim of 20 tokens a second. A slow model is not shed for being slow, though.
_MAX_STEP_S = 0.048
_MAX_RETRY_AFTER_S = 60


class ShedReason(StrEnum):
    TTFT_TARGET = auto()
    DECODE_FULL = auto()
    QUEUE_FULL = auto()


_EXPLANATIONS = {
    ShedReason.TTFT_TARGET: "the first token would miss its target",
    ShedReason.DECODE_FULL: "no worker has room to decode",
    ShedReason.QUEUE_FULL: "too many requests are waiting",
}


class Overload(NamedTuple):
    reason: ShedReason
    wait_s: float

    def as_error(self) -> ApiError:
        retry_after_s = min(_MAX_RETRY_AFTER_S, max(1, math.ceil(self.wait_s)))
        message = f"The fleet is overloaded: {_EXPLANATIONS[self.reason]}. Try again in {retry_after_s} s."
        return ApiError(429, "overloaded", message, retry_after_s=retry_after_s)


def overload_if_held(
    request: HeldRequest, ahead: list[HeldRequest], is_queue_full: bool, context: SchedulingContext
) -> Overload | None:
    """The check on arrival, for a request that would have to queue."""
    wait_s = sum([each.prefill_s for each in ahead]) / len(first_leg_ranks(request.shape, request.pool))
    wait_s += min([each.rank.state.load.backlog.wait(context.now) for each in request.candidates])
    if is_queue_full:
        return Overload(ShedReason.QUEUE_FULL, wait_s)
    deadline_s = PREFILL_DEADLINE_TARGETS * context.ttft_target_s
    if context.stats.speed.is_learnt and wait_s + request.prefill_s > deadline_s:
        return Overload(ShedReason.TTFT_TARGET, wait_s)
    return None


def overload_if_sent(decision: Decision, is_queue_empty: bool, context: SchedulingContext) -> Overload | None:
    """The check just before booking, when the request's ranks are known."""
    prefill, decoder, speed = decision.prefill, decision.decode.rank.state, context.stats.speed
    wait_s = prefill.rank.state.load.backlog.wait(context.now)
    max_step_s = max(_MAX_STEP_S, MAX_DECODE_SLOWDOWN * speed.decode_step_s(0, 0))
    is_slow = speed.step_on_s(decision.decode.rank) > max_step_s
    if decoder.load.ledger.requests and (is_slow or not has_kv_room(decision.decode)):
        return Overload(ShedReason.DECODE_FULL, wait_s)
    # A prompt too long for the target would be refused for ever, so it is served when it delays nobody.
    if is_queue_empty and not wait_s:
        return None
    # A split fleet's speed is learnt from its first reply, so wait for that. An unsplit fleet that never
    # streams is never measured, and is judged by the prior.
    if not (speed.is_learnt or prefill.is_whole):
        return None
    if (
        context.waited_s + wait_s + context.prefill_s(prefill)
        > PREFILL_DEADLINE_TARGETS * context.ttft_target_s
    ):
        return Overload(ShedReason.TTFT_TARGET, wait_s)
    return None
