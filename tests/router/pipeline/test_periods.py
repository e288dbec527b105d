"""The figures of the last few minutes, on a scripted clock."""

import math
import time
from types import SimpleNamespace

from kvrouter.router.pipeline.periods import Periods
from kvrouter.router.pipeline.traffic_stats import TrafficStats


def test_a_period_counts_only_its_own_traffic_even_if_workers_and_models_leave(monkeypatch):
    now = 0
    monkeypatch.setattr(time, "monotonic", lambda: now)
    stats, rank = TrafficStats(), SimpleNamespace(prompt_tokens=0, cached_tokens=0, predicted_tokens=0)
    periods, workers = Periods(stats), [SimpleNamespace(id="a", ranks=[rank])]
    for now in range(1, 2001):  # One request a second.
        stats.outcomes["ok"] += 1
        stats.latencies_of("m")["time_to_first_token"].observe(1.0)
        rank.prompt_tokens += 10
        periods.tick(now, workers)
        if now == 1980:
            stats.keep_only([])
            rank.prompt_tokens = 0

    for asked_s, covered_s, steps in ((60, 60, 30), (300, 300, 15), (1500, 900, 45), (math.inf, 2000, 45)):
        period = periods.last(asked_s, periods.totals(workers))
        assert (period.seconds, len(period.trend)) == (covered_s, steps)
        assert period.requests["ok"] == period.latency["time_to_first_token"].sum == covered_s
        assert period.hits["prompt_tokens"] == 10 * covered_s
        assert period.workers["a"]["prompt_tokens"] == 200
        assert period.is_since_start == (asked_s == math.inf)
