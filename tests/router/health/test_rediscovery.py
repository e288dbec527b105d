"""A worker that describes itself only in part."""

import asyncio
import json

import pytest

from tests.support.stub import reply
from tests.support.waiting import eventually


async def test_facts_that_are_missing_are_asked_for_again_soon_and_then_less_often(rig):
    stub = await rig.stub("sglang", routes={"/server_info": reply("busy", 500)})
    await rig.router(stub.url, probe_interval="0.01", ready=False)
    await eventually(lambda: len(stub.calls_to("/server_info")) >= 6)
    calls = "".join({"/server_info": " ", "/health": "h"}.get(call.path, "") for call in stub.calls)
    assert [len(checks) for checks in calls.split()][:5] == [1, 2, 4, 8, 10]


PREFILL_INFO = reply({"disaggregation_mode": "prefill", "disaggregation_bootstrap_port": 9123})


async def sglang_pair(rig, routes, spec="", **options):
    """The prefill worker has these routes."""
    answers = {"/v1/completions": reply({})}
    prefill, decode = [await rig.stub("sglang", routes=answers | each) for each in (routes, {})]
    given = {"prefill": [prefill.url + spec], "decode": [decode.url], "probe_interval": "0.01"}
    return prefill, decode, await rig.router(**given, **options)


async def port_told_to(decode, gateway):
    await gateway.complete([1, 2])
    return json.loads(decode.calls_to("/v1/completions")[-1].body)["bootstrap_port"]


async def test_a_prefill_worker_is_not_paired_before_it_has_told_its_bootstrap_port(rig):
    calls, may_answer = [], asyncio.Event()

    async def fail_once(call):
        calls.append(call)
        if len(calls) == 1:
            return reply("busy", 500)
        await may_answer.wait()
        return PREFILL_INFO

    _, decode, gateway = await sglang_pair(rig, {"/server_info": fail_once}, ready=False)
    await eventually(lambda: len(calls) > 1)
    await gateway.until("state", ["down", "ready"])
    may_answer.set()
    await gateway.ready()
    assert await port_told_to(decode, gateway) == 9123


@pytest.mark.parametrize(
    ("status", "spec", "port"), [(404, "", 8998), (500, "", 8998), (500, ",bootstrap_port=9000", 9000)]
)
async def test_a_prefill_worker_that_never_tells_its_port_still_serves(rig, status, spec, port):
    _, decode, gateway = await sglang_pair(rig, {"/server_info": reply("no", status)}, spec)
    assert await port_told_to(decode, gateway) == port


async def test_a_bootstrap_port_that_is_told_late_is_taken_while_another_route_fails(rig):
    prefill, decode, gateway = await sglang_pair(
        rig, dict.fromkeys(["/server_info", "/model_info"], reply("", 500))
    )
    prefill.routes["/server_info"] = PREFILL_INFO
    asked = len(prefill.calls_to("/server_info"))
    await eventually(lambda: len(prefill.calls_to("/server_info")) > asked + 1)
    assert await port_told_to(decode, gateway) == 9123


async def test_a_worker_whose_metrics_fail_at_first_waits_for_them_to_show_its_role(rig):
    stub = await rig.stub(routes={"/metrics": reply("busy", 500), "/version": reply({"version": "0.36.0"})})
    gateway = await rig.router(stub.url, probe_interval="0.3", ready=False)
    assert "not yet shown its role" in await gateway.until_warned("unhealthy")
    stub.routes["/metrics"] = reply(
        "vllm:external_prefix_cache_queries_total 0\nlmcache:local_cpu_hot_cache_count 0\n"
    )
    await gateway.until_warned("role")
    assert ((await gateway.post(prompt=[1])).status_code, stub.calls_to("/v1/completions")) == (503, [])
