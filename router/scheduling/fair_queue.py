"""The dispatcher's first step where there are several tenants: they take turns while the engines are full."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum, auto

from kvrouter.router.errors import ApiError
from kvrouter.router.scheduling.candidates import ModelStats, SchedulingContext
from kvrouter.router.scheduling.queue import HeldRequest
from kvrouter.router.scheduling.scheduler import Scheduler, first_leg_ranks
from kvrouter.router.scheduling.shares import Bill, Share, Shares
from kvrouter.router.scheduling.slots import Slots
from kvrouter.state.load.bulletin import Board, ShareUse

_CREDIT_TARGETS = 0.5
# So many requests for each rank may wait for a free rank, where they are ordered by cache and length.
_HELD_PER_RANK = 2
# Waiting requests may fill this part of the router's room. The rest is for those that run.
_MAX_FOOTPRINT = 0.5
# How long another replica has to use an idle rank, if a tenant that waits there has had less.
_YIELD_S = 0.1
_MAX_TURNS_PER_PASS = 16


class TurnOutcome(StrEnum):
    """How a wait for a tenant's turn ended."""

    TURN_CAME = auto()
    CLIENT_LEFT = auto()
    SHED = auto()
    QUEUE_FULL = auto()


@dataclass(eq=False, slots=True)
class _Line:
    """One tenant's waiting requests for one group of ranks, by priority and then by arrival."""

    model: "_Model"
    share: Share
    group: Hashable
    requests: list[HeldRequest] = field(default_factory=list)
    footprint: float = 0.0


@dataclass(eq=False, slots=True)
class _Model:
    shares: Shares
    lines: dict[tuple[Share, Hashable], _Line] = field(default_factory=dict)
    yields_until: float | None = None


def _order(request: HeldRequest) -> tuple[int, int]:
    return -request.shape.priority, request.arrival_number


def _bill(request: HeldRequest) -> Bill:
    assert request.shape.bill
    return request.shape.bill


def _group_of(request: HeldRequest) -> Hashable:
    """Equal for requests that can use the same ranks. Adapters, weights and long contexts have only some."""
    ranks = first_leg_ranks(request.shape, request.pool)
    return ranks[0], ranks[-1], len(ranks)


