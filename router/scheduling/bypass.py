"""Whether one side should serve a request alone, which saves the transfer and a second prefill."""

from collections.abc import Collection, Sequence

from kvrouter.router.scheduling.candidates import Candidate, SchedulingContext
from kvrouter.router.scheduling.load import crowding_s, has_kv_room
from kvrouter.router.workers.roles import prefill_serves_whole
from kvrouter.router.workers.worker import Rank


def cheaper_alone(
    prefill: Candidate,
    decode: Candidate,
    others: Sequence[Candidate],
    standalone: Collection[Rank],
    context: SchedulingContext,
) -> Candidate | None:
    """The candidate that beats the split between `prefill` and `decode`, if one does.

    Both prices are the seconds that all requests lose: this one, and the streams that its prefill stalls.
    """
    speed, now, worker = context.stats.speed, context.now, prefill.rank.worker
    left_s = context.ttft_target_s - context.waited_s
    ahead_s = prefill.rank.state.load.backlog.wait(now) + context.held_ahead_s.get(prefill.rank, 0.0)
    prefilled_s = ahead_s + context.prefill_s(prefill)
    is_decode_late = prefilled_s < left_s < decode.rank.state.load.backlog.wait(now)
    if is_decode_late and prefill_serves_whole(worker.spec, worker.facts) and has_kv_room(prefill):
        return Candidate(prefill.rank, prefill.prompt)
    split_s = prefilled_s + speed.transfer_s(decode.prompt.length - decode.credit)
    # Prefill workers exist to compute new prompts, so those go to decode only to save the target.
    would_be_late = split_s > left_s
    best, best_s = None, split_s + crowding_s(decode.rank, speed)
    for each in (decode, max(others, key=lambda each: each.credit)):
        if (each.credit or would_be_late) and each.rank in standalone:
            alone_s = _prefilling_s(each, context) + crowding_s(each.rank, speed)
            if alone_s < best_s and (each is decode or has_kv_room(each)):
                best, best_s = each, alone_s
    return best


def _prefilling_s(candidate: Candidate, context: SchedulingContext) -> float:
    """The price of a prefill on a decode rank. An idle rank is charged for the stream that may come."""
    load, speed = candidate.rank.state.load, context.stats.speed
    # Stalled streams stay longer, which slows the steps, which keeps them longer still.
    knock_on = speed.step_on_s(candidate.rank) / speed.decode_step_s(0, 0)
    stalled = max(1, load.ledger.requests) * knock_on
    return load.backlog.wait(context.now) + context.prefill_s(candidate) * (1 + stalled)
