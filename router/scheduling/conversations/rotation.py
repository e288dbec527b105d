"""Plans which waiting conversations are admitted, to which ranks, and whose slices end to make room.

A plan is made afresh from the working sets and the waiting list. Replicas see the same of both, so they come
to the same plan, and each carries out the part that concerns its own requests.
"""

import math
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import cycle, repeat
from operator import attrgetter, itemgetter

from kvrouter.router.scheduling.conversations.due_times import MARGIN, Contention, Waiter, line_up
from kvrouter.router.scheduling.conversations.table import Conversation
from kvrouter.router.scheduling.conversations.working_set import WorkingSet
from kvrouter.router.workers.worker import Rank

# Slices end when a working set passes the first share of its cache. Admission stops at the second, which
# leaves room to grow.
_FULL = 0.98
_ADMIT_UP_TO = 0.95
# Whose slice ends: mostly the smallest's, since it is the cheapest to compute again. Among those of about one
# size, the longest slice. Idle time counts for more, because the engine evicts an idle context sooner.
_SIZE_EXPONENT = 8
_IDLE_WEIGHT = 5.0
# So that small conversations get on too, those that have had fewer turns than this are spared if possible.
_LEAST_TURNS = 2
# These bound the time that a plan takes.
_MAX_PLANNED_PER_RANK = 16
_SHORTLIST = 4

Seniority = tuple[float, bool, float]
"""The greatest leaves first: by its tenant's standing, whether it has had its turns, and its slice."""


@dataclass(slots=True)
class Plan:
    admitted: dict[Waiter, Rank] = field(default_factory=dict)
    leaving: set[Conversation] = field(default_factory=set)
    """Residents whose slice is over. Their next request waits."""
    wait_s: float = 0.0
    """The longest that a request should wait, as things stand."""


class _RankPlan:
    """One rank while a plan is made."""

    def __init__(self, working_set: WorkingSet, now: float) -> None:
        self.working_set = working_set
        self.residents = working_set.residents(now)
        self.waiters: list[Waiter] = []
        """Those that it will take, in order."""
        self.backlog_ends_at = self.free_at = now + working_set.rank.state.load.backlog.wait(now)
        gone = [each for each in working_set.contexts if each.keep_s and not working_set.keeps(each, now)]
        self._tokens = working_set.tokens - sum(map(working_set.tokens_of, gone))
        """The working set once those who have left have aged out, and the waiters have come."""
        self._by_turn: list[tuple[Seniority, Conversation, int]] = []
        """The residents that may have to leave, with their tokens. The last goes first."""

    def line_up(self, contention: Contention, now: float) -> None:
        for each in self.residents:
            if each.turns and each.length >= contention.short_tokens:
                slice_s, idle_s = now - each.resident_since, now - (each.idle_since or now)
                seniority = (
                    contention.standings.get(each.tenant, 1.0),
                    each.turns_in_slice >= _LEAST_TURNS,
                    (slice_s + _IDLE_WEIGHT * idle_s) / math.pow(each.length, _SIZE_EXPONENT),
                )
                self._by_turn.append((seniority, each, self.working_set.tokens_of(each)))
        self._by_turn.sort(key=itemgetter(0))

    @property
    def seniority(self) -> Seniority:
        return self._by_turn[-1][0] if self._by_turn else (-math.inf, False, 0.0)

    @property
    def spare(self) -> float:
        return _ADMIT_UP_TO * self.working_set.capacity - self._tokens

    def has_room_for(self, waiter: Waiter) -> bool:
        return self.spare >= waiter.tokens or not (self.residents or self.waiters)

    def shrink_to(self, share: float, leaving: set[Conversation]) -> None:
        while self._by_turn and self._tokens > share * self.working_set.capacity:
            _, resident, tokens = self._by_turn.pop()
            leaving.add(resident)
            self._tokens -= tokens

    def take(self, waiter: Waiter, leaving: set[Conversation]) -> None:
        self.waiters.append(waiter)
        self.free_at += waiter.prefill_s
        self._tokens += waiter.tokens
        self.shrink_to(_ADMIT_UP_TO, leaving)

    def must_begin(self, slack_s: float, now: float) -> bool:
        """Whether one of its waiters would be late if the first were not admitted now.

        Only the limit, `slack_s` after the due times, is worth joining a backlog early for.
        """
        begin_by = math.inf
        for waiter in reversed(self.waiters):
            begin_by = min(waiter.due_at, begin_by - waiter.prefill_s)
        return max(now, self.backlog_ends_at - slack_s) >= begin_by

    def can_begin(self, leaving: set[Conversation], now: float) -> bool:
        """Whether the first waiter would evict no resident."""
        working_set = self.working_set
        in_use = working_set.tokens_without(leaving, now)
        fits = not in_use or in_use + self.waiters[0].tokens <= _FULL * working_set.capacity
        return fits and not working_set.is_swapping


