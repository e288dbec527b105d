"""Decides when a process probes a worker itself, and when it takes another process's readings. No I/O here.

Each worker puts the processes in an order of its own, by a hash. A process probes unless one that is ahead of
it sends readings. So the first that can reach the worker probes for all, and nothing has to be handed over.
Only checks that passed are shared, so no process can take a worker down for another.
"""

import math
import random
from collections import Counter
from enum import StrEnum, auto

from xxhash import xxh3_64_intdigest

from kvrouter.router.workers.worker import Worker
from kvrouter.state.readings import Reading, Readings

# A reading lasts for this many probe intervals, and for the time that the next may take to arrive.
_INTERVALS_TO_LAPSE = 1.5
_DELIVERY_S = 0.25
_INTERVALS_BETWEEN_ROUTINE_PROBES = (30, 60)
_INTERVALS_BETWEEN_PROBES_IN_SILENCE = 3
# So the probes that stand in for missing readings take at most about a sixth of a core.
_FALLBACK_GAP_S = 0.004
_TIMER_STEP_S = 0.001


class ProbeReason(StrEnum):
    """The labels of `probes_total`."""

    ASSIGNED = auto()
    ROUTINE = auto()
    SILENT_REQUEST = auto()
    OWN_DOUBT = auto()
    PROBER_FAILED = auto()
    PROBER_SILENT = auto()
    WORKER_CHANGED = auto()
    STORE_DOWN = auto()


class Probes:
    """What the workers of one process have in common."""

    def __init__(self, readings: Readings, interval_s: float) -> None:
        self.readings = readings
        self.interval_s = interval_s
        self.reasons: Counter[ProbeReason] = Counter()
        self.readings_taken = 0
        self._next_turn_at = 0.0

    def fallback_delay_s(self, now: float) -> float:
        return max(0.0, self._next_turn_at - now)

    def book_fallback(self, now: float) -> float:
        turn_at = max(now, self._next_turn_at)
        self._next_turn_at = turn_at + _FALLBACK_GAP_S
        return turn_at


class ProbeSharing:
    def __init__(self, probes: Probes, worker: Worker) -> None:
        self._probes = probes
        self._worker = worker
        self._own_place = place_of(probes.readings.process, worker.id)
        self._has_followed = False
        self._lapses_at = self._probed_at = self._routine_at = -math.inf
        self._lapse: ProbeReason | None = None
        """Why we stopped taking readings, until our next probe."""
        self._turn_at: float | None = None
        self._booked_turn_at = -math.inf
        self._posted: Reading | None = None

    def follow(self, sender: str, now: float) -> bool:
        """Note a usable reading. False if the sender is not ahead of us."""
        if sender != self._worker.prober and place_of(sender, self._worker.id) >= self._own_place:
            return False
        self._worker.prober, self._has_followed = sender, True
        self._lapses_at = now + _INTERVALS_TO_LAPSE * self._probes.interval_s + _DELIVERY_S
        self._lapse = self._turn_at = self._posted = None
        return True

    def stop_following(self, reason: ProbeReason) -> None:
        self._worker.prober, self._lapse = None, reason

    def why_probe(self, now: float, has_doubt: bool, has_silent_request: bool) -> ProbeReason | None:
        """None means to ask again after `wait_s`. Otherwise the caller must probe."""
        reason = self._reason(now, has_doubt, has_silent_request)
        if reason:
            self._probes.reasons[reason] += 1
            self._probed_at, self._lapse, self._turn_at = now, None, None
            intervals = random.uniform(*_INTERVALS_BETWEEN_ROUTINE_PROBES)
            self._routine_at = now + intervals * self._probes.interval_s
        return reason

    def wait_s(self, now: float) -> float:
        due_at = self._lapses_at if self._worker.prober else self._turn_at or math.inf
        return min(self._probes.interval_s, max(_TIMER_STEP_S, due_at - now))

    def share(self, reading: Reading, asked_at: float) -> None:
        if self._worker.prober is None:
            self._posted = reading
            self._probes.readings.post(reading, asked_at)

    def withdraw(self, now: float) -> None:
        """Our check has not passed, so those who rely on it should look for themselves at once."""
        if posted := self._posted:
            self._posted = None
            self._probes.readings.post(Reading(posted.worker, posted.digest), now)

    def _reason(self, now: float, has_doubt: bool, has_silent_request: bool) -> ProbeReason | None:
        if self._worker.prober and now >= self._lapses_at:
            self.stop_following(ProbeReason.PROBER_SILENT)
        if self._has_followed and not self._worker.prober and not self._probes.readings.is_current:
            self._lapse = ProbeReason.STORE_DOWN
        if not (self._worker.prober or self._lapse):
            return ProbeReason.ASSIGNED
        if has_doubt:
            return self._lapse or ProbeReason.OWN_DOUBT
        # The prober's path to the worker may be sound while ours is not.
        silence_s = _INTERVALS_BETWEEN_PROBES_IN_SILENCE * self._probes.interval_s
        if has_silent_request and now >= self._probed_at + silence_s:
            return ProbeReason.SILENT_REQUEST
        if self._worker.prober:
            return ProbeReason.ROUTINE if now >= self._routine_at else None
        if self._turn_at is None:
            # A turn that was given up is taken up again, or the queue could grow faster than it moves.
            if self._booked_turn_at <= now:
                self._booked_turn_at = self._probes.book_fallback(now)
            self._turn_at = self._booked_turn_at
        return self._lapse if now >= self._turn_at else None


def place_of(process: str, worker_id: str) -> int:
    """The lowest is first. This is part of the Redis format."""
    return xxh3_64_intdigest(f"{process} {worker_id}".encode())
