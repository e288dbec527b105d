"""Gets one request served: schedule, hand off, relay, and again elsewhere until its first output."""

import time
from collections.abc import Callable
from functools import partial

from kvrouter.router.app.router import Router
from kvrouter.router.errors import ApiError, drop_tracebacks
from kvrouter.router.handoff.connector import run_legs
from kvrouter.router.handoff.exchange import Exchange, Request
from kvrouter.router.handoff.leg import Fault, LegError
from kvrouter.router.handoff.splitting import has_several_outputs
from kvrouter.router.http.errors import MaybeUnreachableError
from kvrouter.router.http.headers import REQUEST_ID, Headers
from kvrouter.router.pipeline.failover import Failover
from kvrouter.router.pipeline.reply import Reply
from kvrouter.router.pipeline.stopwatch import Stopwatch
from kvrouter.router.pipeline.traffic_stats import TrafficStats
from kvrouter.router.protocol.body import Body
from kvrouter.router.scheduling.booking import Booking, RequestShape
from kvrouter.router.stats.warnings import WorkerWarning
from kvrouter.router.workers.model_pool import ModelPool


async def serve(router: Router, stats: TrafficStats, request: Request, reply: Reply) -> None:
    if request.api.limits and request.body.get("stream") is True:
        reply.keep_alive(router.settings.keep_alive_interval)
    try:
        await _attempt_until_served(router, stats, request, reply)
    finally:
        reply.end_keep_alive()


async def _attempt_until_served(router: Router, stats: TrafficStats, request: Request, reply: Reply) -> None:
    job = await _job_for(router, request)
    request.is_one_sequence = not has_several_outputs(request.body)
    request.body.drop_decoded()
    failover = Failover(router.retry_budget, router.settings.max_retries)
    find_pool = partial(_pool_of, router, request.body, job, failover)
    can_move = partial(_can_move, router, request.body, job, failover)
    while True:
        asked_at = time.monotonic()
        booking = await _book(router, request, job, find_pool, is_retry=bool(failover.errors))
        stopwatch = _note_booking(stats, request, booking, len(failover.errors) + 1, asked_at)
        reply.headers = [(REQUEST_ID, request.id), *_routing_headers(booking)]
        router.fleet.limit_if_on_probation(booking.prefill.rank.worker, asked_at)
        router.fleet.limit_if_on_probation(booking.decode.rank.worker, asked_at)
        if failover.errors:
            router.retries[failover.errors[-1].fault] += 1
        exchange = Exchange(router.services, request, booking, bool(failover.errors), can_move)
        try:
            leg = await run_legs(exchange)
            try:
                _count_failures(router, exchange, failover)
                await reply.relay(leg, exchange, stopwatch)
            except LegError as error:
                leg.close(error.fault)
                raise
            finally:
                leg.close()
            if reply.was_aborted:
                router.fleet.count_failure(exchange.decode.worker, time.monotonic())
            else:
                exchange.decode.worker.outliers.served()
            exchange.hits.count(stats.predictions)
            return
        except LegError as error:
            if not _may_retry(router, error, booking, None if reply.has_output else failover):
                raise
            drop_tracebacks(error)
        finally:
            booking.release(time.monotonic())
        if failover.errors[-1].fault is Fault.NOT_FOUND:  # An adapter may have moved to another worker.
            await router.model_lookup.refresh()


async def _job_for(router: Router, request: Request) -> RequestShape:
    span = request.span and request.span.child("tokenize")
    try:
        return await router.job_for(request.api, request.body, request.headers)
    finally:
        if span:
            span.end()


async def _book(
    router: Router, request: Request, job: RequestShape, find_pool: Callable[[], ModelPool], is_retry: bool
) -> Booking:
    span = request.span and request.span.child("schedule")
    try:
        if is_retry:  # It has had its turn in the queue.
            booking = router.scheduler.book(job, find_pool(), time.monotonic())
        else:
            booking = await router.admission.book(job, find_pool)
        if span:
            tokens, cached = booking.prefill.prompt.length, booking.prefill.cached_tokens
            span.note({"kvrouter.prompt_tokens": tokens, "kvrouter.predicted_cached_tokens": cached})
        return booking
    finally:
        if span:
            span.end()


