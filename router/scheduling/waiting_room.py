"""Holds the requests whose contexts do not fit in a thrashing fleet's caches, until their turn comes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum, auto

from kvrouter.router.errors import ApiError
from kvrouter.router.scheduling.booking import RequestShape
from kvrouter.router.scheduling.candidates import Candidate
from kvrouter.router.scheduling.conversations.due_times import Contention, Waiter
from kvrouter.router.scheduling.conversations.residency import Recognised, Residency
from kvrouter.router.scheduling.conversations.rotation import Plan, plan_rotation
from kvrouter.router.scheduling.conversations.table import Conversation
from kvrouter.router.scheduling.queue import HeldRequest
from kvrouter.router.workers.model_pool import ModelPool
from kvrouter.router.workers.worker import Rank
from kvrouter.state.load.waiting_list import Claim, WaitingList

# Nothing waits unless conversations want this share of the caches. Below it, other traffic is evicting them.
_CONTENDED_SHARE = 0.6
# Above this share, thrashing would begin again if conversations were no longer kept in their places.
_STILL_CONTENDED_SHARE = 0.9
# A request is short, and never waits, if it adds less than this share of a typical conversation.
_SHORT_SHARE = 0.2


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


class WaitingRoom:
    def __init__(self, residency: Residency, shared: WaitingList) -> None:
        self.residency = residency
        self.seats: dict[HeldRequest, Seat] = {}
        self.plan = Plan()
        self.contention: Contention | None = None
        """None unless the model's conversations evict each other, or would if none waited."""
        self.waiters: list[Waiter] = []
        """On all replicas, as of the last plan."""
        self._shared = shared

    def assess(self, shape: RequestShape, pool: ModelPool, now: float) -> Pass | Seat:
        """Changes nothing."""
        if not (self.contention and (found := self.residency.recognise(shape.prompts, shape.session))):
            return Pass()
        conversation, length, short = found.conversation, found.prompt.length, self.contention.short_tokens
        if length < short or not (homes := self._homes(shape, pool)):
            return Pass(conversation)
        is_leaving = conversation in self.plan.leaving
        has_turn = not is_leaving and conversation.waiting_since is None
        if has_turn and conversation.rank in homes and not conversation.was_evicted:
            return Pass(conversation, conversation.rank)
        cached = {
            rank: Candidate(rank, shape.prompts[rank.worker.facts.kind]).cached_tokens for rank in homes
        }
        holder, common = max(cached, key=cached.__getitem__), min(cached.values())
        if has_turn and length - cached[holder] < short:
            return Pass(conversation, None if length - common < short else holder)
        # What is left of its own context will soon be evicted, so only a common prefix can be counted on.
        common = min(common, int(short))
        prefill_s = self.residency.speed.prefill_s(common, length - common)
        waiter = Waiter(length - common, prefill_s, conversation.waiting_since or now, shape.priority, homes)
        return Seat(found, waiter, WaitReason.SLICE_OVER if is_leaving else WaitReason.NO_ROOM)

    def seat(self, request: HeldRequest, seat: Seat) -> None:
        conversation, prompt, keys = seat.recognised
        if not conversation.anchors:
            self.residency.table.remember(conversation, keys, prompt.length, request.shape.session)
        self._set_waiting(conversation, prompt.length, seat.waiter.since, request.arrived_at)
        self.seats[request] = seat

    def advance(
        self, ttft_target_s: float, patience_s: float, now: float
    ) -> list[tuple[HeldRequest, WaitOutcome]]:
        """Plans again, and returns the requests whose wait is over. Those admitted have their `home` set."""
        working_sets = self.residency.working_sets
        self.residency.refresh(now)
        self.waiters = [*self._waiters_of_others(now), *(seat.waiter for seat in self.seats.values())]
        self.contention = contention = self._contention(ttft_target_s, now)
        self.plan = plan_rotation(working_sets, self.waiters, contention, now) if contention else Plan()
        leaving = []
        for request, seat in list(self.seats.items()):
            if outcome := self._way_out(seat.waiter, now > request.arrived_at + patience_s, now):
                request.shape.home = self.plan.admitted.get(seat.waiter)
                leaving.append((request, outcome))
                del self.seats[request]
        self._shared.publish(self.residency.model, list(map(self._claim, self.seats.values())))
        return leaving

    def follow_fleet(self) -> None:
        for request, seat in self.seats.items():
            try:
                seat.waiter.ranks = self._homes(request.shape, request.find_pool())
            except ApiError:
                seat.waiter.ranks = ()

    def _way_out(self, waiter: Waiter, is_late: bool, now: float) -> WaitOutcome | None:
        if waiter in self.plan.admitted:
            return WaitOutcome.ROOM_MADE if now < waiter.due_at else WaitOutcome.DUE
        if self.residency.working_sets.keys().isdisjoint(waiter.ranks):
            return WaitOutcome.FLEET_CHANGED
        if not self.contention:
            return WaitOutcome.CONTENTION_OVER
        return WaitOutcome.SHED if is_late else None

    def _set_waiting(self, conversation: Conversation, length: int, since: float, now: float) -> None:
        self.residency.note_return(conversation, length, now, now)
        conversation.waiting_since, conversation.protected_until = since, -math.inf

    def _claim(self, seat: Seat) -> Claim:
        anchor, each = seat.recognised.conversation.anchors[0], seat.waiter
        return Claim(self.residency.model, anchor, each.tokens, each.prefill_s, each.priority, each.since)

    def _waiters_of_others(self, now: float) -> Iterator[Waiter]:
        residency = self.residency
        for claim in self._shared.of_others(residency.model):
            if conversation := residency.table.at(claim.anchor):
                if conversation.running and conversation.resident_since > claim.since:
                    continue  # Its booking has overtaken the new list.
                self._set_waiting(conversation, conversation.length + 1, claim.since, now)
            yield Waiter(claim.tokens, claim.prefill_s, claim.since, claim.priority, residency.working_sets)

    def _contention(self, ttft_target_s: float, now: float) -> Contention | None:
        residency = self.residency
        is_thrashing = self.waiters or now < residency.thrashes_until
        if not (is_thrashing or self.contention):
            return None
        sizes = [each.tokens for each in self.waiters]
        for working_set in residency.working_sets.values():
            sizes += map(working_set.tokens_of, working_set.residents(now))
        capacity = sum([residency.working_sets[rank].capacity for rank in residency.homes.usual])
        if not 0 < capacity * (_CONTENDED_SHARE if is_thrashing else _STILL_CONTENDED_SHARE) < sum(sizes):
            return None
        # Weighted by size, so that many small conversations do not hide the large ones.
        typical = sum([size * size for size in sizes]) / sum(sizes)
        ranks = residency.homes.prefill_ranks
        thrashing_s = sum(sizes) / typical * residency.speed.prefill_s(0, typical) / ranks
        return Contention(_SHORT_SHARE * typical, ranks, thrashing_s, ttft_target_s)

    def _homes(self, shape: RequestShape, pool: ModelPool) -> list[Rank]:
        ranks = pool.unsplit + pool.standalone + (pool.prefill if shape.can_split else [])
        working_sets = self.residency.working_sets
        return [rank for rank in ranks if rank in working_sets and rank.worker.facts.kind in shape.prompts]
