"""The page's arithmetic and judgements, on scripted totals."""

import pytest

_READ = """async ([samples, seconds, fleet]) => {
    const { TrafficLog } = await import("./dashboard/traffic.js");
    const { percentile } = await import("./dashboard/latency.js");
    const { routingAnswer } = await import("./dashboard/routing_answer.js");
    const { findings } = await import("./dashboard/findings.js");
    const log = new TrafficLog();
    for (const [now, sample] of samples) log.add(sample, now);
    const period = log.period(seconds);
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


def totals(uptime, ok, hits=(0, 0, 0), counts=(0, 0, 0, 0), **failures):
    prompt, cached, predicted = hits
    return {
        "uptime_seconds": uptime,
        "ttft_target_seconds": 5,
        "requests": {"ok": ok, **failures},
        "latency_bounds_seconds": [0.1, 1, 5],
        "latency": {name: {"counts": list(counts), "sum": sum(counts)} for name in _PHASES},
        "workers": [
            {
                "id": "a",
                "prompt_tokens": prompt,
                "cached_tokens": cached,
                "predicted_cached_tokens": predicted,
            }
        ],
    }


@pytest.fixture
async def read(rig, tab):
    router = await rig.router(ready=False)
    await tab.open(router.url)
    fleet = (await router.admin.get("/admin/workers")).json()

    async def read(*samples, seconds=60, times=None, **changes):
        times = times or [sample["uptime_seconds"] for sample in samples]
        timed = [list(each) for each in zip(times, samples, strict=True)]
        return await tab.page.evaluate(_READ, [timed, seconds, fleet | changes])

    return read


async def test_periods_percentiles_and_answers_follow_from_the_totals(read):
    old = totals(900, ok=10)
    first = totals(1000, ok=100, hits=(50_000, 0, 0), counts=(0, 0, 0, 100))
    last = totals(
        1040, ok=190, hits=(60_000, 8000, 8200), counts=(40, 40, 0, 120), no_worker=5, client_left=5
    )

    period = await read(old, first, last)
    assert (period["label"], period["requests"], period["failed"]) == ("in the last 40 s", 100, 5)
    assert period["tokens"] == {"prompt": 10_000, "cached": 8000, "predicted": 8200}
    assert period["ttft"] == ["325 ms", "> 5 s", "> 5 s"]
    assert period["routing"] == "Yes: hits come as predicted"
    failed, slow = period["findings"]
    assert failed == "failed requests: 5 of 100 requests in the last 40 s: 5 no_worker."
    assert slow.startswith("slow first tokens: At least 20% ")
    assert (await read(old, first, last, seconds=300))["requests"] == 190

    # No difference is taken from one sample, across a restart, or between two replicas.
    assert (await read(last))["label"] == "since the router started 17 min ago"
    assert (await read(last, totals(70, ok=3), times=[1040, 1120]))["requests"] == 3
    assert (await read(first, last, times=[0, 2]))["requests"] == 200
    assert (await read(first, totals(1040, ok=7)))["requests"] == 7
    added_again = totals(1040, ok=101, hits=(300, 200, 100), counts=(0, 0, 0, 100))
    assert (await read(first, added_again))["tokens"] == {"prompt": 300, "cached": 200, "predicted": 100}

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
