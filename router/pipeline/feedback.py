"""Tells the fleet what each attempt has shown about its workers, and decides whether to try again."""

import time

from kvrouter.router.handoff.exchange import Exchange
from kvrouter.router.handoff.leg import Fault, LegError
from kvrouter.router.health.fleet import Fleet
from kvrouter.router.http.errors import MaybeUnreachableError
from kvrouter.router.pipeline.failover import Failover, NoRetry
from kvrouter.router.pipeline.reply import Reply
from kvrouter.router.pipeline.traffic_stats import TrafficStats
from kvrouter.router.stats.warnings import WorkerWarning

# The engine did none of the prefill that we had booked on it.
_NO_WORK_DONE = (Fault.BAD_REQUEST, Fault.BUSY, Fault.UNREACHABLE, Fault.NOT_FOUND)
# Probes, canaries or the operator decide when such a worker is back, so outlier detection leaves it alone.
_NOT_FOR_OUTLIERS = (Fault.UNREACHABLE, Fault.HUNG, Fault.DRAINED)


class Feedback:
    def __init__(self, fleet: Fleet, stats: TrafficStats) -> None:
        self._fleet = fleet
        self._stats = stats

    def output_began(self, exchange: Exchange, failover: Failover) -> None:
        """The request has got output, so its earlier failures were the workers' fault."""
        prefill, decode = exchange.prefill.worker, exchange.decode.worker
        prefill.outliers.failures_in_a_row = decode.outliers.failures_in_a_row = 0
        if not failover.is_for_break:  # A request that breaks streams may yet break this one.
            self._blame_earlier_failures(exchange, failover)
        if not exchange.booking.is_whole:
            prefill.outliers.served()
            decode.warn(WorkerWarning.TRANSFERS_FAILING, None)
        elif any(decode is receiver for _, receiver in failover.transfers):
            cause = failover.errors[-1].cause
            decode.warn(
                WorkerWarning.TRANSFERS_FAILING, f"it serves alone, but not after a hand-off: {cause}"
            )

    def _blame_earlier_failures(self, exchange: Exchange, failover: Failover) -> None:
        now = time.monotonic()
        for worker in failover.succeeded({exchange.prefill.worker, exchange.decode.worker}, now):
            self._fleet.count_failure(worker, now)

    def reply_ended(self, exchange: Exchange, reply: Reply) -> None:
        for failover in reply.resumption.failovers if reply.resumption else ():
            self._blame_earlier_failures(exchange, failover)
        if reply.was_aborted:
            self._fleet.count_failure(exchange.decode.worker, time.monotonic())
        else:
            exchange.decode.worker.outliers.served()
        exchange.hits.count(self._stats.predictions)

    def stream_failed(self, error: LegError) -> None:
        """The client has had output, and gets this error. The worker had accepted the request."""
        error.rank.worker.faults[error.fault] += 1
        self._fleet.count_failure(error.rank.worker, time.monotonic())
        self._stats.retries_refused[NoRetry.OUTPUT_SENT] += 1

    def leg_failed(self, error: LegError, exchange: Exchange, failover: Failover) -> bool:
        """An attempt has failed before it had output for the client. Returns whether another follows."""
        worker, now = error.rank.worker, time.monotonic()
        if error.fault in _NO_WORK_DONE:
            exchange.booking.refused(now)
        if error.fault is Fault.BAD_REQUEST:  # The request is at fault, and any worker would refuse it.
            return False
        if error.fault is not Fault.DRAINED:
            worker.faults[error.fault] += 1
        if error.fault is Fault.UNREACHABLE:
            self._fleet.report_unreachable(worker, error.cause, error.kind is not MaybeUnreachableError)
        if error.fault not in _NOT_FOR_OUTLIERS:
            worker.outliers.failures_in_a_row += 1
            self._fleet.limit_if_on_probation(worker, now)
        why_final = failover.failed(
            error, None if exchange.booking.is_whole else exchange.prefill.worker, now
        )
        if why_final:
            self._stats.retries_refused[why_final] += 1
        return why_final is None
