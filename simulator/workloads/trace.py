"""The replay of a trace in Mooncake's format."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from pathlib import Path

from kvrouter.simulator.workloads.parameters import WorkloadError, parameter
from kvrouter.simulator.workloads.request import Request, Segment
from kvrouter.simulator.workloads.trace_file import TRACE_HELP, TraceLine, read_trace
from kvrouter.simulator.workloads.workload import Workload, token_count


@dataclass(frozen=True, kw_only=True)
class TraceWorkload(Workload):
    trace: str = parameter("", str, TRACE_HELP)
    request_rate: float | None = parameter(None, float, "Requests per second.", least=1e-6, most=1e6)
    speedup: float | None = parameter(None, float, "Replay so many times faster.", least=1e-6, most=1e6)
    spread_ticks: bool = parameter(True, bool, "Space out requests that share a timestamp.")
    trace_block_size: int = token_count(512, "Tokens that one of hash_ids stands for.")
    lines: tuple[TraceLine, ...] = field(default=(), repr=False, compare=False)
    """Read from `trace` unless given, so that `dataclasses.replace` does not read it again."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.request_rate and self.speedup:
            raise WorkloadError("give request_rate or speedup, not both")
        if not self.lines:
            if not self.trace:
                raise WorkloadError("trace is missing: give the path of a trace in Mooncake's format")
            object.__setattr__(self, "lines", read_trace(Path(self.trace), self.trace_block_size))

    @property
    def length(self) -> int:
        return len(self.lines)

    @property
    def mean_rate(self) -> float:
        return len(self.lines) / max(self._arrival_times()[-1], 1e-9)

    def requests(self, seed: int, stage: int = 0) -> Iterator[Request]:
        size = self.trace_block_size
        for line, arrival_s in zip(self.lines, self._arrival_times(), strict=True):
            segments = tuple(
                Segment(f"{seed}/trace/{block}", min(size, line.input_length - start))
                for block, start in zip(line.hash_ids, range(0, line.input_length, size), strict=False)
            )
            yield Request(arrival_s, max(1, line.output_length), segments)

    def _arrival_times(self) -> list[float]:
        times = [line.timestamp - self.lines[0].timestamp for line in self.lines]
        if self.spread_ticks:
            times = _spread(times)
        if not self.request_rate:
            return [ms / 1000 / (self.speedup or 1) for ms in times]
        if not times[-1]:
            return [number / self.request_rate for number in range(len(times))]
        return [ms / times[-1] * (len(times) - 1) / self.request_rate for ms in times]


def _spread(times: list[float]) -> list[float]:
    """Space each tick's requests evenly up to the next tick. The last tick lasts as long as the mean one."""
    ticks = [(ms, len(list(same))) for ms, same in groupby(times)]
    last_ms = ticks[-1][0]
    ticks.append((last_ms + last_ms / max(1, len(ticks) - 1), 0))
    return [
        start + (end - start) * place / requests
        for (start, requests), (end, _) in pairwise(ticks)
        for place in range(requests)
    ]
