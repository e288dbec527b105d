"""Plans which waiting conversations are admitted, to which ranks, and whose slices end to make room.

A plan is made afresh from the working sets and the waiting list. Replicas see the same of both, so they come
to the same plan, and each carries out the part that concerns its own requests.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from kvrouter.router.scheduling.conversations.table import Conversation
from kvrouter.router.scheduling.conversations.working_set import WorkingSet
from kvrouter.router.workers.worker import Rank

# Slices end when a working set passes the first share of its cache. Admission stops at the second, which
# leaves room to grow.
_FULL = 0.99
_ADMIT_UP_TO = 0.95
# Each admission computes a whole context. Waits are as long as it takes to keep that to this share of the
# fleet's prefill time.
_SWAP_SHARE = 0.1
# The limit on a wait is under the 300 s after which clients commonly give up, and shrinks with the target.
_MAX_WAIT_S = 285.0
_MAX_WAIT_TARGETS = _MAX_WAIT_S / 5
# Conversations that fall due together are spread out, so that their prefills take at most this share.
_PEAK_SWAP_SHARE = 0.7
# A context that has been idle for long is evicted soon, so its room is of use soon.
_IDLE_WEIGHT = 5.0
_POWER = 4
_LEAD = 0.5


@dataclass(eq=False, slots=True)
class Waiter:
    """A request that waits for room, on this replica or another."""

    tokens: int
    prefill_s: float
    since: float
    priority: int
    ranks: Collection[Rank]
    """Those that could take it."""
    rank: Rank | None = None
    """Set from its admission until it is booked."""
    due_at: float = 0.0
    """When it is admitted even if no room has been made."""


@dataclass(slots=True)
class Plan:
    admitted: list[tuple[Waiter, Rank]] = field(default_factory=list)
    leaving: set[Conversation] = field(default_factory=set)
    """Residents whose slice is over. Their next request waits."""
    slice_wait_s: float = 0.0
    """How long a request that begins to wait now should expect to."""


class _Room:
    """One rank while a plan is made."""

    def __init__(self, rank: Rank, working_set: WorkingSet, short_tokens: float, now: float) -> None:
        self.rank = rank
        self.working_set = working_set
        self.promised = 0
        self.residents = [each for each in working_set.residents(now) if each.length >= short_tokens]
        gone = [each for each in working_set.contexts if each.keep_s and not working_set.keeps(each, now)]
        self.kept = working_set.tokens - sum(map(working_set.tokens_of, gone))
        """The working set, once those who have left it have aged out."""
        self._now = now
        self.residents.sort(key=self.seniority)

    def seniority(self, resident: Conversation) -> float:
        idle_s = 0.0 if resident.idle_since is None else self._now - resident.idle_since
        return (self._now - resident.resident_since + _IDLE_WEIGHT * idle_s) / math.pow(
            resident.length, _POWER
        )

    def spare(self, share: float) -> float:
        return share * self.working_set.capacity - self.kept - self.promised

    def shrink(self, share: float, tokens: int, leaving: set[Conversation]) -> None:
        while self.residents and self.spare(share) < tokens:
            leaving.add(resident := self.residents.pop())
            self.kept -= self.working_set.tokens_of(resident)


def plan_rotation(
    working_sets: Mapping[Rank, WorkingSet],
    waiters: list[Waiter],
    short_tokens: float,
    prefill_ranks: int,
    ttft_target_s: float,
    now: float,
) -> Plan:
    rooms = {rank: _Room(rank, each, short_tokens, now) for rank, each in working_sets.items()}
    loading = {rank for rank, each in working_sets.items() if each.is_loading}
    for waiter in waiters:
        if waiter.rank in rooms:
            rooms[waiter.rank].promised += waiter.tokens
            loading.add(waiter.rank)
    line = sorted([each for each in waiters if not each.rank], key=lambda each: (-each.priority, each.since))
    plan = Plan(slice_wait_s=_set_due_times(line, prefill_ranks, ttft_target_s))
    keep_s = max([each.keep_s for room in rooms.values() for each in room.residents], default=0.0)
    for room in rooms.values():
        room.shrink(_FULL, 0, plan.leaving)

    for waiter in line:
        if not (usable := [rooms[rank] for rank in waiter.ranks if rank in rooms]):
            continue
        room = max(usable, key=lambda each: each.spare(_ADMIT_UP_TO))
        if room.spare(_ADMIT_UP_TO) < waiter.tokens and room.residents:
            if now < waiter.due_at - _LEAD * keep_s:
                break
            room = max(
                [each for each in usable if each.residents],
                key=lambda each: (each.rank not in loading, each.seniority(each.residents[-1])),
            )
            room.shrink(_ADMIT_UP_TO, waiter.tokens, plan.leaving)
        room.promised += waiter.tokens
        in_use = room.working_set.tokens_without(plan.leaving, now)
        fits = not in_use or in_use + room.promised <= _FULL * room.working_set.capacity
        # One rank is kept free of long prefills, for short requests.
        can_load = room.rank not in loading and len(loading) < max(1, prefill_ranks - 1)
        if now >= waiter.due_at or (fits and can_load):
            plan.admitted.append((waiter, room.rank))
            loading.add(room.rank)
    return plan


def _set_due_times(line: list[Waiter], prefill_ranks: int, ttft_target_s: float) -> float:
    """Returns the wait that they are given."""
    work_s = sum([each.prefill_s for each in line]) / prefill_ranks
    limit_s = max(min(_MAX_WAIT_S, _MAX_WAIT_TARGETS * ttft_target_s), work_s / _PEAK_SWAP_SHARE)
    wait_s, next_due_at = min(work_s / _SWAP_SHARE, limit_s), float("inf")
    for waiter in reversed(line):
        spacing_s = waiter.prefill_s / prefill_ranks / _PEAK_SWAP_SHARE
        own_wait_s = min(wait_s, limit_s - 2 * waiter.prefill_s)
        next_due_at = waiter.due_at = min(waiter.since + own_wait_s, next_due_at - spacing_s)
    return wait_s
