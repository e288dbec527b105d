"""How many requests a RAG run needs before it has seen its prompts: the coupon collector's problem."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from kvrouter.simulator.workloads.parameters import unlimited_as_infinity
from kvrouter.simulator.workloads.rag import RAGWorkload
from kvrouter.simulator.workloads.stage import Stage

PERCENTS = (50, 75, 95)
_COUNTABLE = 10**15
_SUMMED_UP_TO = 1000
_EULER = 0.5772156649015329


@dataclass(frozen=True, slots=True)
class WarmUp:
    distinct_prompts: int | None
    """None if there are too many to count."""
    requests_to_see: dict[int, int]
    """By percent of the distinct prompts."""
    requests: int

    @property
    def is_too_short(self) -> bool:
        return self.distinct_prompts is None or self.requests < self.requests_to_see[PERCENTS[-1]]

    def description(self) -> str:
        if self.distinct_prompts is None:
            return "RAG warm-up: there are over 10^15 distinct prompts."
        half, most, nearly_all = (f"{self.requests_to_see[percent]:,}" for percent in PERCENTS)
        return (
            f"RAG warm-up: seeing 50, 75 and 95% of the {self.distinct_prompts:,} distinct prompts takes "
            f"{half}, {most} and {nearly_all} requests on average. A cache needs at least that."
        )

    def warning(self) -> str:
        needed = self.requests_to_see.get(PERCENTS[-1])
        goal = f"the {needed:,} that see {PERCENTS[-1]}% of" if needed else "it takes to see"
        return (
            f"The run is shorter than its warm-up: {self.requests:,} RAG requests are fewer than {goal} "
            "the prompts, so the figures are those of a cache that is still filling."
        )


def requests_to_see(distinct: int, percent: int) -> int:
    seen = -(-distinct * percent // 100)
    return round(distinct * (_harmonic(distinct) - _harmonic(distinct - seen)))


def warm_ups(stages: Sequence[Stage], requests: Sequence[int]) -> list[WarmUp]:
    """One for each set of RAG prompts, given each stage's count of requests. Equal stages add up."""
    totals: Counter[tuple[int, ...]] = Counter()
    for stage, count in zip(stages, requests, strict=True):
        if isinstance(rag := stage.workload, RAGWorkload):
            sizes = (rag.num_documents, rag.docs_per_request, rag.document_size, rag.system_prompt_size)
            totals[rag.distinct_prompts, *sizes] += count
    return [
        WarmUp(distinct, {percent: requests_to_see(distinct, percent) for percent in PERCENTS}, count)
        if distinct <= _COUNTABLE
        else WarmUp(None, {}, count)
        for (distinct, *_), count in totals.items()
    ]


def planned_requests(stages: Sequence[Stage], duration_s: float | None) -> list[int]:
    """About how many requests each stage sends if the server keeps up. The run must have an end."""
    left_s, counts = duration_s or math.inf, []
    for stage in stages:
        rate = stage.workload.mean_rate
        seconds = min(left_s, unlimited_as_infinity(stage.time_duration_sec))
        counts.append(math.ceil(min(stage.most_requests or math.inf, seconds * rate)))
        left_s = max(0.0, left_s - counts[-1] / rate)
    return counts


def _harmonic(n: int) -> float:
    if n <= _SUMMED_UP_TO:
        return math.fsum(1 / k for k in range(1, n + 1))
    return math.log(n) + _EULER + 1 / (2 * n) - 1 / (12 * n * n)
