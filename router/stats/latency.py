"""The latency histograms of one model. prometheus_client's are too slow to update for every token."""

from bisect import bisect_left
from dataclasses import dataclass, field
from operator import add, sub

# The buckets' upper bounds. The last equals the highest bound in vLLM's own histograms.
BOUNDS_S = (
    *(0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 0.75),
    *(1.0, 1.5, 2.5, 5.0, 7.5, 10.0, 15.0, 20.0, 30.0, 60.0, 120.0, 300.0, 600.0, 1200.0, 2560.0, 7680.0),
)


@dataclass(slots=True)
class Histogram:
    counts: list[int] = field(default_factory=lambda: [0] * (len(BOUNDS_S) + 1))
    """Not cumulative. The last bucket is for values above every bound."""
    sum: float = 0.0

    def observe(self, seconds: float, times: int = 1) -> None:
        self.counts[bisect_left(BOUNDS_S, seconds)] += times
        self.sum += seconds * times

    def __add__(self, other: "Histogram") -> "Histogram":
        return Histogram(list(map(add, self.counts, other.counts)), self.sum + other.sum)

    def __sub__(self, other: "Histogram") -> "Histogram":
        return Histogram(list(map(sub, self.counts, other.counts)), self.sum - other.sum)


MEASURES = {
    "time_to_first_token": "From a streamed request's arrival to its first output.",
    "inter_token_latency": "Between the outputs of a stream.",
    "time_per_output_token": "A stream's decode time over its output tokens less one.",
    "e2e_request_latency": "From a request's arrival to the end of a good reply.",
    "request_queue_time": "From having a request's tokens to choosing its workers.",
    "request_prefill_time": "From choosing its workers to the end of prefill.",
    "request_handoff_time": "From the end of prefill to decode's first output.",
    "request_decode_time": "From a stream's first output to its last.",
}

Latencies = dict[str, Histogram]
"""A histogram for each name in `MEASURES`."""
