"""The page's arithmetic and judgements, on scripted totals."""

import pytest

_READ = """async ([traffic, fleet]) => {
    const { periodOf } = await import("./dashboard/traffic.js");
    const { percentile } = await import("./dashboard/latency.js");
    const { routingAnswer } = await import("./dashboard/routing_answer.js");
    const { findings } = await import("./dashboard/findings.js");
    const period = periodOf(traffic);
    const found = findings({ fleet, period, readiness: {} });
    return {
        ...period,
        ttft: [0.5, 0.9, 0.99].map((share) => percentile(period, "time_to_first_token", share)),
        routing: routingAnswer({ fleet, period })[0].textContent,
        advice: routingAnswer({ fleet, period })[1].textContent,
        findings: found.map((each) => `${each.title}: ${each.lines[0]}`),
    };
}"""
_PHASES = ("time_to_first_token", "request_queue_time", "request_prefill_time", "request_handoff_time")


def totals(seconds, ok, hits=(0, 0, 0), counts=(0, 0, 0, 0), failures=(), **others):
    period = {
        "seconds": seconds,
        "is_since_start": False,
        "requests": {"ok": ok, **dict(failures), **others},
        "fleet_failures": dict(failures),
        "hits": dict(zip(("prompt_tokens", "cached_tokens", "predicted_cached_tokens"), hits, strict=True)),
        "latency": {name: {"counts": list(counts), "sum": sum(counts)} for name in _PHASES},
        "workers": {},
        "trend": [],
    }
    return {"ttft_target_seconds": 5, "latency_bounds_seconds": [0.1, 1, 5], "period": period}


@pytest.fixture
async def read(rig, tab):
    router = await rig.router(ready=False)
    await tab.open(router.url)
    fleet = (await router.admin.get("/admin/workers")).json()

    async def read(traffic, **changes):
        return await tab.page.evaluate(_READ, [traffic, fleet | changes])

    return read


async def test_percentiles_and_answers_follow_from_the_totals(read):
    old = totals(60, ok=10)
    last = totals(
        38.5, 85, (10_000, 8000, 8200), (40, 40, 0, 20), {"no_worker": 5}, client_left=5, invalid_json=5
    )

    period = await read(last)
    assert (period["label"], period["requests"], period["failed"]) == ("in the last 40 s", 100, 5)
    assert period["tokens"] == {"prompt": 10_000, "cached": 8000, "predicted": 8200}
    assert period["ttft"] == ["325 ms", "> 5 s", "> 5 s"]
    assert period["routing"] == "Yes: hits come as predicted"
    failed, slow = period["findings"]
    assert failed == "failed requests: 5 of 100 requests in the last 40 s: 5 no_worker."
    assert slow.startswith("slow first tokens: At least 20% ")

    for hits, answer in {
        (9000, 1000, 8000): "Not reliably",
        (9000, 0, 0): "There is nothing to find",
        (100, 50, 50): "Too early to tell",
        (0, 0, 0): "Cannot tell",
    }.items():
        assert (await read(totals(30, ok=9, hits=hits)))["routing"] == answer
    assert "include_usage" in (await read(totals(30, ok=9)))["advice"]
    assert (await read(last, policy="round_robin"))["routing"] == "No: it does not look"

    store = {"state": "down", "address": "cache:6379", "error": "refused", "skipped_workers": {"b": "taken"}}
    source = {"source": "config", "target": "fleet.yaml", "state": "failing", "last_error": "invalid: line 3"}
    pod = {"pod": "gpu-0", "reason": "no_address", "detail": "it has no IP address"}
    discovery = {"sources": [source], "skipped_pods": [pod], "needs_restart": ["port"]}
    assert (await read(old, store=store, discovery=discovery))["findings"] == [
        "Redis is down: cache:6379: refused. This replica routes on what it knows itself.",
        "skipped workers: b: taken",
        "discovery is failing: config fleet.yaml: invalid: line 3",
        "skipped pods: gpu-0: no_address: it has no IP address",
        "restart needed: `port` has changed in the config file.",
    ]
