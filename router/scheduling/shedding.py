"""When `--shed` turns a request away."""

import math
from typing import NamedTuple

from kvrouter.router.errors import ApiError
from kvrouter.router.scheduling.booking import Decision
from kvrouter.router.scheduling.candidates import SchedulingContext
from kvrouter.router.scheduling.load import decode_step_s, has_room
from kvrouter.router.scheduling.queue import HeldRequest
from kvrouter.router.scheduling.scheduler import first_ranks
from kvrouter.router.scheduling.speed import STEP_S

# The first token also needs the transfer and a decode step.
_TARGET_MARGIN = 0.9
_SLOWEST_DECODE_STEPS = 4.8
_LONGEST_RETRY_AFTER_S = 60

_CAUSES = {
    "ttft_target": "the first token would miss its target",
    "decode_full": "no worker has room to decode",
    "queue_full": "too many requests are waiting",
}


class Refusal(NamedTuple):
    reason: str
    wait_s: float

    def as_error(self) -> ApiError:
        retry_after_s = min(_LONGEST_RETRY_AFTER_S, max(1, math.ceil(self.wait_s)))
        message = f"The fleet is overloaded: {_CAUSES[self.reason]}. Try again in {retry_after_s} s."
        return ApiError(429, "overloaded", message, retry_after_s=retry_after_s)


def against_holding(
    request: HeldRequest, ahead: list[HeldRequest], is_full: bool, context: SchedulingContext
) -> Refusal | None:
    wait_s = sum([each.work_s for each in ahead]) / len(first_ranks(request.shape, request.pool))
    wait_s += min([each.rank.state.load.backlog.wait(context.now) for each in request.candidates])
    if is_full:
        return Refusal("queue_full", wait_s)
    if context.stats.speed.is_learnt and wait_s + request.work_s > _TARGET_MARGIN * context.ttft_target_s:
        return Refusal("ttft_target", wait_s)
    return None


def against_sending(decision: Decision, is_alone: bool, context: SchedulingContext) -> Refusal | None:
    """`is_alone`: no request for its model is held."""
    prefill, decoder, speed = decision.prefill, decision.decode.rank.state, context.stats.speed
    wait_s = prefill.rank.state.load.backlog.wait(context.now)
    is_slow = min(1.0, speed.prefill_scale.value) * decode_step_s(decoder) > _SLOWEST_DECODE_STEPS * STEP_S
    if decoder.load.ledger.requests and (is_slow or not has_room(decision.decode)):
        return Refusal("decode_full", wait_s)
    # A prompt too long for the target would be refused for ever, so it is served when it is in nobody's way.
    if is_alone and not wait_s:
        return None
    # A split fleet teaches us its speed with its first reply. An unsplit one may never.
    if not (speed.is_learnt or prefill.is_whole):
        return None
    ttft_s = context.age_s + wait_s + speed.scale_of(prefill.rank) * prefill.reference_s
    return Refusal("ttft_target", wait_s) if ttft_s > _TARGET_MARGIN * context.ttft_target_s else None
