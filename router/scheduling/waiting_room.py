"""Holds the requests whose contexts do not fit in a thrashing fleet's caches, until their turn comes."""

import math
from collections.abc import Callable, Generator, Hashable, Iterator
from dataclasses import dataclass
from enum import StrEnum, auto

from kvrouter.router.errors import ApiError
from kvrouter.router.scheduling.booking import RequestShape
from kvrouter.router.scheduling.candidates import Candidate
from kvrouter.router.scheduling.conversations.due_times import Contention, Waiter
from kvrouter.router.scheduling.conversations.residency import SHORT_SHARE, Recognised, Residency
from kvrouter.router.scheduling.conversations.rotation import Plan, plan_rotation
from kvrouter.router.scheduling.conversations.table import Conversation
from kvrouter.router.scheduling.conversations.tenant_use import TenantUse
from kvrouter.router.scheduling.queue import HeldRequest
from kvrouter.router.scheduling.shares import Bill
from kvrouter.router.scheduling.speed import SpeedModel
from kvrouter.router.workers.model_pool import ModelPool
from kvrouter.router.workers.worker import Rank
from kvrouter.state.load.waiting_list import Claim, WaitingList

# Once residents are evicted, conversations take turns if they want this share of the caches. Below it, other
# traffic is evicting them.
_CONTENDED_SHARE = 0.6
# Above this share, thrashing would begin again if conversations were no longer kept in their places.
_STILL_CONTENDED_SHARE = 0.9
# Booking a request takes about as long as reading this many contexts.
_BOOKING_READS = 32
_MAX_POOLS = 256
_MAX_PRIORITY = 2**62  # It must fit in a message to the other replicas.

LikelyHolders = Callable[[RequestShape, ModelPool, SpeedModel, float], Iterator[Rank]]


class WaitReason(StrEnum):
    NO_ROOM = auto()
    SLICE_OVER = auto()


class WaitOutcome(StrEnum):
    """How a wait for room ended."""

    ROOM_MADE = auto()
    CLIENT_LEFT = auto()
    SHED = auto()
    # With these, the request goes on although it may evict a resident.
    DUE = auto()
    CONTENTION_OVER = auto()
    FLEET_CHANGED = auto()
    QUEUE_FULL = auto()


LetGo = Callable[[HeldRequest, WaitOutcome], None]


@dataclass(slots=True)
class Pass:
    """The request need not wait."""

    conversation: Conversation | None = None
    home: Rank | None = None
    """The rank that has its context, if it must go there."""


@dataclass(slots=True)
class Seat:
    """The request must wait."""

    recognised: Recognised
    waiter: Waiter
    reason: WaitReason

    @property
    def conversation(self) -> Conversation:
        return self.recognised.conversation


