"""What a tier's ages say about its size, in words."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

from kvrouter.events.types import Tier
from kvrouter.state.ages.tally import AGE_BOUNDS_S, CAPACITY_FACTORS

_LEAST_REQUESTS = 20
_LEAST_TURNOVER = 0.5
"""Until a tier has evicted this share of what it holds, what went has had little time to be missed."""
# Shares of the prompt tokens that were asked for soon after their eviction.
_CLEAR_LOSS = 0.05
_LOSS_WHERE_CURVES_MEET = 0.01
_MOST = 0.5
_LATE_HITS = 0.9

Settings = dict[str, dict[Tier, tuple[str, ...]]]

SETTINGS: Settings = {
    "vllm": {
        Tier.DEVICE: (
            "raise --gpu-memory-utilization",
            "lower --max-num-seqs",
            "set --kv-cache-dtype fp8",
            "offload to the host with --kv-offloading-size",
        ),
        Tier.HOST: ("raise --kv-offloading-size, or LMCache's max_local_cpu_size",),
        Tier.STORAGE: ("enlarge the storage tier in --kv-transfer-config, or LMCache's max_local_disk_size",),
    },
    "sglang": {
        Tier.DEVICE: (
            "lower --max-running-requests",
            "raise --mem-fraction-static",
            "offload to the host with --enable-hierarchical-cache",
        ),
        Tier.HOST: ("raise --hicache-size", "set --hicache-write-policy write_through_selective"),
        Tier.STORAGE: ("enlarge the store behind --hicache-storage-backend",),
    },
}
"""What gives a tier more room for content that will be used again."""
SPARING_SETTINGS: Settings = {
    "vllm": {
        Tier.DEVICE: ("raise --max-num-seqs",),
        Tier.HOST: ("lower --kv-offloading-size, or LMCache's max_local_cpu_size",),
        Tier.STORAGE: ("shrink the storage tier in --kv-transfer-config",),
    },
    "sglang": {
        Tier.DEVICE: ("raise --max-running-requests",),
        Tier.HOST: ("lower --hicache-size", "set --hicache-write-policy write_through_selective"),
        Tier.STORAGE: ("shrink the store behind --hicache-storage-backend",),
    },
}
"""What puts its spare room to other use."""
_ENGINE_NAMES = {"vllm": "vLLM", "sglang": "SGLang"}

Code = Literal["evicts_finished", "evicts_before_reuse", "rarely_reused", "too_little_data"]


@dataclass
class Verdict:
    code: Code
    text: str
    settings: dict[str, list[str]]


@dataclass
class Evidence:
    """Sizes are in tokens, and rates are shares of the prompt tokens."""

    tier: Tier
    requests: int
    hits: list[int]
    evictions: list[int]
    """Both by age."""
    held: int
    evicted: int
    never_reused_share: float
    hit_rate: float
    any_tier_hit_rate: float
    gains: list[float]
    """At each of CAPACITY_FACTORS."""
    loaded_rate: float


def judge(evidence: Evidence, engines: Collection[str]) -> Verdict:
    code, finding = _finding(evidence)
    if code == "too_little_data":
        return Verdict(code, finding, {})
    is_short = code == "evicts_before_reuse"
    table = SETTINGS if is_short else SPARING_SETTINGS
    settings = {engine: list(table[engine][evidence.tier]) for engine in sorted(engines)}
    lead = "To keep more" if is_short else "To use the room otherwise"
    advice = [f"{lead} on {_ENGINE_NAMES[engine]}: {'; '.join(each)}." for engine, each in settings.items()]
    return Verdict(code, " ".join([finding, *advice]), settings)


def _finding(seen: Evidence) -> tuple[Code, str]:
    name, loss = f"the {seen.tier} tier", seen.gains[-1]
    if seen.requests < _LEAST_REQUESTS:
        return "too_little_data", f"Too little data on {name}: {seen.requests} of {_LEAST_REQUESTS} requests."
    late_hits, evictions = _bucket_at(seen.hits, _LATE_HITS), _bucket_at(seen.evictions, _MOST)
    curves = _describe(late_hits, evictions)
    curves_meet = late_hits is not None and evictions is not None and late_hits >= evictions
    if loss >= (_LOSS_WHERE_CURVES_MEET if curves_meet else _CLEAR_LOSS):
        return (
            "evicts_before_reuse",
            f"The {seen.tier} tier evicts shortly before reuse.{curves}{_gain(seen)}",
        )
    if not seen.evicted or seen.evicted < _LEAST_TURNOVER * seen.held:
        if seen.hit_rate < _MOST:
            return "too_little_data", f"Too little data on {name}: it has evicted too little to judge by."
        return "evicts_finished", (
            f"The {seen.tier} tier is large enough so far: it serves {seen.hit_rate:.0%} of prompt tokens, "
            f"and has evicted {'little but finished content' if seen.evicted else 'nothing'}.{curves}"
        )
    larger = (
        f"At {CAPACITY_FACTORS[-1]:g} times the size it would serve {loss:.1%} more of the prompt tokens."
    )
    if seen.never_reused_share > _MOST > seen.any_tier_hit_rate:
        return "rarely_reused", (
            f"Most content is never reused: {seen.never_reused_share:.0%} of what {name} evicts had no hit. "
            f"{larger} See whether prompts begin with something that varies, such as a time or an id."
        )
    return "evicts_finished", f"Evictions from {name} fall on finished content.{curves} {larger}"


def _gain(seen: Evidence) -> str:
    factor, gain = next(
        each for each in zip(CAPACITY_FACTORS, seen.gains, strict=True) if each[1] >= _MOST * seen.gains[-1]
    )
    rescued = f", and {seen.loaded_rate:.0%} came from a lower tier instead" if seen.loaded_rate else ""
    return (
        f" {seen.gains[-1]:.0%} of prompt tokens were asked for soon after their eviction{rescued}."
        f" At {factor:g} times the size it would serve about {seen.hit_rate + gain:.0%},"
        f" not {seen.hit_rate:.0%}."
    )


def _bucket_at(curve: list[int], share: float) -> int | None:
    goal = share * sum(curve)
    return next(bucket for bucket, tokens in enumerate(accumulate(curve)) if tokens >= goal) if goal else None


def _describe(late_hits: int | None, evictions: int | None) -> str:
    parts = [
        f"{what} come at an age of {_age(bucket)}"
        for what, bucket in ((f"{_LATE_HITS:.0%} of hits", late_hits), ("half of its evictions", evictions))
        if bucket is not None
    ]
    return f" {', and '.join(parts).capitalize()}." if parts else ""


def _age(bucket: int) -> str:
    seconds = AGE_BOUNDS_S[min(bucket, len(AGE_BOUNDS_S) - 1)]
    length = f"{seconds} s" if seconds < 60 else f"{seconds // 60} min"
    return f"{length} or less" if bucket < len(AGE_BOUNDS_S) else f"up to {length} and beyond"
