"""When each request of a run is sent. It is handed its time, so it serves real and virtual clocks alike."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kvrouter.simulator.workloads.parameters import WorkloadError, unlimited_as_infinity
from kvrouter.simulator.workloads.request import Request
from kvrouter.simulator.workloads.stage import Stage


class Arrival(NamedTuple):
    request: Request
    arrival_s: float
    """Seconds after the run began."""
    stage: int


def require_an_end(stages: Sequence[Stage], duration_s: float | None) -> None:
    for number, stage in enumerate(stages, 1):
        if duration_s is None and not stage.ends:
            raise WorkloadError(
                f"stage {number} would never end: set total_requests or time_duration_sec in its file, "
                "or give --total-requests or an overall --duration"
            )


class Feed:
    """Call `take` until it gives None: at time 0, at `wake_s`, and after each `release`. Stop when `done`.

    A stage begins when the last reply of the one before has ended. Nothing is sent once a duration is over.
    """

    def __init__(self, stages: Sequence[Stage], seed: int, duration_s: float | None = None) -> None:
        require_an_end(stages, duration_s)
        self.running = 0
        self._stages = list(enumerate(stages))
        self._seed = seed
        self._run_end_s = math.inf if duration_s is None else duration_s
        self._number, self._start_s, self._end_s, self._cap = 0, 0.0, 0.0, 0.0
        self._requests: Iterator[Request] = iter(())
        self._next: Arrival | None = None

    @property
    def done(self) -> bool:
        return not (self._next or self.running or self._stages)

    @property
    def wake_s(self) -> float | None:
        """When the next request is due, or None if only a `release` can change anything."""
        return self._next.arrival_s if self._next and self.running < self._cap else None

    def take(self, now: float) -> Arrival | None:
        if now >= self._end_s:
            self._next = None
        while not (self._next or self.running) and self._stages:
            self._begin_stage(now)
        arrival = self._next
        if arrival is None or arrival.arrival_s > now or self.running >= self._cap:
            return None
        self.running += 1
        self._advance()
        return arrival

    def release(self) -> None:
        self.running -= 1

    def _begin_stage(self, now: float) -> None:
        self._number, stage = self._stages.pop(0)
        self._start_s = now
        self._end_s = min(self._run_end_s, now + unlimited_as_infinity(stage.time_duration_sec))
        self._cap = unlimited_as_infinity(stage.max_concurrent_requests)
        self._requests = stage.requests(self._seed, self._number)
        self._advance()

    def _advance(self) -> None:
        request, self._next = next(self._requests, None), None
        if request is None:
            return
        arrival_s = self._start_s + request.arrival_s
        if arrival_s < self._end_s:
            self._next = Arrival(request, arrival_s, self._number)
        elif arrival_s >= self._run_end_s:
            self._stages.clear()  # The run's time ended within this stage, so no later stage runs.
