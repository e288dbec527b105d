"""What the dispatcher would do with a request, for /admin/explain."""

from dataclasses import dataclass
from typing import Literal

from kvrouter.router.scheduling.booking import Decision, RequestShape
from kvrouter.router.scheduling.conversations.table import Conversation
from kvrouter.router.scheduling.dispatcher import SCAN_DEPTH, Dispatcher
from kvrouter.router.scheduling.free_ranks import can_send_now, reserve
from kvrouter.router.scheduling.queue import HeldRequest
from kvrouter.router.scheduling.shedding import overload_if_sent
from kvrouter.router.scheduling.waiting_room import Seat, WaitReason
from kvrouter.router.workers.model_pool import ModelPool


@dataclass(slots=True)
class Forecast:
    decision: Decision
    action: Literal["send", "hold", "shed"]
    priority: int
    requests_ahead: int
    lead_s: float
    conversation: Conversation | None
    wait_reason: WaitReason | None = None
    """Why it would wait for room in the caches."""
    wait_s: float | None = None


def forecast(dispatcher: Dispatcher, shape: RequestShape, pool: ModelPool, now: float) -> Forecast:
    """What `Dispatcher.submit` would do. It books nothing."""
    scheduler = dispatcher.scheduler
    context = scheduler.context(shape, pool, now)
    room, lead_s = dispatcher.gate.rooms.get(context.stats), context.stats.speed.lead_s
    found = room and room.residency.recognise(shape.prompts, shape.session)
    known = found.conversation if found and found.conversation.anchors else None
    if room:
        verdict = room.assess(shape, pool, now)
        if isinstance(verdict, Seat):
            before = sum(each.priority >= shape.priority for each in room.waiters)
            decision = scheduler.explain(shape, pool, context)
            return Forecast(
                decision, "hold", shape.priority, before, lead_s, known, verdict.reason, room.plan.wait_s
            )
        shape.home = verdict.home
    request = HeldRequest(shape, lambda: pool, pool, scheduler.candidates(shape, pool, context), now)
    request.update_sort_key(context)
    may_hold = dispatcher.may_hold(shape, pool, context)
    queue = dispatcher.queues.get(context.stats) if may_hold else None
    ahead = queue.ahead_of(request) if queue else []
    for earlier in ahead[:SCAN_DEPTH]:
        earlier.refresh_candidates()
        reserve(scheduler.choose(earlier.candidates, context), context)
    decision = scheduler.explain(shape, pool, context)
    action: Literal["send", "hold", "shed"]
    if may_hold and not can_send_now(decision.prefill, context):
        action = "shed" if dispatcher.overload_if_held(request, queue, context) else "hold"
    else:
        action = "shed" if dispatcher.may_shed and overload_if_sent(decision, not queue, context) else "send"
    return Forecast(decision, action, shape.priority, len(ahead), lead_s, known)
