"""When `--shed` turns a request away."""

import math
from collections import Counter

from router.errors import ApiError
from router.scheduling.booking import Decision
from router.scheduling.candidates import Situation
from router.scheduling.load import decode_step_s, has_room
from router.scheduling.speed import STEP_S

# The first token also needs the transfer and a decode step.
_TARGET_MARGIN = 0.9
_SLOWEST_DECODE_STEPS = 4.5
_LONGEST_RETRY_AFTER_S = 60

_CAUSES = {
    "ttft_target": "its first token would miss the target",
    "decode_full": "no worker has room to decode it",
    "queue_full": "too many requests are waiting",
}


class Shedder:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()

    def would_miss(self, ttft_s: float, situation: Situation) -> bool:
        return ttft_s > _TARGET_MARGIN * situation.ttft_target_s

    def reason_against(self, decision: Decision, situation: Situation, is_alone: bool) -> str | None:
        """`is_alone`: no other request is held."""
        prefill, decoder = decision.prefill, decision.decode.rank.state
        is_slow = decode_step_s(decoder) > _SLOWEST_DECODE_STEPS * STEP_S
        if decoder.ledger.requests and (is_slow or not has_room(decision.decode)):
            return "decode_full"
        wait_s, speed = prefill.rank.state.backlog.wait(situation.now), situation.traffic.speed
        # A prompt too long for the target would be refused for ever, so it is served when it is in no way.
        if is_alone and not (wait_s or situation.age_s):
            return None
        # An unsplit fleet may never teach us its speed. A split one does with its first reply.
        is_known = speed.is_learnt or prefill.is_whole
        ahead_s = wait_s + speed.scale_of(prefill.rank) * prefill.reference_s if is_known else 0.0
        return "ttft_target" if self.would_miss(situation.age_s + ahead_s, situation) else None

    def refusal(self, reason: str, wait_s: float) -> ApiError:
        self.counts[reason] += 1
        retry_after_s = min(_LONGEST_RETRY_AFTER_S, max(1, math.ceil(wait_s)))
        message = f"The fleet is overloaded: {_CAUSES[reason]}. Try again in {retry_after_s} s."
        return ApiError(429, "overloaded", message, retry_after_s=retry_after_s)
