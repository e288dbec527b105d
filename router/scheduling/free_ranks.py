"""When a rank can take its next prefill."""

import math

from kvrouter.router.scheduling.candidates import Candidate, SchedulingContext
from kvrouter.router.scheduling.load import replies_to_await_s
from kvrouter.router.workers.worker import Rank
from kvrouter.state.load.backlog import BATCH_TOKENS

# Longer than a booking takes to reach another replica.
_TURN_S = 0.010
# Prompts up to this long gain more from sharing a step than from being put in order.
_SHORT_TOKENS = 2048
_PATIENT_TARGETS = 0.85


def opens_at(rank: Rank, context: SchedulingContext) -> float:
    backlog = rank.state.load.backlog
    if not backlog.prefills:
        return -math.inf
    if backlog.is_stalled(context.now):
        return math.inf
    # The replica that has gone longest without sending here goes first.
    turn_s = _TURN_S * min(backlog.sent_by_others, context.replicas - 1)
    return backlog.free_at - context.stats.speed.lead_s - turn_s


def can_take(candidate: Candidate, context: SchedulingContext) -> bool:
    """It is about to be free, or would batch this prompt with what it has. Earlier requests go first."""
    rank = candidate.rank
    if rank in context.held_ahead_s:
        return False
    if candidate.is_whole and replies_to_await_s(candidate, context):
        ttft_s = context.age_s + context.stats.speed.scale_of(rank) * candidate.reference_s
        if ttft_s < _PATIENT_TARGETS * context.ttft_target_s:
            return False
    missing = candidate.prompt.length - candidate.cached_tokens
    is_batched = missing <= _SHORT_TOKENS and rank.state.load.backlog.pending_tokens + missing <= BATCH_TOKENS
    return is_batched or opens_at(rank, context) <= context.now


def claim(candidate: Candidate, context: SchedulingContext) -> None:
    """A request will wait for this rank, so those behind it would wait that much longer."""
    ahead_s, rank = context.held_ahead_s, candidate.rank
    ahead_s[rank] = ahead_s.get(rank, 0.0) + context.stats.speed.scale_of(rank) * candidate.reference_s


class FreeRanks:
    """The ranks that could still take a request, during one walk of the queue."""

    def __init__(self, ranks: list[Rank], context: SchedulingContext) -> None:
        self._context = context
        self._opens_at = {rank: opens_at(rank, context) for rank in ranks}
        self.free = {rank: None for rank, when in self._opens_at.items() if when <= context.now}
        self.batching = {rank for rank in ranks if rank.state.load.backlog.pending_tokens < BATCH_TOKENS}

    @property
    def next_at(self) -> float:
        return min([when for when in self._opens_at.values() if when > self._context.now], default=math.inf)

    def note_sent(self, rank: Rank) -> None:
        self._opens_at[rank] = opens_at(rank, self._context)
        if self._opens_at[rank] > self._context.now:
            self.free.pop(rank, None)

    def note_claimed(self, rank: Rank) -> None:
        self.free.pop(rank, None)
        self.batching.discard(rank)