class FairQueue:
    def __init__(
        self,
        scheduler: Scheduler,
        held_for: Callable[[ModelStats], list[HeldRequest]],
        wake: Callable[[], None],
        board: Board[ShareUse],
    ) -> None:
        """`held_for` gives the requests that have had their turn, and wait for a free rank."""
        self.outcomes: Counter[TurnOutcome] = Counter()
        self.waiting: dict[HeldRequest, _Line] = {}
        self._scheduler = scheduler
        self._held_for = held_for
        self._wake = wake
        self._board = board
        self._models: dict[str, _Model] = {}
        self._slots = Slots()
        self._footprint = 0.0
        board.on_change = self._follow_replica

    def holds(self, request: HeldRequest, context: SchedulingContext) -> bool:
        """Whether the request must wait for its tenant's turn. Call `overflow` after one that does."""
        bill, model = _bill(request), self._model_of(request)
        share = model.shares.arrive(bill.tenant, bill.weight)
        bill.open(model.shares, share, self.note_room)
        group = _group_of(request)
        if (share, group) not in model.lines:
            bill.is_owed = not share.is_waiting and share.virtual_s < model.shares.clock
            is_first = all(line.group != group for line in model.lines.values())
            if bill.is_owed or (is_first and self._may_go(model, share, request, context)):
                self._charge_turn(model, share, request, context)
                return False
            model.lines[share, group] = _Line(model, share, group)
            model.shares.count_lines(share, 1)
        line = self.waiting[request] = model.lines[share, group]
        insort(line.requests, request, key=_order)
        line.footprint += bill.footprint
        self._footprint += bill.footprint
        return True

    def note_room(self) -> None:
        """Another request may be able to go. `wake` must lead to a call of `turns`."""
        if self.waiting:
            self._wake()

    def overflow(self) -> Iterator[tuple[HeldRequest, ApiError]]:
        """The requests to refuse: the last of the tenant whose waiting requests take the most room."""
        while self._footprint > _MAX_FOOTPRINT and len(self.waiting) > 1:
            lines = [line for model in self._models.values() for line in model.lines.values()]
            request = max(lines, key=lambda line: line.footprint).requests[-1]
            self._remove(request, TurnOutcome.QUEUE_FULL)
            message = f"The fleet is overloaded, and too many requests of '{_bill(request).tenant}' wait."
            yield request, ApiError(429, "overloaded", message, retry_after_s=1)

    def turns(self, now: float) -> Iterator[HeldRequest]:
        """The requests whose turn has come. Each must be booked or held before the next is asked for."""
        for model in list(self._models.values()):
            for _ in range(_MAX_TURNS_PER_PASS):
                if not (request := self._next_turn(model, now)):
                    break
                yield request
            else:
                self.note_room()

    def older_than(self, cutoff: float) -> list[HeldRequest]:
        """Removes the requests that arrived before then, so that they can be shed."""
        late = [each for each in self.waiting if each.arrived_at < cutoff]
        for request in late:
            self._remove(request, TurnOutcome.SHED)
        return late

    def withdraw(self, request: HeldRequest) -> None:
        if request in self.waiting:
            self._remove(request, TurnOutcome.CLIENT_LEFT)

    def keep_only(self, tenants: Collection[str]) -> None:
        """Forgets the tenants and models that have gone."""
        for name, model in list(self._models.items()):
            is_served = name in self._scheduler.stats
            for tenant, share in list(model.shares.by_tenant.items()):
                if not (share.is_waiting or (is_served and tenant in tenants)):
                    model.shares.forget(tenant)
            if not model.shares.by_tenant:
                del self._models[name]

    def waiting_by_tenant(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for model in self._models.values():
            for line in model.lines.values():
                counts[line.share.tenant] += len(line.requests)
        return counts

    def _next_turn(self, model: _Model, now: float) -> HeldRequest | None:
        full: set[Hashable] = set()
        for line in sorted(model.lines.values(), key=lambda each: each.share.virtual_s):
            if line.group in full:
                continue
            request = line.requests[0]
            try:
                request.pool = request.find_pool()
                context = self._scheduler.context(request.shape, request.pool, now)
            except ApiError:  # The dispatcher will meet the same error, and answer with it.
                self._remove(request, TurnOutcome.TURN_CAME)
                return request
            if self._may_go(model, line.share, request, context):
                self._charge_turn(model, line.share, request, context)
                self._remove(request, TurnOutcome.TURN_CAME)
                return request
            full.add(line.group)
        return None

    def _may_go(self, model: _Model, share: Share, request: HeldRequest, context: SchedulingContext) -> bool:
        shape, pool, shares = request.shape, request.pool, model.shares
        held, most = self._held_for(context.stats), _HELD_PER_RANK * len(first_leg_ranks(shape, pool))
        is_held_up = len(held) >= most and sum([each.pool is pool for each in held]) >= most
        if is_held_up or not self._slots.has_room(shape, pool, context):
            model.yields_until = None
            return False
        if share.virtual_s <= shares.least_elsewhere() + shares.credit_s / share.weight:
            return True
        if all(rank.state.load.backlog.prefills for rank in first_leg_ranks(shape, pool)):
            model.yields_until = None
            return False
        model.yields_until = model.yields_until or context.now + _YIELD_S
        return context.now >= model.yields_until

    def _charge_turn(
        self, model: _Model, share: Share, request: HeldRequest, context: SchedulingContext
    ) -> None:
        """As if nothing were cached. The booking corrects that."""
        model.shares.serve(share)
        _bill(request).expect(context.stats.speed.prefill_s(0, request.shape.prompt_tokens))

    def _remove(self, request: HeldRequest, outcome: TurnOutcome) -> None:
        line, footprint = self.waiting.pop(request), _bill(request).footprint
        del line.requests[bisect_left(line.requests, _order(request), key=_order)]
        line.footprint -= footprint
        self._footprint = self._footprint - footprint if self.waiting else 0.0
        self.outcomes[outcome] += 1
        if not line.requests:
            del line.model.lines[line.share, line.group]
            line.model.shares.count_lines(line.share, -1)

    def _model_of(self, request: HeldRequest) -> _Model:
        return self._model(first_leg_ranks(request.shape, request.pool)[0].worker.facts.base_model)

    def _model(self, name: str) -> _Model:
        if name not in self._models:
            credit_s = _CREDIT_TARGETS * self._scheduler.ttft_target_s
            self._models[name] = _Model(Shares(name, credit_s, self._board))
        return self._models[name]

    def _follow_replica(self, use: ShareUse, old: ShareUse | None) -> None:
        self._model(use.model).shares.follow(use, old)
        self.note_room()
