"""Holds the requests whose contexts do not fit in a thrashing fleet's caches, until their turn comes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum, auto

from kvrouter.router.config.worker_spec import Role
from kvrouter.router.errors import ApiError
from kvrouter.router.scheduling.booking import RequestShape
from kvrouter.router.scheduling.candidates import Candidate
from kvrouter.router.scheduling.conversations.residency import Residency
from kvrouter.router.scheduling.conversations.rotation import Plan, Waiter, plan_rotation
from kvrouter.router.scheduling.conversations.table import Conversation
from kvrouter.router.scheduling.queue import HeldRequest
from kvrouter.router.workers.model_pool import ModelPool
from kvrouter.router.workers.worker import Rank
from kvrouter.state.load.waiting_list import Claim, WaitingList

# Nothing waits unless conversations want this share of the caches. Below it, other traffic is evicting them.
_CONTENDED_SHARE = 0.7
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
class Verdict:
    """What the waiting room makes of a request."""

    conversation: Conversation | None = None
    home: Rank | None = None
    """The rank to which it must go, if it need not wait."""
    reason: WaitReason | None = None
    waiter: Waiter | None = None


@dataclass(slots=True)
class _Seat:
    conversation: Conversation
    waiter: Waiter
    reason: WaitReason


class WaitingRoom:
    def __init__(self, residency: Residency, shared: WaitingList) -> None:
        self.residency = residency
        self.seats: dict[HeldRequest, _Seat] = {}
        """A request keeps its seat after its admission, until it is booked or gone."""
        self.plan = Plan()
        self._shared = shared
        self.is_contended = False
        self._short_tokens = 0.0

    def assess(self, shape: RequestShape, pool: ModelPool, now: float) -> Verdict:
        """Changes nothing."""
        if not (self.is_contended and (found := self.residency.recognise(shape.prompts, shape.session))):
            return Verdict()
        (conversation, prompt, _), homes = found, self._homes(shape, pool)
        if prompt.length < self._short_tokens or not homes:
            return Verdict(conversation)
        is_leaving = conversation in self.plan.leaving
        has_waited = conversation is not None and conversation.waiting_since is not None
        if (
            conversation
            and conversation.rank in homes
            and not (has_waited or is_leaving or conversation.was_evicted)
        ):
            return Verdict(conversation, conversation.rank)
        candidates = [Candidate(rank, shape.prompts[rank.worker.facts.kind]) for rank in homes]
        holder = max(candidates, key=lambda each: each.cached_tokens)
        if prompt.length - holder.cached_tokens < self._short_tokens and not (is_leaving or has_waited):
            is_anywhere = prompt.length - min(each.cached_tokens for each in candidates) < self._short_tokens
            return Verdict(conversation, None if is_anywhere else holder.rank)
        # What is left of its own context will soon be evicted, so only what all ranks have can be counted on.
        common = min(min(each.cached_tokens for each in candidates), int(self._short_tokens))
        tokens = prompt.length - common
        since = conversation and conversation.waiting_since
        waiter = Waiter(
            tokens, self.residency.speed.prefill_s(common, tokens), since or now, shape.priority, homes
        )
        return Verdict(
            conversation, None, WaitReason.SLICE_OVER if is_leaving else WaitReason.NO_ROOM, waiter
        )

    def let_in(self, shape: RequestShape, verdict: Verdict, until: float) -> None:
        """The request need not wait here. Its context must stay while it waits for its rank."""
        shape.home = verdict.home
        if (conversation := verdict.conversation) and conversation.keep_s:
            conversation.protected_until = max(conversation.protected_until, until)

    def seat(self, request: HeldRequest, verdict: Verdict, now: float) -> None:
        shape, residency = request.shape, self.residency
        found = residency.recognise(shape.prompts, shape.session)
        assert found
        assert verdict.waiter
        assert verdict.reason
        conversation, prompt, size = found
        if conversation is None:
            conversation = Conversation()
            residency.table.remember(conversation, prompt.keys(size), prompt.length, shape.session)
        residency.note_return(conversation, prompt.length, now, now)
        conversation.waiting_since, conversation.protected_until = verdict.waiter.since, -math.inf
        self.seats[request] = _Seat(conversation, verdict.waiter, verdict.reason)

    def advance(
        self, ttft_target_s: float, patience_s: float, now: float
    ) -> list[tuple[HeldRequest, WaitOutcome]]:
        """Plans again, and returns the requests whose wait is over."""
        residency = self.residency
        residency.refresh(now)
        self._drop_booked()
        waiters = [*self._waiters_of_others(), *(seat.waiter for seat in self.seats.values())]
        self._judge_contention(waiters, now)
        if self.is_contended:
            prefill_ranks = sum(rank.worker.spec.role is not Role.DECODE for rank in residency.ranks)
            self.plan = plan_rotation(
                residency.working_sets, waiters, self._short_tokens, prefill_ranks or 1, ttft_target_s, now
            )
        else:
            self.plan = Plan()
        admitted, leaving = dict(self.plan.admitted), []
        for request, seat in list(self.seats.items()):
            waiter = seat.waiter
            if waiter in admitted:
                request.shape.home = waiter.rank = admitted[waiter]
                leaving.append((request, WaitOutcome.ROOM_MADE if now < waiter.due_at else WaitOutcome.DUE))
            elif not waiter.rank and (outcome := self._other_way_out(request, waiter, patience_s, now)):
                del self.seats[request]
                leaving.append((request, outcome))
        return leaving

    def _other_way_out(
        self, request: HeldRequest, waiter: Waiter, patience_s: float, now: float
    ) -> WaitOutcome | None:
        if self.residency.working_sets.keys().isdisjoint(waiter.ranks):
            return WaitOutcome.FLEET_CHANGED
        if not self.is_contended:
            return WaitOutcome.CONTENTION_OVER
        return WaitOutcome.SHED if now > request.arrived_at + patience_s else None

    def _drop_booked(self) -> None:
        self.seats = {each: seat for each, seat in self.seats.items() if each.queue or not seat.waiter.rank}

    def follow_fleet(self) -> None:
        for request, seat in self.seats.items():
            try:
                seat.waiter.ranks = self._homes(request.shape, request.find_pool())
            except ApiError:
                seat.waiter.ranks = ()

    def publish(self) -> None:
        self._drop_booked()
        self._shared.publish(self.residency.model, [self._claim(seat) for seat in self.seats.values()])

    def _claim(self, seat: _Seat) -> Claim:
        each = seat.waiter
        anchor, rank = seat.conversation.anchors[0], each.rank.id if each.rank else None
        return Claim(
            self.residency.model, anchor, each.tokens, each.prefill_s, each.priority, each.since, rank
        )

    def _waiters_of_others(self) -> Iterator[Waiter]:
        working_sets, by_id = self.residency.working_sets, None
        for claim in self._shared.of_others(self.residency.model):
            by_id = by_id or {tuple(rank.id): rank for rank in working_sets}
            conversation = self.residency.table.at(claim.anchor)
            if conversation and not (conversation.running or claim.admitted_to):
                self.residency.note_return(conversation, conversation.length + 1, claim.since, claim.since)
                conversation.waiting_since, conversation.protected_until = claim.since, -math.inf
            rank = claim.admitted_to and by_id.get(claim.admitted_to)
            yield Waiter(claim.tokens, claim.prefill_s, claim.since, claim.priority, working_sets, rank)

    def _judge_contention(self, waiters: list[Waiter], now: float) -> None:
        residency, self.is_contended = self.residency, False
        if not (waiters or now < residency.thrashes_until):
            return
        sizes = [each.length for ranked in residency.working_sets.values() for each in ranked.residents(now)]
        sizes += [each.tokens for each in waiters]
        capacity = sum([each.capacity for each in residency.working_sets.values()])
        if sizes and capacity and sum(sizes) > _CONTENDED_SHARE * capacity:
            self.is_contended = True
            # Weighted by size, so that many small conversations do not hide the large ones.
            self._short_tokens = _SHORT_SHARE * sum([size * size for size in sizes]) / sum(sizes)

    def _homes(self, shape: RequestShape, pool: ModelPool) -> list[Rank]:
        ranks = pool.unsplit + pool.standalone + (pool.prefill if shape.can_split else [])
        working_sets = self.residency.working_sets
        return [rank for rank in ranks if rank in working_sets and rank.worker.facts.kind in shape.prompts]