def _note_booking(
    stats: TrafficStats, request: Request, booking: Booking, attempt: int, asked_at: float
) -> Stopwatch:
    now, latencies = time.monotonic(), stats.latencies_of(booking.prefill.rank.worker.facts.base_model)
    if attempt == 1:
        latencies["request_queue_time"].observe(now - asked_at)
    stats.decisions.add(request.id, request.api.path, attempt, now - asked_at, booking)
    return Stopwatch(latencies, stats.finish_reasons, request.arrived_at, now)


def _pool_of(router: Router, body: Body, job: RequestShape, failover: Failover) -> ModelPool:
    """Read afresh, since the fleet may have changed while we waited for tokens or for an attempt."""
    try:
        pool = failover.narrow(router.pool_for(job, body), job.can_split)
    except ApiError:
        if not failover.errors:
            raise
        pool = None
    if pool is not None:
        return pool
    if not failover.errors:
        raise ApiError(503, "no_worker", "No ready worker can serve this request.")
    router.retries_refused["no_other_worker"] += 1
    raise failover.errors[-1]


def _can_move(router: Router, body: Body, job: RequestShape, failover: Failover) -> bool:
    try:
        return failover.can_move(router.pool_for(job, body), job.can_split)
    except ApiError:
        return False


def _may_retry(router: Router, error: LegError, booking: Booking, failover: Failover | None) -> bool:
    worker, now = error.rank.worker, time.monotonic()
    if (
        error.fault in (Fault.REFUSED, Fault.BUSY, Fault.UNREACHABLE, Fault.NOT_FOUND)
        and failover is not None
    ):
        booking.refused(now)
    if error.fault is Fault.REFUSED:
        return False
    worker.faults[error.fault] += 1
    if error.fault is Fault.UNREACHABLE:
        router.fleet.report_unreachable(worker, error.cause, error.kind is not MaybeUnreachableError)
    if failover is None:  # It took the request and then broke off, so the request is not at fault.
        router.fleet.count_failure(worker, now)
    elif error.fault not in (Fault.UNREACHABLE, Fault.HUNG):  # Probes and canaries watch over those.
        worker.outliers.failures_in_a_row += 1
        router.fleet.limit_if_on_probation(worker, now)
    prefill = None if booking.is_whole else booking.prefill.rank.worker
    refusal = "output_sent" if failover is None else failover.failed(error, prefill, now)
    if refusal:
        router.retries_refused[refusal] += 1
    return not refusal


def _count_failures(router: Router, exchange: Exchange, failover: Failover) -> None:
    served = {exchange.prefill.worker, exchange.decode.worker}
    router.retry_budget.served_at = time.monotonic()
    for worker in served:
        worker.outliers.failures_in_a_row = 0
    if not exchange.booking.is_whole:
        exchange.prefill.worker.outliers.served()
        exchange.decode.worker.warn(WorkerWarning.TRANSFERS_FAILING, None)
    if not failover.errors:
        return
    for worker in failover.succeeded(served):
        router.fleet.count_failure(worker, time.monotonic())
    decode = exchange.decode.worker
    if exchange.booking.is_whole and any(decode is receiver for _, receiver in failover.transfers):
        cause = failover.errors[-1].cause
        decode.warn(WorkerWarning.TRANSFERS_FAILING, f"it serves alone, but not after a hand-off: {cause}")


def _routing_headers(booking: Booking) -> Headers:
    return [
        (b"x-kvrouter-prefill", booking.prefill.rank.worker.id.encode()),
        (b"x-kvrouter-decode", booking.decode.rank.worker.id.encode()),
        (b"x-kvrouter-cached-tokens", b"%d" % booking.prefill.cached_tokens),
    ]
