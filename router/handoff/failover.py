"""Decides whether a failed request is tried again, and where. No I/O here."""

from collections import Counter
from collections.abc import Iterator

from router.config.worker_spec import Role
from router.handoff.leg import Fault, LegError
from router.workers.catalog import Offer
from router.workers.worker import Worker

# Only a worker that answers can be stormed. One that is gone or hung is taken out, which ends its retries.
_BUDGETED = (Fault.BUSY, Fault.SERVER_ERROR, Fault.BROKEN)
_BLAMED = (Fault.SERVER_ERROR, Fault.BROKEN, Fault.NO_REPLY)
_TRIES_PER_WORKER = 2
_BUDGET = 50
_EARNED_PER_REQUEST = 0.1
_EARNED_PER_SECOND = 1.0


class RetryBudget:
    """Pays for retries that fail too. Those that save a request are free, however many there are."""

    def __init__(self) -> None:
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
        self.was_split = False
        """The last attempt that failed was a hand-off."""
        self._budget = budget
        self._max_retries = max_retries
        self._wasted = 0
        self._spent: set[Worker] = set()
        budget.add(_EARNED_PER_REQUEST)

    def failed(self, error: LegError, was_whole: bool, now: float) -> str | None:
        """Returns why there is no retry, if there is none."""
        if self.errors and self.errors[-1].fault in _BUDGETED:
            self._wasted += 1
            self._budget.add(-1)
        self.errors.append(error)
        self.was_split = not was_whole
        # A hand-off can fail through its peer, and a connection by chance. Anything else would repeat.
        if error.fault in (Fault.BUSY, Fault.HUNG) or (was_whole and error.fault is Fault.SERVER_ERROR):
            self._spent.add(error.rank.worker)
        # An attempt that reached no engine cost nothing, and has taken its worker out.
        if sum(each.fault is not Fault.UNREACHABLE for each in self.errors) > self._max_retries:
            return "max_retries"
        return "budget" if error.fault in _BUDGETED and not self._budget.has_room(now) else None

    def succeeded(self, workers: set[Worker]) -> set[Worker]:
        """Returns those to blame. Only success elsewhere shows that the request was not at fault."""
        self._budget.add(self._wasted)
        return {error.rank.worker for error in self.errors if error.fault in _BLAMED} - workers

    def narrow(self, offer: Offer, can_split: bool) -> Offer | None:
        """The part of the offer that the next attempt should use. None if nothing is worth trying."""
        if not self.errors and offer.serves(can_split):
            return offer
        for avoided in self._worth_avoiding(offer):
            narrowed = offer.without(avoided)
            if narrowed.serves(can_split) and not (
                narrowed.is_decode_alone and can_split and offer.prefill and self._must_stay_split
            ):
                return narrowed
        return None

    @property
    def _must_stay_split(self) -> bool:
        """A busy prefill worker is holding back the fleet, and one lost connection means nothing."""
        faults = [error.fault for error in self.errors if error.rank.worker.spec.role is Role.PREFILL]
        return Fault.BUSY in faults or faults == [Fault.NO_REPLY]

    def _worth_avoiding(self, offer: Offer) -> Iterator[set[Worker]]:
        """From the most that we would like to avoid, to the least that we must."""
        tries = Counter(error.rank.worker for error in self.errors)
        yield {*tries, *(worker for worker in offer.members if worker.is_shunned)}
        yield set(tries)
        yield self._spent | {worker for worker, count in tries.items() if count >= _TRIES_PER_WORKER}
        # What keeps failing on decode may be the transfer, so let it try once without one.
        prefill = {worker for worker in offer.members if worker.spec.role is Role.PREFILL}
        decode = {
            w for w, count in tries.items() if w.spec.role is Role.DECODE and count == _TRIES_PER_WORKER
        }
        yield self._spent | prefill | (tries.keys() - decode)
