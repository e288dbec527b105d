"""Whether a decode rank should serve a request alone, which saves the transfer and a second prefill."""

from collections.abc import Collection, Sequence

from kvrouter.router.scheduling.candidates import Candidate, SchedulingContext
from kvrouter.router.scheduling.load import has_kv_room
from kvrouter.router.workers.worker import Rank

_STALL = 1.0
_WORK = 0.0


def cheaper_alone(
    prefill: Candidate,
    decode: Candidate,
    others: Sequence[Candidate],
    standalone: Collection[Rank],
    context: SchedulingContext,
) -> Candidate | None:
    """The decode candidate that beats the split between `prefill` and `decode`, if one does.

    Both prices are the seconds that all requests lose: this one, and the streams that its prefill stalls.
    """
    speed, now = context.stats.speed, context.now
    ahead_s = prefill.rank.state.load.backlog.wait(now) + context.held_ahead_s.get(prefill.rank, 0.0)
    split_s = ahead_s + context.prefill_s(prefill) + speed.transfer_s(decode.prompt.length - decode.credit)
    # Prefill workers exist to compute new prompts, so those go to decode only to save the target.
    would_be_late = context.waited_s + split_s > context.ttft_target_s
    split_s += _WORK * context.utilisation**2 * context.prefill_s(prefill)
    best = None
    for each in (decode, max(others, key=lambda each: each.credit)):
        if (each.credit or would_be_late) and each.rank in standalone:
            load = each.rank.state.load
            alone_s = load.backlog.wait(now) + context.prefill_s(each) * (
                1 + _STALL * max(1, load.ledger.requests)
            )
            alone_s += context.evicts_s.get(each.rank, 0.0) - context.evicts_s.get(decode.rank, 0.0)
            slower_step_s = context.decode_step_s(each.rank) - context.decode_step_s(decode.rank)
            alone_s += speed.reply_tokens.value * slower_step_s
            if alone_s < split_s and (each is decode or has_kv_room(each)):
                best, split_s = each, alone_s
    return best
