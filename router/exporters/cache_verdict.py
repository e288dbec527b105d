"""Judges from the ages of its hits and evictions whether a cache tier is too small, and gives advice."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

from kvrouter.events.types import Tier
from kvrouter.router.engines.registry import profile_of
from kvrouter.state.ages.tally import AGE_BOUNDS_S, CAPACITY_FACTORS

_LEAST_REQUESTS = 20
_LEAST_TURNOVER = 0.5
"""A tier is judged only once it has evicted this share of what it holds. Misses take time to show."""
# A tier is too small if this share of prompt tokens was asked for soon after its eviction. The lower
# share applies when the tier evicts blocks at an age at which others still get hits.
_CLEAR_LOSS = 0.05
_LOSS_IF_AGES_OVERLAP = 0.01
_HALF = 0.5
_LATE_HITS = 0.9
"""The quantile of hit ages that is compared with the median age of evictions."""

Code = Literal["evicts_finished", "evicts_before_reuse", "rarely_reused", "too_little_data", "no_events"]


@dataclass
class Verdict:
    code: Code
    text: str
    settings: dict[str, list[str]]
    """By engine kind, the changes of flags to try."""


@dataclass
class Evidence:
    """Sizes are in tokens, and rates are shares of the prompt tokens."""

    tier: Tier
    requests: int
    hits: list[int]
    evictions: list[int]
    """Like `hits`, tokens in each bucket of AGE_BOUNDS_S."""
    held: int
    evicted: int
    never_reused_share: float
    hit_rate: float
    any_tier_hit_rate: float
    gains: list[float]
    """The extra hit rate of a tier that is larger by each of CAPACITY_FACTORS."""
    loaded_rate: float
    """Tokens that were asked for soon after their eviction, and came from a lower tier."""


def judge(evidence: Evidence, engines: Collection[str]) -> Verdict:
    code, finding = _finding(evidence)
    if code == "too_little_data":
        return Verdict(code, finding, {})
    is_small = code == "evicts_before_reuse"
    lead = "To keep more" if is_small else "To use the room otherwise"
    settings, advice = {}, []
    for engine in map(profile_of, sorted(engines)):
        by_tier = engine.how_to_enlarge_cache if is_small else engine.how_to_use_spare_cache
        if steps := by_tier.get(evidence.tier):
            settings[engine.kind] = list(steps)
            advice.append(f"{lead} on {engine.display_name}: {'; '.join(steps)}.")
    return Verdict(code, " ".join([finding, *advice]), settings)


def without_events(engines: Collection[str], keeps_cache: bool) -> Verdict:
    """For workers none of which sends usable KV events, so that more traffic would change nothing."""
    if not keeps_cache:
        return Verdict("no_events", "In this role the engine keeps no prefix cache to judge.", {})
    settings = {kind: [f"start the engine with {profile_of(kind).events_flag}"] for kind in sorted(engines)}
    advice = [f"On {profile_of(kind).display_name}, {step}." for kind, (step,) in settings.items()]
    finding = "No usable KV events arrive, so the router sees no evictions and cannot judge the cache."
    return Verdict(
        "no_events", " ".join([finding, *advice, "If it has that, see the workers' warnings."]), settings
    )


def _finding(seen: Evidence) -> tuple[Code, str]:
    name, loss = f"the {seen.tier} tier", seen.gains[-1]
    if seen.requests < _LEAST_REQUESTS:
        return "too_little_data", f"Too little data on {name}: {seen.requests} of {_LEAST_REQUESTS} requests."
    late_hits, evictions = _quantile_bucket(seen.hits, _LATE_HITS), _quantile_bucket(seen.evictions, _HALF)
    ages = _describe_ages(late_hits, evictions)
    ages_overlap = late_hits is not None and evictions is not None and late_hits >= evictions
    if loss >= (_LOSS_IF_AGES_OVERLAP if ages_overlap else _CLEAR_LOSS):
        return (
            "evicts_before_reuse",
            f"The {seen.tier} tier evicts shortly before reuse.{ages}{_describe_gain(seen)}",
        )
    if not seen.evicted or seen.evicted < _LEAST_TURNOVER * seen.held:
        if seen.hit_rate < _HALF:
            return "too_little_data", f"Too little data on {name}: it has evicted too little to judge by."
        evicted = "little but blocks that were not asked for again" if seen.evicted else "nothing"
        return "evicts_finished", (
            f"The {seen.tier} tier is large enough so far: it serves {seen.hit_rate:.0%} of prompt tokens, "
            f"and has evicted {evicted}.{ages}"
        )
    larger = (
        f"At {CAPACITY_FACTORS[-1]:g} times the size it would serve {loss:.1%} more of the prompt tokens."
    )
    if seen.never_reused_share > _HALF > seen.any_tier_hit_rate:
        return "rarely_reused", (
            f"Most content is never reused: {seen.never_reused_share:.0%} of what {name} evicts had no hit. "
            f"{larger} See whether prompts begin with something that varies, such as a time or an id."
        )
    return "evicts_finished", f"Evictions from {name} fall on finished content.{ages} {larger}"


def _describe_gain(seen: Evidence) -> str:
    factor, gain = next(
        each for each in zip(CAPACITY_FACTORS, seen.gains, strict=True) if each[1] >= _HALF * seen.gains[-1]
    )
    rescued = f", and {seen.loaded_rate:.0%} came from a lower tier instead" if seen.loaded_rate else ""
    return (
        f" {seen.gains[-1]:.0%} of prompt tokens were asked for soon after their eviction{rescued}."
        f" At {factor:g} times the size it would serve about {seen.hit_rate + gain:.0%},"
        f" not {seen.hit_rate:.0%}."
    )


def _quantile_bucket(histogram: list[int], share: float) -> int | None:
    goal = share * sum(histogram)
    return (
        next(bucket for bucket, tokens in enumerate(accumulate(histogram)) if tokens >= goal)
        if goal
        else None
    )


def _describe_ages(late_hits: int | None, evictions: int | None) -> str:
    parts = [
        f"{what} come at an age of {_age(bucket)}"
        for what, bucket in ((f"{_LATE_HITS:.0%} of hits", late_hits), ("half of its evictions", evictions))
        if bucket is not None
    ]
    return f" {', and '.join(parts).capitalize()}." if parts else ""


def _age(bucket: int) -> str:
    seconds = AGE_BOUNDS_S[min(bucket, len(AGE_BOUNDS_S) - 1)]
    length = f"{seconds} s" if seconds < 60 else f"{seconds // 60} min"
    return f"{length} or less" if bucket < len(AGE_BOUNDS_S) else f"over {length}"
