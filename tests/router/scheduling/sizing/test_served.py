"""The advice of running routers, through their routes."""

import asyncio
import json
import time

import pytest
from click.testing import CliRunner

from kvrouter.router.cli.plan import plan
from kvrouter.router.cli.status import status
from tests.support.browser import open_tab
from tests.support.rig import tokens, until_acquainted
from tests.support.waiting import eventually


async def advice_of(gateway):
    """As if it had long been running, and the present period had ended."""
    sizing = gateway.router.sizing
    await sizing.close()
    gateway.router.store.questions.timeout_s = 60
    (await eventually(lambda: sizing.advisor.models.get("sim"))).traffic.since = time.monotonic() - 1000
    await sizing.update(time.monotonic() + 10)
    [advice] = (await gateway.admin.get("/admin/sizing")).json()["models"]
    return advice


async def command(which, *arguments):
    return await asyncio.to_thread(CliRunner().invoke, which, arguments)


async def test_each_replica_counts_what_any_has_served_or_holds_or_lost(rig):
    (prefill, decode), redis = await rig.pair(), await rig.redis()
    one, other = [await rig.router(prefill, decode, redis=redis.url, ttft_target="100") for _ in range(2)]
    await until_acquainted(one, other)
    for gateway in (one, other):
        await advice_of(gateway)
    await other.complete(tokens(100, 0))
    prefill.pause()
    one.begin(tokens(100, 1))
    await other.until("inflight_requests", [1, 1])

    async def is_overdue():
        return (await one.explain(tokens(9000, 2)))["candidates"][0]["terms"]["wait"] > 0.2

    await eventually(is_overdue)
    held = one.router.admission.held
    for seed in (2, 2, 3):  # The second is the first one's client, trying again.
        given_up = one.begin(tokens(9000, seed))
        await eventually(lambda: held)
        given_up.cancel()
        await eventually(lambda: not held)
    one.begin(tokens(9000, 4))
    await eventually(lambda: held)
    for gateway in (one, other):
        advice = await advice_of(gateway)
        counts = [
            advice[f"{kind}_per_second"] * advice["window_seconds"] for kind in ("requests", "unserved")
        ]
        assert counts == pytest.approx([5, 3])


async def test_the_metric_status_dashboard_and_plan_all_have_the_advice(rig):
    gateway = await rig.router(await rig.engine(ranks=2, time_scale=0.05))
    assert (await advice_of(gateway))["basis"] == "not_learnt"
    assert "kvrouter_desired_workers{" not in (await gateway.admin.get("/metrics")).text
    flags = "--url", gateway.url, "--workload", "chat", "--trial-requests", "20", "--jobs", "1", "--json", "-"
    assert "has not yet learnt the times of sim" in (await command(plan, *flags)).stderr

    speed, seeds = gateway.router.scheduler.stats["sim"].speed, iter(range(1000))
    while not (speed.knows_prefill and speed.knows_decode):
        await gateway.complete(tokens(300, next(seeds)), stream=True, max_tokens=80, ignore_eos=True)
    advice = await advice_of(gateway)
    [role] = advice["roles"]
    assert (advice["basis"], role["ranks_per_worker"], role["desired_workers"]) == ("traffic", 2, 1)
    assert await gateway.metric("desired_workers", model="sim", role="worker") == 1

    words = "run 1 unsplit worker (now 1"
    assert words in (await command(status, "--url", gateway.url)).stdout
    async with open_tab() as tab:
        await tab.open(gateway.url)
        await tab.shows("#size-answer", words)
        assert tab.faults() == []
    planned = await command(
        plan, *flags, "--ttft-target", "1000", "--gap-target", "100", "--num-blocks", "4096"
    )
    assert planned.exit_code == 0, planned.stderr
    assert "the times learnt for sim" in json.loads(planned.stdout)["notes"][0]
