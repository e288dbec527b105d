"""When a rank can be sent its next prefill."""

import math
from heapq import heappop, heappush
from itertools import count

from kvrouter.router.scheduling.candidates import Candidate, SchedulingContext
from kvrouter.router.scheduling.load import decode_drain_s
from kvrouter.router.scheduling.load_changes import SMALL_FLEET, LoadChanges
from kvrouter.router.scheduling.speed import PREFILL_DEADLINE_TARGETS
from kvrouter.router.workers.rank_list import RankList
from kvrouter.router.workers.worker import Rank
from kvrouter.state.load.backlog import BATCH_TOKENS

# Prompts up to this long gain more from sharing an engine step than from being reordered.
_SHORT_PROMPT_TOKENS = 2048


def can_send_now(candidate: Candidate, context: SchedulingContext) -> bool:
    """Whether the rank is about to be free, or would batch this prompt with the work that it has."""
    rank = candidate.rank
    if rank in context.held_ahead_s:  # An earlier request has reserved it.
        return False
    if candidate.is_whole and decode_drain_s(candidate, context):
        # It waits for the rank's replies to finish only while it can still meet the target.
        ttft_s = context.waited_s + context.prefill_s(candidate)
        if ttft_s < PREFILL_DEADLINE_TARGETS * context.ttft_target_s:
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
    """The ranks that could still be sent a request, during a dispatch pass.

    In a large fleet, a pass looks only at the ranks that have changed or come due since the last one.
    """

    def __init__(self, ranks: list[Rank], changes: LoadChanges, context: SchedulingContext) -> None:
        self.ranks = RankList(ranks)
        self.free: dict[Rank, None] = {}
        self.with_batch_room: set[Rank] = set()
        self._context = context
        self._changes = changes
        self._seen_changes = changes.count
        self._unsure = list(ranks)
        self._busy: list[tuple[float, int, Rank]] = []
        """A heap by the time of the next send, before the lead is taken off. Some entries are outdated."""
        self._entry_of: dict[Rank, int] = {}
        self._entries = count()
        if len(ranks) > SMALL_FLEET:
            changes.follow(ranks)

    def begin_pass(self, context: SchedulingContext) -> None:
        self._context = context
        if len(self.ranks) <= SMALL_FLEET:
            self.free, self._busy, self._unsure = {}, [], list(self.ranks)
        else:
            self._unsure += self._changes.since(self._seen_changes)
            self._seen_changes = self._changes.count
        while (rank := self._next_busy()) and not context.now < _next_send_at(rank, context) < math.inf:
            self._unsure.append(heappop(self._busy)[2])
        for rank in filter(self.ranks.__contains__, dict.fromkeys(self._unsure)):
            self._place(rank)
            if rank.state.load.backlog.pending_tokens < BATCH_TOKENS:
                self.with_batch_room.add(rank)
            else:
                self.with_batch_room.discard(rank)
        self._unsure = []
        self._drop_stalled()

    @property
    def next_free_at(self) -> float:
        while rank := self._next_busy():
            if (send_at := _next_send_at(rank, self._context)) < math.inf:
                return max(send_at, self._context.now)
            heappop(self._busy)
        return math.inf

    def note_sent(self, rank: Rank) -> None:
        if _next_send_at(rank, self._context) > self._context.now:
            self._place(rank)
            self._drop_stalled()

    def note_reserved(self, rank: Rank) -> None:
        if rank in self.free:
            self._place(rank)  # If the lead has shrunk, it is not free yet, and needs a time to look again.
            self.free.pop(rank, None)
        self.with_batch_room.discard(rank)
        self._unsure.append(rank)
        self._drop_stalled()

    def _place(self, rank: Rank) -> None:
        context = self._context
        send_at, self._entry_of[rank] = _next_send_at(rank, context), next(self._entries)
        if send_at <= context.now:
            self.free[rank] = None
            return
        self.free.pop(rank, None)
        if send_at < math.inf:
            heappush(self._busy, (send_at + context.stats.speed.lead_s, self._entry_of[rank], rank))

    def _next_busy(self) -> Rank | None:
        while self._busy and self._entry_of[self._busy[0][2]] != self._busy[0][1]:
            heappop(self._busy)
        return self._busy[0][2] if self._busy else None

    def _drop_stalled(self) -> None:
        """A rank that was about to be free can stall with no change. So the first of `free` is checked."""
        while self.free and _next_send_at(rank := next(iter(self.free)), self._context) > self._context.now:
            self._place(rank)


def _next_send_at(rank: Rank, context: SchedulingContext) -> float:
    """One lead time before the rank's backlog should end, so that its GPU never idles."""
    backlog = rank.state.load.backlog
    if not backlog.prefills:
        return -math.inf
    if backlog.is_stalled(context.now):
        return math.inf
    return backlog.free_at - context.stats.speed.lead_s
