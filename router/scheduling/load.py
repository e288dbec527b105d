"""Measures of how busy ranks are."""

from collections.abc import Sequence

from kvrouter.router.config.worker_spec import Role
from kvrouter.router.scheduling.candidates import Candidate, SchedulingContext
from kvrouter.router.scheduling.speed import CONTEXT_TOKEN_S, STEP_S, TOKEN_S
from kvrouter.router.workers.worker import Rank
from kvrouter.state.rank import RankState

REQUEST_TOKENS = 2300
"""One more request in a decode step takes as long as so many more tokens of context."""
_FULL_KV_SHARE = 0.95
# An unsplit rank needs the rest of its time for decoding.
_UNSPLIT_PREFILL_SHARE = 0.5
_SAMPLED_RANKS = 32
_REPLY_STEPS = 100
_BEARABLE_STALL_STEPS = 3
_AWAITED_REPLY_LENGTHS = 2


def utilisation(ranks: Sequence[Rank], now: float) -> float:
    """The share of their time for prefill that they have lately used."""
    sample, busy = ranks[:: len(ranks) // _SAMPLED_RANKS + 1], 0.0
    for rank in sample:
        backlog = rank.state.load.backlog
        share = 1 if rank.worker.spec.role is Role.PREFILL else _UNSPLIT_PREFILL_SHARE
        busy += backlog.recent_work(now) / (share * backlog.horizon_s)
    return min(1.0, busy / max(1, len(sample)))


def decode_step_s(state: RankState) -> float:
    """One step of the reference model over the rank's requests."""
    return STEP_S + CONTEXT_TOKEN_S * state.load.ledger.prompt_tokens + TOKEN_S * state.load.ledger.requests


def decoding_s(state: RankState) -> float:
    """What the rank's requests would add to a typical reply, on the reference model."""
    return _REPLY_STEPS * (decode_step_s(state) - STEP_S)


def replies_to_await_s(candidate: Candidate, context: SchedulingContext) -> float:
    """How long an unsplit rank needs to finish its replies, if this prefill would stall them unbearably."""
    state, speed = candidate.rank.state, context.stats.speed
    tokens = speed.reply_tokens.value
    if not state.load.ledger.requests or candidate.reference_s < _BEARABLE_STALL_STEPS * STEP_S * tokens:
        return 0.0
    reply_s = tokens * speed.scale_of(candidate.rank) * decode_step_s(state)
    # A reply that has outlasted the usual length by far may go on for any time.
    return reply_s if context.now < state.load.backlog.free_at + _AWAITED_REPLY_LENGTHS * reply_s else 0.0


def decode_tokens(rank: Rank) -> float:
    state = rank.state
    return state.load.active_blocks * state.index.block_size + REQUEST_TOKENS * state.load.ledger.requests


def has_room(candidate: Candidate) -> bool:
    state = candidate.rank.state
    if not state.index.capacity_tokens:
        return True
    size = state.index.block_size
    query = -(-candidate.prompt.length // size) * size
    room = _FULL_KV_SHARE * state.index.capacity_tokens - state.load.active_blocks * size
    return query <= room or query - state.load.tokens_in_use(candidate.prompt) <= room
