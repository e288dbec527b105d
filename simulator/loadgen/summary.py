"""The figures of a run."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from kvrouter.simulator.loadgen.outcome import TIERS, Outcome

GAP_TARGET_S = 0.05
WARM_UP_SHARE = 0.2


@dataclass(frozen=True, slots=True)
class Spread:
    mean: float
    p50: float
    p90: float
    p99: float
    max: float


@dataclass(frozen=True, slots=True)
class Summary:
    """A figure is None if the run gave no data for it."""

    warm_up_requests: int
    requests: int
    """Those after the warm-up. Every figure below is about them."""
    completed: int
    shed: int
    errors: dict[str, int]
    duration_s: float
    request_rate: float | None
    in_target: float | None
    """The share of requests, failed and shed ones included, that met both targets."""
    goodput: float | None
    """Requests that met both targets, per second of sending."""
    output_tokens_per_s: float | None
    ttft_s: Spread | None
    token_gap_s: Spread | None
    worst_wait_s: float | None
    """The longest TTFT, not counting the request's own prefill time."""
    send_delay_s: Spread | None
    hit_rate: float | None
    hit_rate_is_predicted: bool
    hit_rate_by_tier: dict[str, float]
    prefill_requests: dict[str, int]
    decode_requests: dict[str, int]
    prefill_balance: float | None
    """The busiest worker's uncached prompt tokens over the mean worker's: 1 is even."""
    decode_balance: float | None
    """The same for output tokens."""


def summarize(
    outcomes: Iterable[Outcome],
    ttft_target_s: float,
    *,
    gap_target_s: float = GAP_TARGET_S,
    warm_up_share: float = WARM_UP_SHARE,
    prefill_workers: int = 0,
    decode_workers: int = 0,
) -> Summary:
    """Pass the worker counts if they are known, so that balance includes workers that got no requests."""
    warm_up, measured = split_warm_up(outcomes, warm_up_share)
    done = [each for each in measured if each.completed]
    good = sum(each.meets(ttft_target_s, gap_target_s) for each in done)
    start_s = min((each.sent_s for each in measured), default=0.0)
    duration_s = max((each.end_s or each.sent_s for each in measured), default=0.0) - start_s
    # n requests span n - 1 intervals.
    rate = _ratio(len(measured) - 1, max((each.sent_s for each in measured), default=0.0) - start_s)
    counted = [each for each in done if each.cached_tokens is not None]
    prefills = [(each.prefill_worker, each.prompt_tokens - (each.cached_tokens or 0)) for each in done]
    decodes = [(each.decode_worker, each.output_tokens) for each in done]
    failures = (each.error or "no reply" for each in measured if not (each.completed or each.shed))
    return Summary(
        warm_up_requests=len(warm_up),
        requests=len(measured),
        completed=len(done),
        shed=sum(each.shed for each in measured),
        errors=dict(Counter(failures).most_common()),
        duration_s=duration_s,
        request_rate=rate,
        in_target=_ratio(good, len(measured)),
        goodput=None if rate is None else rate * good / len(measured),
        output_tokens_per_s=_ratio(sum(each.output_tokens for each in done), duration_s),
        ttft_s=spread(each.ttft_s for each in done),
        token_gap_s=spread(each.token_gap_s for each in done),
        worst_wait_s=max((each.wait_s for each in done if each.wait_s is not None), default=None),
        send_delay_s=spread(each.sent_s - each.arrival_s for each in measured),
        hit_rate=hit_rate(counted),
        hit_rate_is_predicted=any(each.cached_is_predicted for each in counted),
        hit_rate_by_tier=_hit_rate_by_tier(done),
        prefill_requests=_requests_by_worker(prefills),
        decode_requests=_requests_by_worker(decodes),
        prefill_balance=_balance(prefills, prefill_workers),
        decode_balance=_balance(decodes, decode_workers),
    )


def split_warm_up(outcomes: Iterable[Outcome], share: float) -> tuple[list[Outcome], list[Outcome]]:
    ordered = sorted(outcomes, key=lambda each: each.arrival_s)
    first = int(len(ordered) * share)
    return ordered[:first], ordered[first:]


def spread(values: Iterable[float | None]) -> Spread | None:
    known = sorted(value for value in values if value is not None)
    if not known:
        return None
    p50, p90, p99 = (percentile(known, share) for share in (0.5, 0.9, 0.99))
    return Spread(fmean(known), p50, p90, p99, known[-1])


def percentile(ordered: Sequence[float], share: float) -> float:
    """By nearest rank, so it is always a value that occurred."""
    return ordered[max(0, math.ceil(round(share * len(ordered), 9)) - 1)]


def hit_rate(outcomes: Iterable[Outcome]) -> float | None:
    counted = [each for each in outcomes if each.cached_tokens is not None]
    return _ratio(
        sum(each.cached_tokens or 0 for each in counted), sum(each.prompt_tokens for each in counted)
    )


def _hit_rate_by_tier(done: list[Outcome]) -> dict[str, float]:
    cached: Counter[str] = Counter()
    prompt_tokens = 0
    for each in done:
        if each.cached_by_tier is not None:
            cached.update(each.cached_by_tier)
            prompt_tokens += each.prompt_tokens
    return {tier: cached[tier] / prompt_tokens for tier in (*TIERS, *cached) if tier in cached}


def _requests_by_worker(work: list[tuple[str | None, int]]) -> dict[str, int]:
    return dict(sorted(Counter(worker for worker, _ in work if worker is not None).items()))


def _balance(work: list[tuple[str | None, int]], workers: int) -> float | None:
    totals: Counter[str] = Counter()
    for worker, tokens in work:
        if worker is not None:
            totals[worker] += tokens
    return _ratio(max(totals.values(), default=0) * max(workers, len(totals)), totals.total())


def _ratio(amount: float, whole: float) -> float | None:
    return amount / whole if whole > 0 else None
