"""Holding, priorities and shedding, through the router's routes."""

import asyncio
import json

import pytest

from kvrouter.router.config.load import load_settings
from kvrouter.router.config.values import ConfigError
from tests.support.rig import prefill_of, tokens
from tests.support.waiting import eventually


async def until_held(gateway, count):
    async def matches():
        return await gateway.metric("held_requests") == count

    await eventually(matches)


async def stalled(rig, kind="vllm", **flags):
    """A pair whose prefill worker is paused, and long overdue with one request."""
    prefill, decode = await rig.pair(kind=kind)
    gateway = await rig.router(prefill, decode, **{"ttft_target": "100", **flags})
    prefill.pause()
    first = gateway.begin(tokens(100, 0))

    async def is_stalled():
        return (await gateway.explain(tokens(3000, 1)))["candidates"][0]["terms"]["wait"] > 0.1

    await eventually(is_stalled)
    return gateway, prefill, first


async def test_held_requests_go_by_priority_and_a_client_that_leaves_frees_its_place(rig):
    gateway, prefill, first = await stalled(rig)
    asked = [{"priority": 5}, {}, {"headers": {"x-kvrouter-priority": "9"}, "priority": 7}, {"priority": -1}]
    held = [gateway.begin(tokens(3000 + place, place), **each) for place, each in enumerate(asked)]
    leaver = gateway.begin(tokens(2500, 9), priority=-100)
    await until_held(gateway, 5)
    explained = await gateway.explain(tokens(3000, 10), priority=1)
    queue = explained["queue"]
    assert (queue["action"], queue["priority"], queue["requests_ahead"]) == ("hold", -1, 4)
    assert explained["candidates"][0]["terms"]["held_ahead"] > 0.5
    leaver.cancel()
    await until_held(gateway, 4)

    prefill.resume()
    assert [reply.status_code for reply in await asyncio.gather(first, *held)] == [200] * 5
    assert [len(json.loads(each.body)["prompt"]) for each in prefill.requests] == [
        100,
        3002,
        3003,
        3001,
        3000,
    ]
    assert await gateway.metric("holds_total", outcome="client_left") == 1
    assert await gateway.metric("holds_total", outcome="rank_free") == 4
    assert await gateway.metric("held_seconds_total") > 0
    await gateway.until("inflight_requests", [0, 0])


async def test_a_held_request_moves_to_a_worker_that_joins(rig):
    gateway, _, _ = await stalled(rig)
    held = gateway.begin(tokens(3000, 1))
    await until_held(gateway, 1)
    newcomer = await rig.engine(role="prefill")
    await gateway.admin.post("/admin/workers", json={"url": newcomer.url, "role": "prefill"})
    assert prefill_of(await held) == (await gateway.each("id"))[2]


@pytest.mark.parametrize(("drained", "status"), [(0, 200), (1, 503)])
async def test_a_held_request_does_not_wait_for_a_worker_that_is_drained(rig, drained, status):
    # SGLang's prefill cannot take over from a drained decode worker.
    gateway, prefill, _ = await stalled(rig, kind="sglang" if drained else "vllm")
    held = gateway.begin(tokens(3000, 1))
    await until_held(gateway, 1)
    await gateway.admin.post(f"/admin/workers/{(await gateway.each('id'))[drained]}/drain")
    assert ((await held).status_code, len(prefill.requests)) == (status, 1)
    assert await gateway.metric("held_requests") == 0


async def test_shedding_answers_429_with_retry_after_and_stops_when_the_fleet_recovers(rig):
    gateway, prefill, first = await stalled(rig, shed="true", ttft_target="0.3")
    reply = await gateway.post(prompt=tokens(3000, 1))
    assert (reply.status_code, reply.json()["error"]["code"]) == (429, "overloaded")
    assert 1 <= int(reply.headers["retry-after"]) <= 60
    assert (await gateway.metric("shed_total", reason="ttft_target"), len(prefill.requests)) == (1, 1)
    prefill.resume()
    await first
    await gateway.complete(tokens(20_000, 2))


async def test_a_priority_that_is_no_number_is_named(rig):
    gateway = await rig.router(await rig.engine())
    reply = await gateway.post(prompt=[1], headers={"x-kvrouter-priority": "high"})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "x-kvrouter-priority")


def test_shed_is_a_switch():
    assert [load_settings({}, {"KVROUTER_SHED": text}).shed for text in ("", "True", "0")] == [
        False,
        True,
        False,
    ]
    with pytest.raises(ConfigError, match="shed: 'maybe' is neither true nor false"):
        load_settings({"shed": "maybe"}, {})
