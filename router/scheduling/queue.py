"""The requests that are held for one model, in the order in which they should be sent."""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import count, islice
from operator import attrgetter

from kvrouter.router.config.worker_spec import Role
from kvrouter.router.errors import ApiError
from kvrouter.router.scheduling.booking import Booking, RequestShape
from kvrouter.router.scheduling.candidates import Candidate, SchedulingContext
from kvrouter.router.scheduling.free_ranks import FreeRanks
from kvrouter.router.scheduling.load_changes import LoadChanges
from kvrouter.router.scheduling.scheduler import first_leg_ranks
from kvrouter.router.workers.model_pool import ModelPool
from kvrouter.router.workers.worker import Rank

# Within a priority, a request is sorted as if it had arrived later than it did, by these delays.
# Shortest job first lets the most requests meet the target.
_DELAY_PER_PREFILL_S = 3
# A request that will miss the target anyway yields to those that can still meet it.
_LATE_DELAY_TARGETS = 2
# Nothing is overtaken by a request that arrived this much later, so long prompts cannot starve.
_MAX_DELAY_TARGETS = 4
# A sort key goes stale as time passes and caches change, but renewing it in every pass would be costly.
_RESORT_AFTER_TARGETS = 0.1
_MAX_EXTRA_CANDIDATES = 4

_sort_key = attrgetter("sort_key")
_arrival_numbers = count()


@dataclass(eq=False, slots=True)
class HeldRequest:
    shape: RequestShape
    find_pool: Callable[[], ModelPool]
    """Returns the model's current pool, or raises ApiError."""
    pool: ModelPool
    """The pool that `candidates` came from."""
    candidates: list[Candidate]
    arrived_at: float
    on_result: Callable[[Booking | ApiError], None] = lambda result: None
    prefill_s: float = 0.0
    """The estimate on the rank where it is shortest."""
    sort_key: tuple[bool, int, float, int] = (True, 0, 0.0, 0)
    sorted_at: float = 0.0
    arrival_number: int = field(default_factory=_arrival_numbers.__next__)
    queue: "ModelQueue | None" = None
    turn_wait_s: float = 0.0
    """How long it had waited for its tenant's turn before `arrived_at`."""

    def waited_s(self, now: float) -> float:
        return self.turn_wait_s + now - self.arrived_at

    def refresh_candidates(self) -> None:
        """Matches the prompt again on ranks that have begun or ended a prefill, which changes their cache."""
        for place, each in enumerate(self.candidates):
            if each.backlog_version != each.rank.state.load.backlog.changes:
                self.candidates[place] = Candidate(each.rank, each.prompt, each.is_whole)

    def update_sort_key(self, context: SchedulingContext) -> None:
        target_s = context.ttft_target_s
        self.prefill_s = prefill_s = min(map(context.prefill_s, self.candidates))
        is_late = self.waited_s(context.now) + prefill_s > target_s
        delay_s = _DELAY_PER_PREFILL_S * prefill_s + _LATE_DELAY_TARGETS * target_s * is_late
        delayed_arrival = self.arrived_at + min(delay_s, _MAX_DELAY_TARGETS * target_s)
        self.sort_key = not self.shape.is_owed, -self.shape.priority, delayed_arrival, self.arrival_number
        self.sorted_at = context.now


class ModelQueue:
    def __init__(self, on_rank_relief: Callable[[], None]) -> None:
        """`on_rank_relief` is called when one of `ranks` may have room for another prefill."""
        self.requests: list[HeldRequest] = []
        self.ranks: dict[Rank, None] = {}
        """Every rank that some held request could use."""
        self._on_rank_relief = on_rank_relief
        self._ranks_by_pool: dict[tuple[int, bool], tuple[ModelPool, set[Rank]]] = {}
        """The pool is kept so that its id is not reused."""
        self._free_ranks: FreeRanks | None = None

    def reopen(self, shape: RequestShape, pool: ModelPool) -> "ModelQueue":
        """An emptied queue keeps what it knows of its ranks, if they are just those of this request."""
        if list(self._ranks_by_pool) != [(id(pool), shape.can_split)]:
            self.forget_ranks()
        return self

    def free_ranks(self, changes: LoadChanges, context: SchedulingContext) -> FreeRanks:
        if self._free_ranks is None:
            self._free_ranks = FreeRanks(list(self.ranks), changes, context)
        self._free_ranks.begin_pass(context)
        return self._free_ranks

    def add(self, request: HeldRequest) -> None:
        insort(self.requests, request, key=_sort_key)
        request.queue = self

    def remove(self, request: HeldRequest) -> None:
        del self.requests[bisect_left(self.requests, request.sort_key, key=_sort_key)]
        request.queue = None

    def ahead_of(self, request: HeldRequest) -> list[HeldRequest]:
        return self.requests[: bisect_left(self.requests, request.sort_key, key=_sort_key)]

    def resort_front(self, depth: int, context: SchedulingContext) -> None:
        cutoff = context.now - _RESORT_AFTER_TARGETS * context.ttft_target_s
        for request in self.requests[:depth]:
            if request.sorted_at <= cutoff:
                self.remove(request)
                request.refresh_candidates()
                request.update_sort_key(context)
                self.add(request)

    def watch_ranks(self, shape: RequestShape, pool: ModelPool) -> set[Rank]:
        """Subscribes to the ranks that such a request could use, and returns them."""
        key = id(pool), shape.can_split
        if key not in self._ranks_by_pool:
            ranks = first_leg_ranks(shape, pool)
            self._ranks_by_pool[key] = pool, set(ranks)
            self._free_ranks = None
            for rank in ranks:
                self.ranks[rank] = None
                rank.state.load.backlog.on_relief = self._on_rank_relief
        return self._ranks_by_pool[key][1]

    def forget_ranks(self) -> None:
        self.ranks.clear()
        self._ranks_by_pool.clear()
        self._free_ranks = None

    def candidates_of(self, request: HeldRequest, free: Iterable[Rank]) -> list[Candidate]:
        request.refresh_candidates()
        usable = self.watch_ranks(request.shape, request.pool)
        if len(usable) == len(request.candidates):
            return request.candidates
        # In a large fleet the candidates are a shortlist from its arrival, so add ranks that are free now.
        known, prompts = {each.rank for each in request.candidates}, request.shape.prompts
        return request.candidates + [
            Candidate(rank, prompt, rank.worker.spec.role is not Role.PREFILL)
            for rank in islice(filter(usable.__contains__, free), _MAX_EXTRA_CANDIDATES)
            if rank not in known and (prompt := prompts.get(rank.worker.facts.kind))
        ]
