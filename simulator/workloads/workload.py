"""What all workloads share, and when the requests of a generated one arrive."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from random import Random
from typing import Any

from kvrouter.simulator.workloads.parameters import Checked, WorkloadError, parameter
from kvrouter.simulator.workloads.request import Request

LONGEST_SEGMENT = 10_000_000
_RAMP_START = 0.1


def token_count(default: int, help: str, least: int = 1) -> Any:
    return parameter(default, int, help, least=least, most=LONGEST_SEGMENT)


@dataclass(frozen=True, kw_only=True)
class Workload(Checked, ABC):
    @abstractmethod
    def requests(self, seed: int, stage: int = 0) -> Iterator[Request]:
        """In order of arrival. Stages share a seed's documents and system prompts, but not its draws."""

    def loops(self, seed: int, stage: int = 0) -> list[Iterator[Request]]:
        """For each agent of a closed loop, its endless turns."""
        return []

    @property
    @abstractmethod
    def mean_rate(self) -> float:
        """Requests per second."""

    @property
    def length(self) -> int | None:
        """How many requests there are, if they ever end."""
        return None


@dataclass(frozen=True, kw_only=True)
class GeneratedWorkload(Workload):
    request_rate: float = parameter(1.0, float, "Requests per second.", least=1e-6, most=1e6)
    arrivals: str = parameter("fixed", str, "How arrivals are spaced.", choices=("fixed", "poisson"))
    jitter: float = parameter(0.0, float, "A fixed interval varies by up to this share of itself.", most=1)
    ramp_requests: int = parameter(0, int, "The rate climbs from a tenth over so many first requests.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.jitter and self.arrivals != "fixed":
            raise WorkloadError("jitter varies a fixed interval, so it cannot go with poisson arrivals")

    @property
    def mean_rate(self) -> float:
        return self.request_rate

    def arrival_times(self, seed: int, stage: int, group: int = 1) -> Iterator[float]:
        """When each `group` of requests begins. The rate changes the times and nothing else."""
        random, now = Random(f"{seed}/{stage}/arrivals"), 0.0
        for sent in count(0, group):
            yield now
            if self.arrivals == "poisson":
                interval = random.expovariate(1)
            else:
                interval = random.uniform(1 - self.jitter, 1 + self.jitter)
            climbed = sent / self.ramp_requests if sent < self.ramp_requests else 1
            now += interval * group / self.request_rate / (1 - (1 - _RAMP_START) * (1 - climbed))
