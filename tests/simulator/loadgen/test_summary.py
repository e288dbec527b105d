import pytest

from kvrouter.simulator.loadgen.outcome import Outcome
from kvrouter.simulator.loadgen.summary import Spread, spread, summarize


def outcome(at, ttft=1.0, gap=0.01, **more):
    times = {"arrival_s": at, "sent_s": at, "first_token_s": at + ttft, "end_s": at + ttft + 10 * gap}
    return Outcome(**{"prompt_tokens": 100, "output_tokens": 11, **times, **more})


def test_percentiles_are_values_that_occurred():
    assert spread([None, *range(100, 0, -1)]) == Spread(mean=50.5, p50=50, p90=90, p99=99, max=100)


def test_late_slow_shed_and_failed_requests_all_miss_the_target():
    outcomes = [
        outcome(0, ttft=99),
        outcome(1, ttft=99),
        outcome(10, ttft=2, prefill_s=0.5),
        outcome(12, ttft=6, prefill_s=5),
        outcome(14, gap=0.06),
        outcome(16, ttft=50, error="the stream ended early"),
        Outcome(arrival_s=18, sent_s=18, prompt_tokens=100, status=429, shed=True),
        outcome(20, arrival_s=19),
    ]
    summary = summarize(reversed(outcomes), 5, warm_up_share=0.25)
    assert (summary.warm_up_requests, summary.requests, summary.completed, summary.shed) == (2, 6, 4, 1)
    assert summary.errors == {"the stream ended early": 1}
    assert (summary.in_target, summary.request_rate, summary.goodput) == pytest.approx((1 / 3, 0.5, 0.5 / 3))
    assert (summary.ttft_s.mean, summary.worst_wait_s, summary.send_delay_s.max) == (2.5, 1.5, 1)
    assert summary.token_gap_s.max == pytest.approx(0.06)


def test_hits_are_shares_of_tokens_and_balance_sees_idle_workers():
    outcomes = [
        outcome(0, cached_tokens=80, cached_by_tier={"host": 30, "device": 50}, prefill_worker="a"),
        outcome(1, prompt_tokens=300, cached_tokens=120, cached_by_tier={"device": 120}, prefill_worker="b"),
    ]
    summary = summarize(outcomes, 5, prefill_workers=4)
    assert (summary.hit_rate, summary.hit_rate_by_tier) == (0.5, {"device": 0.425, "host": 0.075})
    assert (summary.prefill_balance, summary.decode_balance) == (180 / 50, None)


def test_what_is_unknown_is_not_zero():
    summary = summarize([outcome(0)], 5)
    assert (summary.hit_rate, summary.worst_wait_s, summary.goodput) == (None, None, None)
    assert summarize([], 5).ttft_s is None
