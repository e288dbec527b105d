"""The requests that are held for one model's ranks, in the order of their turns."""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import count, islice
from operator import attrgetter

from kvrouter.router.config.worker_spec import Role
from kvrouter.router.errors import ApiError
from kvrouter.router.scheduling.booking import Booking, RequestShape
from kvrouter.router.scheduling.candidates import Candidate, SchedulingContext
from kvrouter.router.scheduling.scheduler import first_ranks
from kvrouter.router.workers.model_pool import ModelPool
from kvrouter.router.workers.worker import Rank

_WORK_DELAY = 3
_LATE_DELAY_TARGETS = 2
_LONGEST_DELAY_TARGETS = 4
_REORDER_AFTER_TARGETS = 0.1
_FREE_RANKS_TRIED = 4

_order = attrgetter("order")
_numbers = count()


@dataclass(eq=False, slots=True)
class HeldRequest:
    """A request that waits for its ranks."""

    shape: RequestShape
    find_pool: Callable[[], ModelPool]
    """Gives the offer as it stands, or raises ApiError."""
    pool: ModelPool
    candidates: list[Candidate]
    arrived_at: float
    on_result: Callable[[Booking | ApiError], None] = lambda result: None
    work_s: float = 0.0
    """Its prefill on the rank where that is shortest."""
    order: tuple[int, float, int] = (0, 0.0, 0)
    ordered_at: float = 0.0
    number: int = field(default_factory=_numbers.__next__)
    line: "ModelQueue | None" = None

    def refresh(self) -> None:
        """Look again at the ranks that have begun or ended a prefill, since their caches have changed."""
        for place, each in enumerate(self.candidates):
            if each.seen_changes != each.rank.state.load.backlog.changes:
                self.candidates[place] = Candidate(each.rank, each.prompt, each.is_whole)

    def take_order(self, context: SchedulingContext) -> None:
        """Short work goes first and late work last, but either way by a bounded delay."""
        scale_of, target_s = context.stats.speed.scale_of, context.ttft_target_s
        self.work_s = work_s = min([scale_of(each.rank) * each.reference_s for each in self.candidates])
        is_late = context.now - self.arrived_at + work_s > target_s
        delay_s = _WORK_DELAY * work_s + _LATE_DELAY_TARGETS * target_s * is_late
        turn_at = self.arrived_at + min(delay_s, _LONGEST_DELAY_TARGETS * target_s)
        self.order, self.ordered_at = (-self.shape.priority, turn_at, self.number), context.now


class ModelQueue:
    def __init__(self, on_relief: Callable[[], None]) -> None:
        self.requests: list[HeldRequest] = []
        self.ranks: dict[Rank, None] = {}
        """All that some request could use."""
        self._on_relief = on_relief
        self._by_pool: dict[tuple[int, bool], tuple[ModelPool, set[Rank]]] = {}

    def add(self, request: HeldRequest) -> None:
        insort(self.requests, request, key=_order)
        request.line = self

    def remove(self, request: HeldRequest) -> None:
        del self.requests[bisect_left(self.requests, request.order, key=_order)]
        request.line = None

    def ahead_of(self, request: HeldRequest) -> list[HeldRequest]:
        return self.requests[: bisect_left(self.requests, request.order, key=_order)]

    def reorder_front(self, depth: int, context: SchedulingContext) -> None:
        since = context.now - _REORDER_AFTER_TARGETS * context.ttft_target_s
        for request in self.requests[:depth]:
            if request.ordered_at <= since:
                self.remove(request)
                request.refresh()
                request.take_order(context)
                self.add(request)

    def watch(self, shape: RequestShape, pool: ModelPool) -> set[Rank]:
        """Returns the ranks that the shape could use."""
        key = id(pool), shape.can_split
        if key not in self._by_pool:
            ranks = first_ranks(shape, pool)
            self._by_pool[key] = pool, set(ranks)
            for rank in ranks:
                self.ranks[rank] = None
                rank.state.load.backlog.on_relief = self._on_relief
        return self._by_pool[key][1]

    def forget_ranks(self) -> None:
        self.ranks.clear()
        self._by_pool.clear()

    def candidates_of(self, request: HeldRequest, free: Iterable[Rank]) -> list[Candidate]:
        request.refresh()
        usable = self.watch(request.shape, request.pool)
        if len(usable) == len(request.candidates):
            return request.candidates
        # Its shortlist dates from its arrival, when other ranks were the lightest.
        known, prompts = {each.rank for each in request.candidates}, request.shape.prompts
        return request.candidates + [
            Candidate(rank, prompt, rank.worker.spec.role is not Role.PREFILL)
            for rank in islice(filter(usable.__contains__, free), _FREE_RANKS_TRIED)
            if rank not in known and (prompt := prompts.get(rank.worker.facts.kind))
        ]
