"""Decides whether a failed request is tried again, and where. No I/O here."""

import math
from collections import Counter
from collections.abc import Iterator
from enum import StrEnum, auto

from kvrouter.router.config.worker_spec import Role
from kvrouter.router.handoff.leg import Fault, LegError
from kvrouter.router.http.errors import LeaseLapsingError, MovedError, SilenceError
from kvrouter.router.workers.model_pool import Avoided, ModelPool
from kvrouter.router.workers.worker import Worker

# Retries after these faults draw on the budget, since they add load to workers that may be overloaded.
_BUDGETED = (Fault.BUSY, Fault.SERVER_ERROR, Fault.BROKEN, Fault.NOT_FOUND)
# These count against a worker, once another worker has served the request.
_COUNTED = (Fault.SERVER_ERROR, Fault.BROKEN, Fault.NO_REPLY)
# A failed KV transfer shows on decode as one of these, whichever side is at fault.
_TRANSFER_FAULTS = (Fault.SERVER_ERROR, Fault.BROKEN)
_TRIES_PER_WORKER = 2
_BUDGET = 50
_EARNED_PER_REQUEST = 0.1
_EARNED_PER_SECOND = 1.0
_WORKING_FLEET_S = 5.0


class NoRetry(StrEnum):
    """Why a failure was final."""

    OUTPUT_SENT = auto()
    MAX_RETRIES = auto()
    BUDGET = auto()
    NO_OTHER_WORKER = auto()


class RetryBudget:
    """Only a retry that also fails uses the budget. One that saves its request is free."""

    def __init__(self) -> None:
        self.served_at = -math.inf
        self._balance = float(_BUDGET)
        self._earned_at = 0.0

    def has_room(self, now: float) -> bool:
        self.add((now - self._earned_at) * _EARNED_PER_SECOND)
        self._earned_at = now
        return self._balance >= 1

    def add(self, retries: float) -> None:
        self._balance = max(0.0, min(_BUDGET, self._balance + retries))


