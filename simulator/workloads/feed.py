"""When each request of a run is sent. It is handed its time, so it serves real and virtual clocks alike."""

import math
from collections.abc import Iterator, Sequence
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple

from kvrouter.simulator.workloads.parameters import WorkloadError, unlimited_as_infinity
from kvrouter.simulator.workloads.request import Request
from kvrouter.simulator.workloads.stage import Stage

# Otherwise an agent with no pauses would spin against a server that refuses at once.
_LEAST_PAUSE_AFTER_FAILURE_S = 1.0


class Arrival(NamedTuple):
    request: Request
    arrival_s: float
    """Seconds after the run began."""
    stage: int
    agent: int | None = None
    """Whose turn it is, in a closed loop."""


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
        self._number, self._start_s, self._end_s, self._cap, self._left = 0, 0.0, 0.0, 0.0, 0.0
        self._requests: Iterator[Request] = iter(())
        self._loops: list[Iterator[Request]] = []
        self._due: list[tuple[float, int, Arrival]] = []
        """A heap of the next timed request and of each pausing agent's next turn."""
        self._order = count()

    @property
    def done(self) -> bool:
        return not (self._due or self.running or self._stages)

    @property
    def wake_s(self) -> float | None:
        """When the next request is due, or None if only a `release` can change anything."""
        return self._due[0][0] if self._due and self.running < self._cap else None

    def take(self, now: float) -> Arrival | None:
        if now >= self._end_s:
            self._due.clear()
        while not (self._due or self.running) and self._stages:
            self._begin_stage(now)
        if (wake_s := self.wake_s) is None or wake_s > now:
            return None
        arrival = heappop(self._due)[2]
        self.running += 1
        self._left -= 1
        if not self._left:
            self._due.clear()
        elif arrival.agent is None:
            self._queue(self._requests, self._start_s)
        return arrival

    def release(self, arrival: Arrival, now: float, completed: bool) -> None:
        """The request has ended. An agent goes on to its next turn, even after a failure."""
        self.running -= 1
        if arrival.agent is not None and self._left:
            paused_at = now if completed else now + _LEAST_PAUSE_AFTER_FAILURE_S
            self._queue(self._loops[arrival.agent], paused_at, arrival.agent)

    def _begin_stage(self, now: float) -> None:
        self._number, stage = self._stages.pop(0)
        self._start_s = now
        self._end_s = min(self._run_end_s, now + unlimited_as_infinity(stage.time_duration_sec))
        self._left = stage.most_requests or math.inf
        self._requests = stage.requests(self._seed, self._number)
        self._loops = stage.workload.loops(self._seed, self._number)
        self._cap = math.inf if self._loops else unlimited_as_infinity(stage.max_concurrent_requests)
        self._queue(self._requests, now)
        for agent, loop in enumerate(self._loops):
            self._queue(loop, now, agent)

    def _queue(self, requests: Iterator[Request], after_s: float, agent: int | None = None) -> None:
        if (request := next(requests, None)) is None:
            return
        arrival_s = after_s + request.arrival_s
        if arrival_s < self._end_s:
            heappush(
                self._due, (arrival_s, next(self._order), Arrival(request, arrival_s, self._number, agent))
            )
        elif arrival_s >= self._run_end_s and (not self._loops or self._end_s == self._run_end_s):
            self._stages.clear()  # The run's time ended within this stage, so no later stage runs.