class WaitingRoom:
    def __init__(self, residency: Residency, shared: WaitingList, likely_holders: LikelyHolders) -> None:
        self.residency = residency
        self.seats: dict[HeldRequest, Seat] = {}
        self.plan = Plan()
        self.contention: Contention | None = None
        """None unless the model's conversations evict each other, or would if none waited."""
        self.waiters: list[Waiter] = []
        """On all replicas, as of the last plan."""
        self._tenant_use = TenantUse()
        self._shared = shared
        self._likely_holders = likely_holders
        self._ranks_by_pool: dict[Hashable, tuple[ModelPool, dict[Rank, None]]] = {}
        """The pool is kept so that its id is not reused."""

    def assess(self, shape: RequestShape, pool: ModelPool, now: float) -> Pass | Seat:
        """Changes nothing."""
        if not (self.contention and (found := self.residency.recognise(shape.prompts, shape.session))):
            return Pass()
        conversation, length, short = found.conversation, found.prompt.length, self.contention.short_tokens
        if length < short:
            return Pass(conversation)
        ranks, working_sets = self._ranks_for(shape, pool), self.residency.working_sets
        since = conversation.waiting_since
        since = since if since is not None and now - since < self._longest_s else None
        is_leaving = conversation in self.plan.leaving
        has_turn = not is_leaving and since is None
        # Many clients' requests on one long prefix look like a conversation that never grows or rests.
        is_established = conversation.turns and not conversation.running
        if (
            has_turn
            and is_established
            and conversation.rank in ranks
            and conversation.rank in working_sets
            and not conversation.was_evicted
            and working_sets[conversation.rank].unused_tokens > length - short
        ):
            return Pass(conversation, conversation.rank)
        cached = {
            rank: Candidate(rank, shape.prompts[rank.worker.facts.kind]).cached_tokens
            for rank in self._likely_holders(shape, pool, self.residency.speed, now)
            if rank in ranks and rank in working_sets
        }
        if not cached:
            return Pass(conversation)
        holder, common = max(cached, key=cached.__getitem__), min(cached.values())
        # The requests ahead of it in the engine would evict what does not fit beside them.
        kept = max(common, min(cached[holder], working_sets[holder].unused_tokens))
        if length - (cached[holder] if conversation.running else kept if has_turn else 0) < short:
            return Pass(conversation, None if conversation.running or length - common < short else holder)
        # What is left of its own context will soon be evicted, so only a common prefix can be counted on.
        common = min(common, int(short))
        prefill_s = self.residency.speed.prefill_s(common, length - common)
        priority = max(-_MAX_PRIORITY, min(int(shape.priority), _MAX_PRIORITY))
        is_returning = bool(conversation.turns) or 0 < conversation.length < length
        tenant = shape.bill.tenant if shape.bill else None
        waiter = Waiter(length - common, prefill_s, since or now, priority, ranks, is_returning, tenant)
        return Seat(found, waiter, WaitReason.SLICE_OVER if is_leaving else WaitReason.NO_ROOM)

    def charge(self, bill: Bill, conversation: Conversation, length: int) -> None:
        """Counts a turn's likely GPU time towards its tenant's use.

        Computing a context again is left out, or the tenant that once made room would have to for ever.
        """
        speed, known = self.residency.speed, min(conversation.length, length)
        conversation.tenant, prefill_s = bill.tenant, speed.prefill_s(known, length - known)
        decode_s = speed.reply_tokens.value * (speed.decode_step_s(1, length) - speed.decode_step_s(0, 0))
        self._tenant_use.charge(bill.tenant, (prefill_s + decode_s) / bill.weight)

    def seat(self, request: HeldRequest, seat: Seat) -> None:
        conversation, prompt, keys = seat.recognised
        if not conversation.anchors:
            self.residency.table.remember(conversation, keys, prompt.length, request.shape.session)
        seat.waiter = self._waiter_with_same_context(seat) or seat.waiter
        self._set_waiting(conversation, prompt.length, seat.waiter.since, request.arrived_at)
        self.seats[request] = seat

    def plan_again(self, patience_s: float, let_go: LetGo, now: float) -> Iterator[int]:
        """Lets go of the requests whose wait is over. Those admitted have their `home` set.

        It yields the number of contexts that it has just read. Requests may come and go while it is paused.
        """
        yield from self.residency.refresh(now)
        waiters = []
        for claim in list(self._shared.of_others(self.residency.model)):
            if waiter := self._waiter_of(claim, now):
                waiters.append(waiter)
            yield 1
        self.waiters = [*waiters, *self._own_waiters()]
        self.contention = contention = yield from self._contention(now)
        if contention:
            self.plan = yield from plan_rotation(self.residency.working_sets, self.waiters, contention, now)
        else:
            self.plan, self._tenant_use = Plan(), TenantUse()
        for request in list(self.seats):
            is_late = now > request.arrived_at + patience_s
            if (seat := self.seats.get(request)) and (outcome := self._way_out(seat.waiter, is_late, now)):
                request.shape.home = self.plan.admitted.get(seat.waiter)
                del self.seats[request]
                let_go(request, outcome)
                yield _BOOKING_READS
            yield 1
        self._shared.publish(self.residency.model, list(map(self._claim, self._own_waiters().values())))
        yield len(self.seats)

    def follow_fleet(self) -> None:
        self._ranks_by_pool.clear()
        for request, seat in self.seats.items():
            try:
                seat.waiter.ranks = self._ranks_for(request.shape, request.find_pool())
            except ApiError:
                seat.waiter.ranks = ()

    @property
    def _longest_s(self) -> float:
        """No request waits this long, so a place in the line that is older has been given up."""
        return 2 * max(self.plan.wait_s, self.contention.max_wait_s) if self.contention else math.inf

    def _way_out(self, waiter: Waiter, is_late: bool, now: float) -> WaitOutcome | None:
        if waiter in self.plan.admitted:
            return WaitOutcome.ROOM_MADE if now < waiter.due_at else WaitOutcome.DUE
        if not any(map(self.residency.working_sets.__contains__, waiter.ranks)):
            return WaitOutcome.FLEET_CHANGED
        if not self.contention:
            return WaitOutcome.CONTENTION_OVER
        # The plan may have given its rank to a request that another replica does not send.
        if now > waiter.due_at + self.contention.ttft_target_s:
            return WaitOutcome.DUE
        return WaitOutcome.SHED if is_late else None

    def _waiter_with_same_context(self, seat: Seat) -> Waiter | None:
        """One whose prompt has all of this one's but a short part, as with questions about one document."""
        _, prompt, keys = seat.recognised
        short = self.contention.short_tokens if self.contention else 0
        depth = int((len(keys) - 1) * max(0.0, 1 - short / prompt.length))
        for other in self.seats.values():
            if len(theirs := other.recognised.keys) > depth and theirs[depth] == keys[depth]:
                return other.waiter if other.waiter.ranks is seat.waiter.ranks else None
        return None

    def _set_waiting(self, conversation: Conversation, length: int, since: float, now: float) -> None:
        self.residency.note_return(conversation, length, now, now)
        conversation.waiting_since, conversation.protected_until = since, -math.inf

    def _own_waiters(self) -> dict[Waiter, Seat]:
        return {seat.waiter: seat for seat in self.seats.values()}

    def _claim(self, seat: Seat) -> Claim:
        model, anchor, each = self.residency.model, seat.conversation.anchors[0], seat.waiter
        return Claim(model, anchor, each.tokens, each.prefill_s, each.priority, each.since, each.is_returning)

    def _waiter_of(self, claim: Claim, now: float) -> Waiter | None:
        """Another replica's, unless it no longer waits."""
        conversation = self.residency.table.at(claim.anchor)
        # Its booking can overtake the new list.
        is_booked = conversation and conversation.running and conversation.resident_since > claim.since
        if is_booked or claim.since < now - self._longest_s:
            return None
        if conversation:
            self._set_waiting(conversation, conversation.length + claim.is_returning, claim.since, now)
        ranks, tenant = self.residency.working_sets, conversation.tenant if conversation else None
        return Waiter(
            claim.tokens, claim.prefill_s, claim.since, claim.priority, ranks, claim.is_returning, tenant
        )

    def _contention(self, now: float) -> Generator[int, None, Contention | None]:
        residency, stakes = self.residency, self.residency.stakes
        if stakes.are_low or not (self.contention or self.waiters or stakes.are_high):
            return None
        sizes = [each.tokens for each in self.waiters if each.is_returning]
        is_thrashing = bool(sizes) or now < residency.thrashes_until
        capacity = sum([residency.working_sets[rank].capacity for rank in residency.homes.usual])
        share = _CONTENDED_SHARE if is_thrashing else _STILL_CONTENDED_SHARE if self.contention else 1
        if not sizes and sum([each.tokens for each in residency.working_sets.values()]) <= share * capacity:
            return None
        for working_set in residency.working_sets.values():
            sizes += map(
                working_set.tokens_of, filter(residency.is_expected_back, working_set.residents(now))
            )
            yield 1 + len(working_set.contexts) // 2
        if not 0 < share * capacity < sum(sizes):
            return None
        # Weighted by size, so that many small conversations do not hide the large ones.
        typical = sum([size * size for size in sizes]) / sum(sizes)
        ranks = residency.homes.prefill_ranks
        thrashing_s = sum(sizes) / typical * residency.speed.prefill_s(0, typical) / ranks
        # A change of residents takes a whole wait to show in the tenants' use.
        standings = self._tenant_use.standings(self._longest_s, now)
        return Contention(SHORT_SHARE * typical, ranks, thrashing_s, residency.ttft_target_s, standings)

    def _ranks_for(self, shape: RequestShape, pool: ModelPool) -> dict[Rank, None]:
        key = id(pool), shape.can_split, *shape.prompts
        if key not in self._ranks_by_pool:
            if len(self._ranks_by_pool) >= _MAX_POOLS:
                self._ranks_by_pool.clear()
            ranks = pool.unsplit + pool.standalone + (pool.prefill if shape.can_split else [])
            usable = dict.fromkeys(rank for rank in ranks if rank.worker.facts.kind in shape.prompts)
            self._ranks_by_pool[key] = pool, usable
        return self._ranks_by_pool[key][1]
