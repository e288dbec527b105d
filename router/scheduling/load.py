"""Measures of how busy ranks are."""

from collections.abc import Sequence

from kvrouter.router.config.worker_spec import Role
from kvrouter.router.scheduling.candidates import Candidate, SchedulingContext
from kvrouter.router.scheduling.speed import SpeedModel
from kvrouter.router.workers.worker import Rank

# Running replies need the rest of the KV cache to grow into, or the engine preempts some.
_FULL_KV_SHARE = 0.95
# An unsplit rank needs the rest of its time for decoding.
_UNSPLIT_PREFILL_SHARE = 0.5
# Utilisation is computed for every request, so a large fleet is only sampled.
_SAMPLED_RANKS = 32
# A second that is spread over a reply's tokens counts as this share of one before the first token.
GAP_WEIGHT = 0.25
MAX_DECODE_SLOWDOWN = 4
"""A reply may take this many times as long as it would alone."""
# A reply that has run for this many times the usual length may go on for any time, so nothing waits for it.
_MAX_DRAIN_REPLIES = 2


def utilisation(ranks: Sequence[Rank], now: float) -> float:
    """The share of the ranks' prefill capacity that recent requests have used, from 0 to 1."""
    sample, busy = ranks[:: len(ranks) // _SAMPLED_RANKS + 1], 0.0
    for rank in sample:
        backlog = rank.state.load.backlog
        share = 1 if rank.worker.spec.role is Role.PREFILL else _UNSPLIT_PREFILL_SHARE
        busy += backlog.recent_work(now) / (share * backlog.horizon_s)
    return min(1.0, busy / (len(sample) or 1))


def crowding_s(rank: Rank, speed: SpeedModel) -> float:
    """The price of decoding one more reply here. It slows the others by about as much as they slow it."""
    return 2 * speed.reply_tokens.value * (speed.step_on_s(rank) - speed.decode_step_s(0, 0))


def interference_s(rank: Rank, prefill_s: float, speed: SpeedModel) -> float:
    """The price of serving a request whole: its prefill stalls the rank's replies, and it crowds them."""
    return GAP_WEIGHT * (prefill_s * rank.state.load.ledger.requests + crowding_s(rank, speed))


def decode_drain_s(candidate: Candidate, context: SchedulingContext) -> float:
    """How long a long prefill should wait for an unsplit rank's replies to finish. 0 if it need not."""
    state, speed = candidate.rank.state, context.stats.speed
    tokens, prefill_s = speed.reply_tokens.value, candidate.prefill_s(speed)
    alone_s = tokens * speed.decode_step_s(0, 0)
    if not state.load.ledger.requests or prefill_s < alone_s:
        return 0.0
    # The more the replies already slow each other, the shorter the stall that they can bear.
    reply_s = tokens * speed.step_on_s(candidate.rank)
    if reply_s + prefill_s < MAX_DECODE_SLOWDOWN * alone_s:
        return 0.0
    return reply_s if context.now < state.load.backlog.free_at + _MAX_DRAIN_REPLIES * reply_s else 0.0


def has_kv_room(candidate: Candidate) -> bool:
    """Whether the prompt fits beside the rank's running requests. Blocks shared with them take no room."""
    state = candidate.rank.state
    if not state.index.capacity_tokens:
        return True
    size = state.index.block_size
    needed = -(-candidate.prompt.length // size) * size
    room = _FULL_KV_SHARE * state.index.capacity_tokens - state.load.active_blocks * size
    return needed <= room or needed - state.load.tokens_in_use(candidate.prompt) <= room
