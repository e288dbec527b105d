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

# Only a worker that answers can be stormed. One that is gone or hung is avoided, which ends its retries.
_BUDGETED = (Fault.BUSY, Fault.SERVER_ERROR, Fault.BROKEN, Fault.NOT_FOUND)
_COUNTED = (Fault.SERVER_ERROR, Fault.BROKEN, Fault.NO_REPLY)
# A transfer that fails shows on decode in these ways, whichever side is at fault.
_OF_TRANSFERS = (Fault.SERVER_ERROR, Fault.BROKEN)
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
    """Pays for retries that fail too. Those that save a request are free, however many there are."""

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
    """The attempts of one request."""

    def __init__(self, budget: RetryBudget, max_retries: int) -> None:
        self.errors: list[LegError] = []
        self.transfers: list[tuple[Worker, Worker]] = []
        """The prefill and decode workers of each attempt that may have failed in its transfer."""
        self._budget = budget
        self._retries_left = max_retries
        self._wasted = 0
        self._spent: set[Worker] = set()
        budget.add(_EARNED_PER_REQUEST)

    def failed(self, error: LegError, prefill: Worker | None, now: float) -> NoRetry | None:
        """`prefill` is None unless it was a hand-off. Returns why there is no retry, if there is none."""
        worker = error.rank.worker
        if self.errors and self.errors[-1].fault in _BUDGETED:
            self._wasted += 1
            self._budget.add(-1)
        self.errors.append(error)
        if prefill is not None and prefill is not worker and error.fault in _OF_TRANSFERS:
            self.transfers.append((prefill, worker))
        # A hand-off can fail through its peer, and a connection by chance. Anything else would repeat.
        would_repeat = error.fault in (Fault.BUSY, Fault.NOT_FOUND) or error.kind is SilenceError
        if would_repeat or (prefill is None and error.fault is Fault.SERVER_ERROR):
            self._spent.add(worker)
        # An attempt that reached no engine cost nothing, and one that we ended for its lease did not fail.
        self._retries_left -= error.fault is not Fault.UNREACHABLE and error.kind is not LeaseLapsingError
        if self._retries_left < 0:
            return NoRetry.MAX_RETRIES
        if error.fault not in _BUDGETED or self._budget.has_room(now):
            return None
        # While others are being served, it is bad prompts that have emptied the budget, and not an outage.
        is_first_fault = len(self.errors) == 1 and error.fault is not Fault.BUSY
        return None if is_first_fault and now < self._budget.served_at + _WORKING_FLEET_S else NoRetry.BUDGET

    def succeeded(self, workers: set[Worker], now: float) -> set[Worker]:
        """Returns those to blame. Only success elsewhere shows that the request was not at fault."""
        self._budget.served_at = now
        if not self.errors:
            return set()
        self._budget.add(self._wasted)
        blamed = {error.rank.worker for error in self.errors if error.fault in _COUNTED}
        # A transfer's failure is the sender's, once one of its receivers has shown that it works.
        senders = {
            prefill
            for prefill, decode in self.transfers
            if prefill not in workers and not decode.outliers.failures_in_a_row
        }
        blamed = blamed - {decode for prefill, decode in self.transfers if prefill in senders} | senders
        return blamed - workers

    def narrow(self, pool: ModelPool, can_split: bool) -> ModelPool | None:
        """The part of the offer that the next attempt should use. None if nothing is worth trying."""
        if not self.errors and pool.serves(can_split):
            return pool
        narrowed = self._best(pool, can_split, pool.suspects)
        return self._best(pool, can_split, ()) if narrowed is None and pool.suspects else narrowed

    def can_move(self, pool: ModelPool, can_split: bool) -> bool:
        """Whether a further attempt would be made, and on ranks that are not under suspicion."""
        return self._retries_left > 0 and self._best(pool, can_split, pool.suspects) is not None

    def _best(self, pool: ModelPool, can_split: bool, suspects: Avoided) -> ModelPool | None:
        must_split = can_split and pool.prefill and self._must_stay_split
        for avoided in self._worth_avoiding(pool):
            narrowed = pool.without({*avoided, *suspects})
            if narrowed.serves(can_split) and not (must_split and narrowed.is_decode_alone):
                return narrowed
        return None

    @property
    def _suspect_senders(self) -> set[Worker]:
        senders = Counter(prefill for prefill, _ in self.transfers)
        return {prefill for prefill, count in senders.items() if count >= _TRIES_PER_WORKER}

    @property
    def _must_stay_split(self) -> bool:
        """A busy prefill worker is holding back the fleet, and one lost connection means nothing."""
        faults = [error.fault for error in self.errors if error.rank.worker.spec.role is Role.PREFILL]
        return Fault.BUSY in faults or faults == [Fault.NO_REPLY]

    def _worth_avoiding(self, pool: ModelPool) -> Iterator[set[Worker]]:
        """From the most that we would like to avoid, to the least that we must."""
        # A rank that the request was moved from is avoided as a suspect, and only while it is one.
        tries = Counter(error.rank.worker for error in self.errors if error.kind is not MovedError)
        # These may be as slow again, which is harmless without a transfer.
        too_slow = {error.rank.worker for error in self.errors if error.kind is LeaseLapsingError}
        used_up = (
            self._spent | too_slow | {each for each, count in tries.items() if count >= _TRIES_PER_WORKER}
        )
        receivers = too_slow | {decode for _, decode in self.transfers if tries[decode] == _TRIES_PER_WORKER}
        all_prefill = {worker for worker in pool.members if worker.spec.role is Role.PREFILL}
        without_transfer = all_prefill | self._spent | (used_up - receivers)
        if self._retries_left == 0 and len(self.transfers) > 1:
            yield all_prefill | tries.keys()
            yield without_transfer
        unlikely = self._suspect_senders | tries.keys()
        shunned = {worker for worker in pool.members if worker.is_ejected}
        failing = shunned | {worker for worker in pool.members if worker.outliers.failures_in_a_row}
        if len(self.errors) > 1:  # Workers that fail look the idlest, so go where replies are running.
            yield unlikely | failing | {worker for worker in pool.members if _is_idle(worker)}
        yield unlikely | failing
        yield unlikely | shunned
        yield unlikely
        senders = {prefill for prefill, _ in self.transfers}
        if pool.without(used_up | senders).prefill:
            yield used_up | senders
        yield used_up | self._suspect_senders
        yield used_up
        yield without_transfer


def _is_idle(worker: Worker) -> bool:
    return worker.spec.role is not Role.PREFILL and all(rank.progress.is_idle for rank in worker.ranks)
