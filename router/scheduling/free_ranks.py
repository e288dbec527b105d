"""When a rank can be sent its next prefill."""

import math

from kvrouter.router.scheduling.candidates import Candidate, SchedulingContext
from kvrouter.router.scheduling.load import decode_drain_s
from kvrouter.router.workers.worker import Rank
from kvrouter.state.load.backlog import BATCH_TOKENS

# Replicas take turns at a rank by this margin, which is longer than a booking takes to reach the others.
_REPLICA_STAGGER_S = 0.010
# Prompts up to this long gain more from sharing an engine step than from being reordered.
_SHORT_PROMPT_TOKENS = 2048
# A long prefill waits for an unsplit rank's replies to finish only while it can still meet the target.
_MAX_DRAIN_WAIT_TARGETS = 0.85


def can_send_now(candidate: Candidate, context: SchedulingContext) -> bool:
    """Whether the rank is about to be free, or would batch this prompt with the work that it has."""
    rank = candidate.rank
    if rank in context.held_ahead_s:  # An earlier request has reserved it.
        return False
    if candidate.is_whole and decode_drain_s(candidate, context):
        ttft_s = context.waited_s + context.prefill_s(candidate)
        if ttft_s < _MAX_DRAIN_WAIT_TARGETS * context.ttft_target_s:
            return False
    missing = candidate.prompt.length - candidate.cached_tokens
    if missing <= _SHORT_PROMPT_TOKENS and rank.state.load.backlog.pending_tokens + missing <= BATCH_TOKENS:
        return True
    return _next_send_at(rank, context) <= context.now


def reserve(candidate: Candidate, context: SchedulingContext) -> None:
    """Notes that a request waits for this rank, so that later requests in this pass count its prefill."""
    ahead_s, rank = context.held_ahead_s, candidate.rank
    ahead_s[rank] = ahead_s.get(rank, 0.0) + context.prefill_s(candidate)


class FreeRanks:
    """The ranks that could still be sent a request, during one dispatch pass."""

    def __init__(self, ranks: list[Rank], context: SchedulingContext) -> None:
        self._context = context
        self._send_at = {rank: _next_send_at(rank, context) for rank in ranks}
        self.free = {rank: None for rank, when in self._send_at.items() if when <= context.now}
        self.with_batch_room = {
            rank for rank in ranks if rank.state.load.backlog.pending_tokens < BATCH_TOKENS
        }

    @property
    def next_free_at(self) -> float:
        return min([when for when in self._send_at.values() if when > self._context.now], default=math.inf)

    def note_sent(self, rank: Rank) -> None:
        self._send_at[rank] = _next_send_at(rank, self._context)
        if self._send_at[rank] > self._context.now:
            self.free.pop(rank, None)

    def note_reserved(self, rank: Rank) -> None:
        self.free.pop(rank, None)
        self.with_batch_room.discard(rank)


def _next_send_at(rank: Rank, context: SchedulingContext) -> float:
    """One lead time before the rank's backlog should end, so that its GPU never idles."""
    backlog = rank.state.load.backlog
    if not backlog.prefills:
        return -math.inf
    if backlog.is_stalled(context.now):
        return math.inf
    # Each replica has its own queue. The one that has gone longest without sending to this rank goes first.
    head_start_s = _REPLICA_STAGGER_S * min(backlog.sent_by_others, context.replicas - 1)
    return backlog.free_at - context.stats.speed.lead_s - head_start_s
