"""Holds each request until its best rank is about to be free.

An engine serves its own queue in order of arrival. While a request waits in the router instead, it can still
be reordered, sent to another rank or shed.
"""

import logging
import math
from collections import Counter
from collections.abc import Callable
from enum import StrEnum, auto
from functools import partial

from kvrouter.router.errors import ApiError, internal_error
from kvrouter.router.scheduling.booking import Booking, RequestShape
from kvrouter.router.scheduling.candidates import Candidate, ModelStats, SchedulingContext
from kvrouter.router.scheduling.fair_queue import FairQueue
from kvrouter.router.scheduling.free_ranks import can_send_now, reserve
from kvrouter.router.scheduling.gate import WorkingSetGate
from kvrouter.router.scheduling.load import utilisation
from kvrouter.router.scheduling.queue import HeldRequest, ModelQueue
from kvrouter.router.scheduling.scheduler import Scheduler
from kvrouter.router.scheduling.shedding import Overload, ShedReason, overload_if_held, overload_if_sent
from kvrouter.router.scheduling.waiting_room import WaitOutcome
from kvrouter.router.workers.model_pool import ModelPool
from kvrouter.state.load.bulletin import Board, ShareUse, TenantBulletin

log = logging.getLogger(__name__)

MAX_HELD = 4096
# After the maximum wait a request is sent however busy its rank is, so low priorities cannot starve.
_MAX_WAIT_TARGETS = 8
# Looking for overdue requests reads the whole queue, so it is done on a timer and not in every pass.
_EXPIRY_INTERVAL_TARGETS = 0.05

# These bound the time for which one pass occupies the event loop.
SCAN_DEPTH = 64
_MAX_OVERDUE_PER_PASS = 4
# With no rank free, only a short prompt can go. Those sort to the front, so the scan gives up early.
_MAX_SKIPPED_FOR_BATCHING = 2
# If more of the scanned requests than this wait for busy ranks, they hide those that could use a free one.
_MAX_BLOCKING = SCAN_DEPTH * 7 // 8


class HoldOutcome(StrEnum):
    """How a request left the queue."""

    RANK_FREE = auto()
    CLIENT_LEFT = auto()
    SHED = auto()
    NO_WORKER = auto()
    # With these, the request is sent to a rank that may be busy, and waits in the engine.
    HELD_TOO_LONG = auto()
    QUEUE_FULL = auto()
    IN_THE_WAY = auto()
    FLEET_CHANGED = auto()