class Failover:
    """The failed attempts of one request, and the workers that its next attempt should avoid."""

    def __init__(self, budget: RetryBudget, max_retries: int, kind: str | None = None) -> None:
        """`kind` is given for the rest of a broken stream, which only its own kind of engine can serve."""
        self.errors: list[LegError] = []
        self.transfers: list[tuple[Worker, Worker]] = []
        """The prefill and decode workers of each attempt that may have failed in its transfer."""
        self._budget = budget
        self._kind = kind
        self._retries_left = max_retries
        self._failed_retries = 0
        self._ruled_out: set[Worker] = set()
        self.is_for_break = kind is not None
        budget.add(0 if self.is_for_break else _EARNED_PER_REQUEST)

    def failed(self, error: LegError, prefill: Worker | None, now: float) -> NoRetry | None:
        """`prefill` is None unless it was a hand-off. Returns why there is no retry, if there is none."""
        worker = error.rank.worker
        if self.errors and self.errors[-1].fault in _BUDGETED:
            self._failed_retries += 1
            self._budget.add(-1)
        self.errors.append(error)
        if prefill is not None and prefill is not worker and error.fault in _TRANSFER_FAULTS:
            self.transfers.append((prefill, worker))
        # These would repeat on the same worker, unlike a lost connection or a failed transfer.
        would_repeat = error.fault in (Fault.BUSY, Fault.NOT_FOUND) or error.kind is SilenceError
        if would_repeat or (prefill is None and error.fault is Fault.SERVER_ERROR):
            self._ruled_out.add(worker)
        # An attempt is free if it reached no engine, or if we ended it because its KV lease was lapsing.
        if error.fault is not Fault.UNREACHABLE and error.kind is not LeaseLapsingError:
            self._retries_left -= 1
        if self._retries_left < 0:
            return NoRetry.MAX_RETRIES
        if error.fault not in _BUDGETED or self._budget.has_room(now):
            return None
        # If other requests are being served, bad prompts have emptied the budget and there is no outage.
        is_first_fault = len(self.errors) == 1 and error.fault is not Fault.BUSY
        return None if is_first_fault and now < self._budget.served_at + _WORKING_FLEET_S else NoRetry.BUDGET

    def succeeded(self, workers: set[Worker], now: float) -> set[Worker]:
        """`workers` have served the request. Returns the workers whose earlier failures were their own."""
        self._budget.served_at = now
        if not self.errors:
            return set()
        self._budget.add(self._failed_retries)
        at_fault = {error.rank.worker for error in self.errors if error.fault in _COUNTED}
        # A transfer's failure is the sender's, once one of its receivers has shown that it works.
        senders = {
            prefill
            for prefill, decode in self.transfers
            if prefill not in workers and not decode.outliers.failures_in_a_row
        }
        receivers = {decode for prefill, decode in self.transfers if prefill in senders}
        return ((at_fault - receivers) | senders) - workers

    def narrow(self, pool: ModelPool, can_split: bool) -> ModelPool | None:
        """The part of the pool that the next attempt should use. None if nothing is worth trying."""
        if not self.errors and pool.serves(can_split):
            return pool
        narrowed = self._best(pool, can_split, pool.suspects)
        return self._best(pool, can_split, ()) if narrowed is None and pool.suspects else narrowed

    def can_move(self, pool: ModelPool, can_split: bool) -> bool:
        """Whether a further attempt would be made, and on ranks that are not under suspicion."""
        return self._retries_left > 0 and self._best(pool, can_split, pool.suspects) is not None

    def _best(self, pool: ModelPool, can_split: bool, suspects: Avoided) -> ModelPool | None:
        must_split = can_split and pool.prefill and self._must_stay_split
        unfit = [each for each in pool.members if each.facts.kind != self._kind] if self._kind else []
        for avoided in self._worth_avoiding(pool):
            narrowed = pool.without({*avoided, *suspects, *unfit})
            if narrowed.serves(can_split) and not (must_split and narrowed.is_decode_alone):
                return narrowed
        return None

    @property
    def _suspect_senders(self) -> set[Worker]:
        senders = Counter(prefill for prefill, _ in self.transfers)
        return {prefill for prefill, count in senders.items() if count >= _TRIES_PER_WORKER}

    @property
    def _must_stay_split(self) -> bool:
        """Decode must not take over from a prefill worker that is only overloaded, or lost one connection."""
        faults = [error.fault for error in self.errors if error.rank.worker.spec.role is Role.PREFILL]
        return Fault.BUSY in faults or faults == [Fault.NO_REPLY]

    def _worth_avoiding(self, pool: ModelPool) -> Iterator[set[Worker]]:
        """Sets of workers to leave out, strictest first. The first that leaves a way to serve is used.

        In effect, the next attempt goes to:

        1. a decode worker alone, if it is the last attempt and transfers keep failing;
        2. a worker that this request has not tried, preferably one with no recent failure;
        3. a worker that has failed this request once, in a way that need not repeat;
        4. a decode worker alone, if only its transfers have failed.
        """
        # A rank that the request was moved from is avoided as a suspect, and only while it is one.
        tries = Counter(error.rank.worker for error in self.errors if error.kind is not MovedError)
        # A decode worker that let a KV lease lapse may do so again, so it may only serve the request alone.
        too_slow = {error.rank.worker for error in self.errors if error.kind is LeaseLapsingError}
        used_up = (
            self._ruled_out | too_slow | {each for each, count in tries.items() if count >= _TRIES_PER_WORKER}
        )
        receivers = too_slow | {decode for _, decode in self.transfers if tries[decode] == _TRIES_PER_WORKER}
        all_prefill = {worker for worker in pool.members if worker.spec.role is Role.PREFILL}
        without_transfer = all_prefill | self._ruled_out | (used_up - receivers)
        if self._retries_left == 0 and len(self.transfers) > 1:
            yield all_prefill | tries.keys()
            yield without_transfer
        tried = self._suspect_senders | tries.keys()
        ejected = {worker for worker in pool.members if worker.is_ejected}
        failing = ejected | {worker for worker in pool.members if worker.outliers.failures_in_a_row}
        if len(self.errors) > 1:  # Workers that fail look the idlest, so go where replies are running.
            yield tried | failing | {worker for worker in pool.members if _is_idle(worker)}
        yield tried | failing
        yield tried | ejected
        yield tried
        # Only workers that have failed this request are left, so one gets a second try.
        senders = {prefill for prefill, _ in self.transfers}
        if pool.without(used_up | senders).prefill:
            yield used_up | senders
        yield used_up | self._suspect_senders
        yield used_up
        yield without_transfer


def _is_idle(worker: Worker) -> bool:
    return worker.spec.role is not Role.PREFILL and all(rank.progress.is_idle for rank in worker.ranks)
