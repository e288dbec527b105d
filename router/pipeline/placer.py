"""Books ranks for one attempt at a request. The first attempt waits in the admission queue."""

import time
from functools import partial

from kvrouter.router.errors import ApiError
from kvrouter.router.handoff.exchange import Exchange, Request, Services
from kvrouter.router.handoff.leg import Fault
from kvrouter.router.health.fleet import Fleet
from kvrouter.router.health.model_lookup import ModelLookup
from kvrouter.router.http.headers import Headers
from kvrouter.router.pipeline.failover import Failover, NoRetry, RetryBudget
from kvrouter.router.pipeline.planner import Planner
from kvrouter.router.pipeline.reply import Reply
from kvrouter.router.pipeline.stopwatch import Stopwatch
from kvrouter.router.pipeline.traffic_stats import TrafficStats
from kvrouter.router.protocol.body import Body
from kvrouter.router.scheduling.admission import AdmissionQueue
from kvrouter.router.scheduling.booking import Booking, RequestShape
from kvrouter.router.scheduling.scheduler import Scheduler
from kvrouter.router.workers.model_pool import ModelPool


class Placer:
    def __init__(
        self,
        planner: Planner,
        admission: AdmissionQueue,
        scheduler: Scheduler,
        fleet: Fleet,
        model_lookup: ModelLookup,
        services: Services,
        stats: TrafficStats,
        max_retries: int,
    ) -> None:
        self._planner = planner
        self._admission = admission
        self._scheduler = scheduler
        self._fleet = fleet
        self._model_lookup = model_lookup
        self._services = services
        self._stats = stats
        self._max_retries = max_retries
        self._retry_budget = RetryBudget()

    def new_failover(self) -> Failover:
        return Failover(self._retry_budget, self._max_retries)

    def failover_for_break(self, kind: str) -> Failover:
        """For the rest of a stream on this kind of engine. Even without retries, it gets one attempt."""
        return Failover(self._retry_budget, max(1, self._max_retries), kind)

    async def place(
        self, request: Request, shape: RequestShape, failover: Failover, reply: Reply
    ) -> tuple[Exchange, Stopwatch]:
        """The caller must release the booking. With no rank left, raises the last error or a 503."""
        errors = failover.errors
        if errors and errors[-1].fault is Fault.NOT_FOUND:  # An adapter may have moved to another worker.
            await self._model_lookup.refresh()
        asked_at, entry = time.monotonic(), reply.entry
        entry.queued(asked_at - request.arrived_at)
        booking = await self._book(request, shape, failover)
        now = time.monotonic()
        for side in (booking.prefill, booking.decode):
            self._fleet.limit_if_on_probation(side.rank.worker, now)
        reply.set_routing_headers(_routing_headers(booking))

        stats = self._stats
        latencies = stats.latencies_of(booking.prefill.rank.worker.facts.base_model)
        if errors:
            stats.retries[errors[-1].fault] += 1
        else:
            latencies["request_queue_time"].observe(now - asked_at)
        can_move = partial(self.can_move, request.body, shape, failover)
        entry.placed(booking.decision, shape.home, now - asked_at, failover.is_for_break)
        return (
            Exchange(self._services, request, booking, bool(errors), can_move),
            Stopwatch(latencies, stats.finish_reasons, request.arrived_at, now, entry.timings),
        )

    async def _book(self, request: Request, shape: RequestShape, failover: Failover) -> Booking:
        find_pool = partial(self._pool_for, request.body, shape, failover)
        span = request.span and request.span.child("schedule")
        try:
            if failover.errors:  # A retry has had its turn in the queue.
                booking = self._scheduler.book(shape, find_pool(), time.monotonic())
            else:
                booking = await self._admission.book(shape, find_pool)
            if span:
                tokens, cached = booking.prefill.prompt.length, booking.prefill.cached_tokens
                span.note({"kvrouter.prompt_tokens": tokens, "kvrouter.predicted_cached_tokens": cached})
            return booking
        finally:
            if span:
                span.end()

    def _pool_for(self, body: Body, shape: RequestShape, failover: Failover) -> ModelPool:
        """Looked up each time, since the fleet can change while a request waits."""
        try:
            if pool := failover.narrow(self._planner.pool_for(shape, body), shape.can_split):
                return pool
            raise ApiError(503, "no_worker", "No ready worker can serve this request.")
        except ApiError:
            if not failover.errors:
                raise
        self._stats.retries_refused[NoRetry.NO_OTHER_WORKER] += 1
        raise failover.errors[-1]

    def can_move(self, body: Body, shape: RequestShape, failover: Failover) -> bool:
        try:
            return failover.can_move(self._planner.pool_for(shape, body), shape.can_split)
        except ApiError:
            return False


def _routing_headers(booking: Booking) -> Headers:
    return [
        (b"x-kvrouter-prefill", booking.prefill.rank.worker.id.encode()),
        (b"x-kvrouter-decode", booking.decode.rank.worker.id.encode()),
        (b"x-kvrouter-cached-tokens", b"%d" % booking.prefill.cached_tokens),
    ]
