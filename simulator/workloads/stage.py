"""A workload with its limits."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, takewhile

from kvrouter.simulator.workloads.parameters import NO_LIMIT, Checked, parameter, unlimited_as_infinity
from kvrouter.simulator.workloads.request import Request
from kvrouter.simulator.workloads.workload import Workload


@dataclass(frozen=True)
class Stage(Checked):
    workload: Workload
    total_requests: int = parameter(NO_LIMIT, int, "Requests in a stage.", least=1, is_limit=True)
    time_duration_sec: float = parameter(
        NO_LIMIT, float, "Seconds for which a stage sends.", least=0.001, is_limit=True
    )
    max_concurrent_requests: int = parameter(
        16, int, "Arrivals wait while so many requests run.", least=1, is_limit=True
    )

    @property
    def most_requests(self) -> int | None:
        limits = [each for each in (self.total_requests, self.workload.length) if each and each != NO_LIMIT]
        return min(limits, default=None)

    @property
    def ends(self) -> bool:
        return self.most_requests is not None or self.time_duration_sec != NO_LIMIT

    def requests(self, seed: int, number: int = 0) -> Iterator[Request]:
        """The requests that arrive within the limits. `number` is the stage's place in its run, from 0."""
        end_s = unlimited_as_infinity(self.time_duration_sec)
        counted = islice(self.workload.requests(seed, number), self.most_requests)
        return takewhile(lambda request: request.arrival_s < end_s, counted)
