"""Whether a model's engines can start another request without leaving it in their own queues.

An engine serves its queue in order of arrival, so shares can be kept only while that queue is short. Engines
do not say how many sequences they can run, so each rank's limit follows the queue that health checks show.
"""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

from kvrouter.router.config.worker_spec import Role
from kvrouter.router.scheduling.booking import RequestShape
from kvrouter.router.scheduling.candidates import SchedulingContext
from kvrouter.router.scheduling.scheduler import first_leg_ranks
from kvrouter.router.workers.model_pool import ModelPool
from kvrouter.router.workers.worker import QueueReading, Rank

# An engine may queue as much as it gets through in this time, so that it never waits for the router.
_ENGINE_QUEUE_TARGETS = 0.1
_INITIAL_SLOTS = 16
_SAMPLED_RANKS = 32


@dataclass(slots=True)
class _Limit:
    reading: QueueReading
    slots: float = _INITIAL_SLOTS
    growth: float = _INITIAL_SLOTS
    """It doubles with each reading that shows no queue."""


class Slots:
    def __init__(self) -> None:
        self._limits: WeakKeyDictionary[Rank, _Limit] = WeakKeyDictionary()

    def has_room(self, shape: RequestShape, pool: ModelPool, context: SchedulingContext) -> bool:
        longest_wait_s = _ENGINE_QUEUE_TARGETS * context.ttft_target_s
        is_timed = context.stats.speed.is_learnt  # Holding by a wrong guess would leave GPUs idle.
        for rank in first_leg_ranks(shape, pool):
            if not self._has_slot(rank, pool, context):
                continue
            if rank.worker.spec.role is Role.PREFILL:
                partners = pool.decode.get(pool.pairing(rank.worker))
                if not partners or any(self._has_slot(each, pool, context) for each in partners):
                    return True
                if len(pool.decode) == 1:  # Unsplit ranks come first, and the rest have the same partners.
                    return False
            elif not is_timed or rank.state.load.backlog.wait(context.now) <= longest_wait_s:
                return True
        return False

    def _has_slot(self, rank: Rank, pool: ModelPool, context: SchedulingContext) -> bool:
        if (reading := rank.queue) is None:
            return True
        limit = self._limits.get(rank) or self._limits.setdefault(rank, _Limit(reading))
        if reading.at > limit.reading.at:
            _adjust(limit, reading, _awaiting_prefill(rank, pool), context)
        return rank.sequences < limit.slots


def _adjust(limit: _Limit, reading: QueueReading, awaiting: float, context: SchedulingContext) -> None:
    before, limit.reading = limit.reading, reading
    ended = (reading.routed - before.routed) * context.replicas - (reading.booked - before.booked)
    allowed = max(1.0, ended / (reading.at - before.at) * _ENGINE_QUEUE_TARGETS * context.ttft_target_s)
    waiting = reading.waiting - awaiting
    if waiting <= 0:
        limit.slots = max(limit.slots, reading.booked + limit.growth)
        limit.growth = min(2 * limit.growth, max(_INITIAL_SLOTS, reading.booked))
    else:
        steady = max(1.0, reading.booked - waiting) + allowed
        limit.slots, limit.growth = steady if waiting > allowed else max(limit.slots, steady), allowed


def _awaiting_prefill(rank: Rank, pool: ModelPool) -> float:
    """About how many of a decode rank's requests are still being prefilled. Its engine may list them too."""
    if rank.worker.spec.role is not Role.DECODE or not pool.prefill:
        return 0.0
    sample = pool.prefill[:: len(pool.prefill) // _SAMPLED_RANKS + 1]
    pending = sum([len(each.state.load.backlog.prefills) for each in sample]) / len(sample)
    return pending * len(pool.prefill) / sum(map(len, pool.decode.values()))
