"""The sum of the traffic of a router's processes."""

from kvrouter.router.api.traffic_view import TrafficView, summed
from kvrouter.router.pipeline.periods import Period, Step


def view(uptime_s, step_s, counts):
    trend = [Step(step_s, {"ok": count}, {}, {}, {}, 1) for count in counts]
    period = Period(step_s * len(counts), {"ok": sum(counts)}, {}, {}, {}, 1, False, {}, trend)
    return TrafficView(uptime_s, 5, {"ok": sum(counts)}, 1, 0, [], {}, [], [], period)


def test_a_young_processs_short_steps_go_to_the_long_ones_of_the_same_time():
    total = summed([view(30, 2, [1] * 15), view(900, 20, [100, 200, 300])])
    steps = [(step.requests["ok"], step.open_requests) for step in total.period.trend]
    assert steps == [(100, 1), (205, 2), (310, 2)]
    assert (total.uptime_seconds, total.requests, total.period.requests) == (900, {"ok": 615}, {"ok": 615})