class Dispatcher:
    """Its owner must call `advance` at `wake_at`, and soon after each call of `on_change`."""

    def __init__(
        self,
        scheduler: Scheduler,
        shed: bool,
        on_change: Callable[[], None],
        shares: Board[ShareUse] | None = None,
    ) -> None:
        self.wake_at = math.inf
        self.held = 0
        self.held_s = 0.0
        self.holds: Counter[HoldOutcome] = Counter()
        self.shed: Counter[ShedReason] = Counter()
        self.fair_queue = FairQueue(scheduler, self._held_for, on_change, shares or TenantBulletin().shares)
        self.gate = WorkingSetGate(scheduler)
        self.scheduler = scheduler
        self.may_shed = shed
        self._on_change = on_change
        self.queues: dict[ModelStats, ModelQueue] = {}
        """A model has a queue only while one of its requests is held."""
        self._emptied: dict[ModelStats, ModelQueue] = {}
        self._next_expiry_at = 0.0

    def submit(
        self, shape: RequestShape, find_pool: Callable[[], ModelPool], now: float
    ) -> Booking | HeldRequest:
        """Books the request, holds it, or raises ApiError. A held request gets its `on_result` later."""
        pool, shape.arrived_at = find_pool(), now
        context = self.scheduler.context(shape, pool, now)
        request = HeldRequest(shape, find_pool, pool, [], now)
        if not (shape.bill and self.fair_queue.holds(request, context)):
            return self._after_turn(request, context)
        self._on_change()
        for refused, error in list(self.fair_queue.overflow()):
            if refused is request:
                raise error
            refused.on_result(error)
        return request

    def tick(self, now: float) -> None:
        """Call periodically. It passes on the requests whose wait for room in the caches is over."""
        patience_s = self.scheduler.ttft_target_s if self.may_shed else math.inf
        for request, outcome in self.gate.advance(patience_s, now):
            self._go_on(request, partial(self._after_wait, request, outcome, now))
        if self.fair_queue.waiting:
            for request in self.fair_queue.older_than(now - patience_s) if self.may_shed else ():
                overload = Overload(ShedReason.TTFT_TARGET, now - request.arrived_at)
                request.on_result(self._count_shed(overload))
            self._on_change()

    def _go_on(self, request: HeldRequest, next_step: Callable[[], Booking | HeldRequest]) -> None:
        result: Booking | HeldRequest | ApiError
        try:
            result = next_step()
        except ApiError as error:
            result = error
        except Exception:  # Others have ended their wait too, and must not be lost.
            log.exception("booking a request that had waited failed")
            result = internal_error()
        if not isinstance(result, HeldRequest):
            request.on_result(result)

    def _take_turn(self, request: HeldRequest, now: float) -> Booking | HeldRequest:
        request.pool = request.find_pool()
        request.turn_wait_s, request.arrived_at = now - request.arrived_at, now
        context = self.scheduler.context(request.shape, request.pool, now)
        context.waited_s = request.turn_wait_s
        return self._after_turn(request, context)

    def _after_turn(self, request: HeldRequest, context: SchedulingContext) -> Booking | HeldRequest:
        if self.gate.holds(request, context.stats, context.now + _MAX_WAIT_TARGETS * context.ttft_target_s):
            return request
        return self._book_or_hold(request, context)

    def _after_wait(self, request: HeldRequest, outcome: WaitOutcome, now: float) -> Booking | HeldRequest:
        if outcome is WaitOutcome.SHED:
            raise self._count_shed(Overload(ShedReason.TTFT_TARGET, now - request.arrived_at))
        request.pool, request.arrived_at = request.find_pool(), now
        if request.shape.home:  # The other replicas learn from the booking that its room is taken.
            return self.scheduler.book(request.shape, request.pool, now)
        return self._book_or_hold(request, self.scheduler.context(request.shape, request.pool, now))

    def _book_or_hold(self, request: HeldRequest, context: SchedulingContext) -> Booking | HeldRequest:
        scheduler, shape, pool, now = self.scheduler, request.shape, request.pool, context.now
        request.candidates = candidates = scheduler.candidates(shape, pool, context)
        queue, may_hold = self.queues.get(context.stats), self.may_hold(shape, pool, context)
        if queue is None or not may_hold:
            best = scheduler.choose(candidates, context)
            if not may_hold or can_send_now(best, context):
                return self._book(shape, pool, best, context)
        # A request that its decode rank serves alone need not wait for a prefill rank.
        if scheduler.may_bypass:
            best = scheduler.choose(candidates, context)
            if scheduler.pair(shape, pool, best, context).prefill is not best:
                return self._book(shape, pool, best, context)

        request.update_sort_key(context)
        if overload := self.overload_if_held(request, queue, context):
            raise self._count_shed(overload)
        if self.held >= MAX_HELD:
            longest = max(self.queues.values(), key=lambda each: len(each.requests))
            self._force_send(longest.requests[0], HoldOutcome.QUEUE_FULL, now)
        if context.stats not in self.queues:
            emptied = self._emptied.pop(context.stats, None)
            self.queues[context.stats] = (
                emptied.reopen(shape, pool) if emptied else ModelQueue(self._note_change)
            )
        queue = self.queues[context.stats]
        queue.add(request)
        queue.watch_ranks(shape, pool)
        self.held += 1
        self._on_change()
        return request

    def withdraw(self, request: HeldRequest, now: float) -> None:
        """The client has left. Safe to repeat."""
        self.fair_queue.withdraw(request)
        self.gate.withdraw(request, now)
        if request.queue:
            self._dequeue(request, HoldOutcome.CLIENT_LEFT, now)
            self._note_change()

    def follow_fleet(self, now: float) -> None:
        """Workers have come or gone. A request's candidates are rebuilt later, when a pass reaches it."""
        for room in self.gate.rooms.values():
            room.follow_fleet()
        self._emptied.clear()
        for queue in list(self.queues.values()):
            queue.forget_ranks()
            for request in list(queue.requests):
                try:
                    queue.watch_ranks(request.shape, request.find_pool())
                except ApiError as error:
                    self._resolve(request, error, HoldOutcome.NO_WORKER, now)
        self._note_change()

    def advance(self, now: float) -> None:
        """One dispatch pass over every model's queue."""
        if now >= self._next_expiry_at:
            self._next_expiry_at = now + _EXPIRY_INTERVAL_TARGETS * self.scheduler.ttft_target_s
            self._expire(now)
        for request in self.fair_queue.turns(now):
            self._go_on(request, partial(self._take_turn, request, now))
        due = [self._dispatch(stats, queue, now) for stats, queue in list(self.queues.items())]
        self.wake_at = min([self._next_expiry_at, *due]) if self.held else math.inf

    def may_hold(self, shape: RequestShape, pool: ModelPool, context: SchedulingContext) -> bool:
        # A request with a home has no choice of rank, and its context would age while it is held.
        if shape.home or not self.scheduler.weighs_cache_and_wait:
            return False
        if (
            shape.is_owed and self.fair_queue.waiting
        ):  # Others' requests would keep its rank from coming free.
            return False
        if pool.unsplit:
            # Holding needs to know when prefills end, and on an unsplit worker only a stream shows that.
            return shape.is_streamed and (context.stats.speed.is_learnt or self.may_shed)
        return shape.can_split and bool(pool.prefill)

    def overload_if_held(
        self, request: HeldRequest, queue: ModelQueue | None, context: SchedulingContext
    ) -> Overload | None:
        if not self.may_shed:
            return None
        ahead = queue.ahead_of(request) if queue else []
        return overload_if_held(request, ahead, self.held >= MAX_HELD, context)

    def _book(
        self, shape: RequestShape, pool: ModelPool, prefill: Candidate, context: SchedulingContext
    ) -> Booking:
        decision = self.scheduler.pair(shape, pool, prefill, context)
        if self.may_shed:
            is_queue_empty = context.stats not in self.queues
            if overload := overload_if_sent(decision, is_queue_empty, context):
                raise self._count_shed(overload)
        return self.scheduler.commit(shape, pool, decision, context)

    def _count_shed(self, overload: Overload) -> ApiError:
        self.shed[overload.reason] += 1
        return overload.as_error()

    def _held_for(self, stats: ModelStats) -> list[HeldRequest]:
        return self.queues[stats].requests if stats in self.queues else []

    def _note_change(self) -> None:
        if self.held:
            self._on_change()

    def _dispatch(self, stats: ModelStats, queue: ModelQueue, now: float) -> float:
        """Sends, in queue order, each request whose best rank is free. Returns when to look again."""
        scheduler = self.scheduler
        context = SchedulingContext(now, scheduler.ttft_target_s, stats, 0.0, scheduler.replicas)
        free_ranks = queue.free_ranks(scheduler.load_changes, context)
        context.utilisation = utilisation(free_ranks.ranks, now)
        if free_ranks.free:
            queue.resort_front(SCAN_DEPTH, context)
        skipped: list[HeldRequest] = []
        for request in queue.requests[:SCAN_DEPTH]:
            may_batch = free_ranks.with_batch_room and len(skipped) < _MAX_SKIPPED_FOR_BATCHING
            if not (free_ranks.free or may_batch):
                return free_ranks.next_free_at
            if not self._refresh_pool(request, context):
                continue
            context.waited_s = request.waited_s(now)
            best = scheduler.choose(queue.candidates_of(request, free_ranks.free), context)
            if can_send_now(best, context):
                self._send(request, best, HoldOutcome.RANK_FREE, context)
                free_ranks.note_sent(best.rank)
            else:
                reserve(best, context)
                free_ranks.note_reserved(best.rank)
                skipped.append(request)
        if not free_ranks.free or len(queue.requests) == len(skipped):
            return free_ranks.next_free_at
        # Head-of-line blocking: a rank is still free, and requests beyond the scan may want it.
        for request in skipped[: max(0, len(skipped) - _MAX_BLOCKING)]:
            self._force_send(request, HoldOutcome.IN_THE_WAY, now)
        return now

    def _refresh_pool(self, request: HeldRequest, context: SchedulingContext) -> bool:
        """Rebuilds the request's candidates if the fleet has changed. Returns whether it is still held."""
        try:
            if (pool := request.find_pool()) is request.pool:
                return True
            request.pool, request.candidates = pool, self.scheduler.candidates(request.shape, pool, context)
        except ApiError as error:
            self._resolve(request, error, HoldOutcome.NO_WORKER, context.now)
            return False
        if not self.may_hold(request.shape, pool, context):
            self._force_send(request, HoldOutcome.FLEET_CHANGED, context.now)
        return request.queue is not None

    def _expire(self, now: float) -> None:
        """Sheds the requests that can no longer meet the target or, without --shed, sends the overdue."""
        target_s = self.scheduler.ttft_target_s
        for stats, queue in list(self.queues.items()):
            if self.may_shed:
                for request in list(queue.requests):
                    waited_s = request.waited_s(now)
                    if waited_s + (request.prefill_s if stats.speed.is_learnt else 0.0) > target_s:
                        error = self._count_shed(Overload(ShedReason.TTFT_TARGET, waited_s))
                        self._resolve(request, error, HoldOutcome.SHED, now)
            else:
                cutoff = now - _MAX_WAIT_TARGETS * target_s
                overdue = [each for each in queue.requests if each.arrived_at <= cutoff]
                for request in overdue[:_MAX_OVERDUE_PER_PASS]:
                    self._force_send(request, HoldOutcome.HELD_TOO_LONG, now)
                if len(overdue) > _MAX_OVERDUE_PER_PASS:
                    self._next_expiry_at = now

    def _force_send(self, request: HeldRequest, outcome: HoldOutcome, now: float) -> None:
        """Sends the request to its cheapest rank, however busy that is."""
        scheduler = self.scheduler
        try:
            request.pool = pool = request.find_pool()
            context = scheduler.context(request.shape, pool, now)
            context.waited_s = request.waited_s(now)
            best = scheduler.choose(scheduler.candidates(request.shape, pool, context), context)
        except ApiError as error:
            self._resolve(request, error, HoldOutcome.NO_WORKER, now)
        else:
            self._send(request, best, outcome, context)

    def _send(
        self, request: HeldRequest, prefill: Candidate, outcome: HoldOutcome, context: SchedulingContext
    ) -> None:
        result: Booking | ApiError
        try:
            result = self._book(request.shape, request.pool, prefill, context)
        except ApiError as error:
            result, outcome = error, HoldOutcome.SHED if error.status == 429 else HoldOutcome.NO_WORKER
        self._resolve(request, result, outcome, context.now)

    def _resolve(
        self, request: HeldRequest, result: Booking | ApiError, outcome: HoldOutcome, now: float
    ) -> None:
        self._dequeue(request, outcome, now)
        request.on_result(result)

    def _dequeue(self, request: HeldRequest, outcome: HoldOutcome, now: float) -> None:
        if queue := request.queue:
            queue.remove(request)
            if not queue.requests:
                stats = next(stats for stats, each in self.queues.items() if each is queue)
                self._emptied[stats] = self.queues.pop(stats)
        self.held -= 1
        self.fair_queue.note_room()
        self.holds[outcome] += 1
        self.held_s += now - request.arrived_at
