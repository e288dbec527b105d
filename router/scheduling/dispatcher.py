"""Holds requests until the rank that suits them is about to be free. It does no I/O, and is handed its time.

Call `advance` at `wake_at`, and soon after `on_change`.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from kvrouter.router.errors import ApiError
from kvrouter.router.scheduling.booking import Booking, Decision, RequestShape
from kvrouter.router.scheduling.candidates import Candidate, ModelStats, SchedulingContext
from kvrouter.router.scheduling.free_ranks import FreeRanks, can_take, claim
from kvrouter.router.scheduling.load import utilisation
from kvrouter.router.scheduling.queue import HeldRequest, ModelQueue
from kvrouter.router.scheduling.scheduler import Scheduler
from kvrouter.router.scheduling.shedding import Refusal, against_holding, against_sending
from kvrouter.router.workers.model_pool import ModelPool

MAX_HELD = 4096
LONGEST_HOLD_TARGETS = 8
WALK_DEPTH = 64
_PASSED_FOR_A_BATCH = 2
_SWEEP_TARGETS = 0.05
_FORCED_AT_ONCE = 4


@dataclass(slots=True)
class Forecast:
    decision: Decision
    action: Literal["send", "hold", "shed"]
    priority: int
    requests_ahead: int
    lead_s: float


class Dispatcher:
    def __init__(self, scheduler: Scheduler, shed: bool, on_change: Callable[[], None]) -> None:
        self.wake_at = math.inf
        self.held = 0
        self.held_s = 0.0
        self.holds: Counter[str] = Counter()
        """Holds that have ended, by how."""
        self.shed: Counter[str] = Counter()
        self._scheduler = scheduler
        self._sheds = shed
        self._on_change = on_change
        self._lines: dict[ModelStats, ModelQueue] = {}
        self._sweep_at = 0.0

    def submit(
        self, shape: RequestShape, find_pool: Callable[[], ModelPool], now: float
    ) -> Booking | HeldRequest:
        """A request's `on_result` is called later, unless it is withdrawn. Raises ApiError to refuse."""
        scheduler, pool = self._scheduler, find_pool()
        context = scheduler.context(shape, pool, now)
        candidates = scheduler.candidates(shape, pool, context)
        line, may_hold = self._lines.get(context.stats), self._may_hold(shape, pool, context)
        if line is None or not may_hold:
            best = scheduler.choose(candidates, context)
            if not may_hold or can_take(best, context):
                return self._book(shape, pool, best, context)
        if scheduler.may_bypass:
            best = scheduler.choose(candidates, context)
            if scheduler.pair(shape, pool, best, context).prefill is not best:
                return self._book(shape, pool, best, context)
        request = HeldRequest(shape, find_pool, pool, candidates, now)
        request.take_order(context)
        if refusal := self._against_holding(request, line, context):
            raise self._refuse(refusal)
        if self.held >= MAX_HELD:
            longest = max(self._lines.values(), key=lambda each: len(each.requests))
            self._force(longest.requests[0], "queue_full", now)
        line = self._lines.setdefault(context.stats, line or ModelQueue(self._note_change))
        line.add(request)
        line.watch(shape, pool)
        self.held += 1
        self._on_change()
        return request

    def withdraw(self, request: HeldRequest, now: float) -> None:
        """Its client has left. Safe to repeat."""
        if request.line:
            self._end_hold(request, "client_left", now)
            self._note_change()

    def follow_fleet(self, now: float) -> None:
        """Workers have come or gone. A request's candidates are renewed only when its turn comes."""
        for line in list(self._lines.values()):
            line.forget_ranks()
            for request in list(line.requests):
                try:
                    line.watch(request.shape, request.find_pool())
                except ApiError as error:
                    self._settle(request, error, "no_worker", now)
        self._note_change()

    def advance(self, now: float) -> None:
        if now >= self._sweep_at:
            self._sweep_at = now + _SWEEP_TARGETS * self._scheduler.ttft_target_s
            self._sweep(now)
        wake_at = min([self._sweep_at, *(self._walk(*each, now) for each in list(self._lines.items()))])
        self.wake_at = wake_at if self.held else math.inf

    def forecast(self, shape: RequestShape, pool: ModelPool, now: float) -> Forecast:
        """What `submit` would do. It books nothing."""
        scheduler = self._scheduler
        context = scheduler.context(shape, pool, now)
        request = HeldRequest(shape, lambda: pool, pool, scheduler.candidates(shape, pool, context), now)
        request.take_order(context)
        may_hold = self._may_hold(shape, pool, context)
        line = self._lines.get(context.stats) if may_hold else None
        ahead = line.ahead_of(request) if line else []
        for earlier in ahead[:WALK_DEPTH]:
            earlier.refresh()
            claim(scheduler.choose(earlier.candidates, context), context)
        decision = scheduler.explain(shape, pool, context)
        action: Literal["send", "hold", "shed"]
        if may_hold and not can_take(decision.prefill, context):
            action = "shed" if self._against_holding(request, line, context) else "hold"
        else:
            action = "shed" if self._sheds and against_sending(decision, line is None, context) else "send"
        return Forecast(decision, action, shape.priority, len(ahead), context.stats.speed.lead_s)

    def _may_hold(self, shape: RequestShape, pool: ModelPool, context: SchedulingContext) -> bool:
        if not self._scheduler.weighs_cache_and_wait:
            return False
        if pool.unsplit:
            # Only a stream shows when an unsplit worker's prefill ends.
            return shape.is_streamed and (context.stats.speed.is_learnt or self._sheds)
        return shape.can_split and bool(pool.prefill)

    def _against_holding(
        self, request: HeldRequest, line: ModelQueue | None, context: SchedulingContext
    ) -> Refusal | None:
        if not self._sheds:
            return None
        return against_holding(
            request, line.ahead_of(request) if line else [], self.held >= MAX_HELD, context
        )

    def _book(
        self, shape: RequestShape, pool: ModelPool, prefill: Candidate, context: SchedulingContext
    ) -> Booking:
        decision = self._scheduler.pair(shape, pool, prefill, context)
        if self._sheds and (refusal := against_sending(decision, context.stats not in self._lines, context)):
            raise self._refuse(refusal)
        return self._scheduler.commit(shape, pool, decision, context)

    def _refuse(self, refusal: Refusal) -> ApiError:
        self.shed[refusal.reason] += 1
        return refusal.as_error()

    def _note_change(self) -> None:
        if self.held:
            self._on_change()

    def _walk(self, stats: ModelStats, line: ModelQueue, now: float) -> float:
        """Give each request its best rank, in order, while some rank is open. Returns when to repeat."""
        scheduler, ranks = self._scheduler, list(line.ranks)
        context = SchedulingContext(
            now, scheduler.ttft_target_s, stats, utilisation(ranks, now), scheduler.replicas
        )
        free_ranks = FreeRanks(ranks, context)
        if free_ranks.free:
            line.reorder_front(WALK_DEPTH, context)
        passed: list[HeldRequest] = []
        for request in line.requests[:WALK_DEPTH]:
            if not (free_ranks.free or (free_ranks.batching and len(passed) < _PASSED_FOR_A_BATCH)):
                return free_ranks.next_at
            if not self._follows_pool(request, context):
                continue
            context.age_s = now - request.arrived_at
            best = scheduler.choose(line.candidates_of(request, free_ranks.free), context)
            if can_take(best, context):
                self._send(request, best, "rank_free", context)
                free_ranks.note_sent(best.rank)
            else:
                claim(best, context)
                free_ranks.note_claimed(best.rank)
                passed.append(request)
        if not free_ranks.free or len(line.requests) == len(passed):
            return free_ranks.next_at
        # Those further back may want the free ranks, so the front must not stand in their way.
        for request in passed[: max(0, len(passed) - WALK_DEPTH * 7 // 8)]:
            self._force(request, "in_the_way", now)
        return now

    def _follows_pool(self, request: HeldRequest, context: SchedulingContext) -> bool:
        """False if a change in the fleet has ended its hold."""
        try:
            if (pool := request.find_pool()) is request.pool:
                return True
            request.pool, request.candidates = pool, self._scheduler.candidates(request.shape, pool, context)
        except ApiError as error:
            self._settle(request, error, "no_worker", context.now)
            return False
        if not self._may_hold(request.shape, pool, context):
            self._force(request, "fleet_changed", context.now)
        return request.line is not None

    def _sweep(self, now: float) -> None:
        """End the holds that have lasted too long."""
        target_s = self._scheduler.ttft_target_s
        for stats, line in list(self._lines.items()):
            if self._sheds:
                for request in list(line.requests):
                    age_s = now - request.arrived_at
                    if age_s + request.work_s * stats.speed.is_learnt > target_s:
                        self._settle(request, self._refuse(Refusal("ttft_target", age_s)), "shed", now)
            else:
                since = now - LONGEST_HOLD_TARGETS * target_s
                overdue = [each for each in line.requests if each.arrived_at <= since]
                for request in overdue[:_FORCED_AT_ONCE]:
                    self._force(request, "held_too_long", now)
                if len(overdue) > _FORCED_AT_ONCE:
                    self._sweep_at = now

    def _force(self, request: HeldRequest, why: str, now: float) -> None:
        """Let it wait in an engine instead."""
        scheduler = self._scheduler
        try:
            request.pool = pool = request.find_pool()
            context = scheduler.context(request.shape, pool, now)
            context.age_s = now - request.arrived_at
            best = scheduler.choose(scheduler.candidates(request.shape, pool, context), context)
        except ApiError as error:
            self._settle(request, error, "no_worker", now)
        else:
            self._send(request, best, why, context)

    def _send(self, request: HeldRequest, prefill: Candidate, why: str, context: SchedulingContext) -> None:
        try:
            booking = self._book(request.shape, request.pool, prefill, context)
        except ApiError as error:
            self._settle(request, error, "shed" if error.status == 429 else "no_worker", context.now)
        else:
            self._settle(request, booking, why, context.now)

    def _settle(self, request: HeldRequest, result: Booking | ApiError, why: str, now: float) -> None:
        self._end_hold(request, why, now)
        request.on_result(result)

    def _end_hold(self, request: HeldRequest, why: str, now: float) -> None:
        if line := request.line:
            line.remove(request)
            if not line.requests:
                self._lines = {stats: each for stats, each in self._lines.items() if each is not line}
        self.held -= 1
        self.holds[why] += 1
        self.held_s += now - request.arrived_at