def plan_rotation(
    working_sets: Mapping[Rank, WorkingSet], waiters: list[Waiter], contention: Contention, now: float
) -> Generator[int, None, Plan]:
    """Yields the number of contexts that it has just read, so that the caller can pause it."""
    line, wait_s = line_up(waiters, contention)
    yield len(line)
    plan, ranks = Plan(wait_s=wait_s), {}
    for working_set in working_sets.values():
        rank = ranks[working_set.rank] = _RankPlan(working_set, now)
        rank.line_up(contention, now)
        rank.shrink_to(_FULL, plan.leaving)
        yield 1 + len(working_set.contexts)
    yield from _assign(line, ranks, plan.leaving, now)

    # One rank is kept free of long prefills for as long as can be, for the sake of short requests.
    swaps_left = max(1, contention.prefill_ranks - 1) - sum(
        each.is_swapping for each in working_sets.values()
    )
    slack_s = max(0.0, contention.max_wait_s - plan.wait_s)
    taking = [each for each in ranks.values() if each.waiters]
    for rank in sorted(taking, key=lambda each: each.waiters[0].due_at):
        if rank.must_begin(slack_s, now) or (swaps_left > 0 and rank.can_begin(plan.leaving, now)):
            plan.admitted[rank.waiters[0]] = rank.working_set.rank
            swaps_left -= 1
        yield len(rank.waiters)
    return plan


def _assign(
    line: list[Waiter], ranks: dict[Rank, _RankPlan], leaving: set[Conversation], now: float
) -> Iterator[int]:
    """Gives each waiter a rank, in order. One that gets none holds up only those that could use its ranks."""
    # A context takes about the longest pause to age out, so making room begins that far ahead.
    lead_s = max([each.keep_s for rank in ranks.values() for each in rank.residents], default=0.0) / MARGIN
    choices: dict[int, Iterator[list[_RankPlan]] | None] = {}
    blocked: set[_RankPlan] = set()
    for waiter in line[: _MAX_PLANNED_PER_RANK * len(ranks)]:
        if (group := id(waiter.ranks)) not in choices:
            choices[group] = _shortlists([ranks[each] for each in waiter.ranks if each in ranks])
        if not (shortlists := choices[group]):
            continue
        yield _SHORTLIST
        usable = [each for each in next(shortlists) if each not in blocked]
        if usable and (chosen := _rank_for(waiter, usable, now >= waiter.due_at - lead_s)):
            chosen.take(waiter, leaving)
        else:
            choices[group] = None
            blocked.update(ranks[each] for each in waiter.ranks if each in ranks)


def _shortlists(ranks: list[_RankPlan]) -> Iterator[list[_RankPlan]]:
    """For each waiter in turn. In a large fleet, the next few by spare room and the next few by seniority."""
    if len(ranks) <= 2 * _SHORTLIST:
        yield from repeat(ranks)
    orders = (
        sorted(ranks, key=lambda each: -each.spare),
        sorted(ranks, key=attrgetter("seniority"), reverse=True),
    )
    for start in cycle(range(len(ranks) - _SHORTLIST + 1)):
        yield [each for order in orders for each in order[start : start + _SHORTLIST]]


def _rank_for(waiter: Waiter, ranks: list[_RankPlan], is_urgent: bool) -> _RankPlan | None:
    """One with room to spare or, if the waiter is soon due, one on which a slice should end."""
    ranks = [each for each in ranks if each.free_at <= waiter.due_at] or [
        min(ranks, key=attrgetter("free_at"))
    ]
    if fitting := [each for each in ranks if each.has_room_for(waiter)]:
        return max(fitting, key=lambda each: (-len(each.waiters), each.spare))
    return max(ranks, key=lambda each: (-len(each.waiters), each.seniority)) if is_urgent else None
