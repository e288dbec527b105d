"""Workers that pass their health check and do nothing, and workers that are only slow."""

import asyncio
import json
import time

import pytest

from tests.support.fleets import CONNECTORS, split_fleet
from tests.support.rig import tokens
from tests.support.stub import reply
from tests.support.waiting import eventually


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_fault_29_the_streams_of_a_hung_worker_move_and_it_returns_when_it_works(rig, kind):
    engines = await rig.engines(4, kind=kind)
    gateway = await rig.router(*engines, hang_timeout="1", policy="round_robin")
    engines[0].faults.hang = True
    clients = [gateway.begin(tokens(40, seed), stream=True) for seed in range(48)]
    answers = await asyncio.gather(*clients)
    assert all(each.text.endswith("[DONE]\n\n") and '"error"' not in each.text for each in answers)
    assert await gateway.metric("retries_total", reason="hung") >= 1
    assert "no progress" in await gateway.until_warned("hung")
    await gateway.until("state", ["down", "ready", "ready", "ready"])

    engines[0].faults.hang = False
    await gateway.until("state", ["ready"] * 4)
    assert await gateway.each("inflight_requests") == [0] * 4


@pytest.mark.parametrize("connector", CONNECTORS)
@pytest.mark.parametrize("role", ["prefill", "decode"])
async def test_only_the_hung_side_of_a_hand_off_is_taken_out(rig, connector, role):
    fleet = await split_fleet(rig, connector, 2, 2, {"hang_timeout": "0.5"})
    victim = getattr(fleet, role)[0]
    victim.pause()
    await fleet.gateway.complete(tokens(300, 0), stream=True)
    await fleet.gateway.until("state", ["down" if each is victim else "ready" for each in fleet.engines])
    victim.resume()
    await fleet.gateway.until("state", ["ready"] * 4)
    assert not victim.crash_reason


async def test_a_hang_is_found_although_every_client_gives_up_first(rig):
    engine = await rig.engine()
    gateway = await rig.router(engine, hang_timeout="0.5", request_timeout="50ms")
    engine.faults.hang = True
    assert (await gateway.post(prompt=[1])).json()["error"]["code"] == "timeout"
    await gateway.until("state", ["down"])


async def test_a_running_stream_ends_in_an_error_when_its_worker_hangs(rig):
    engine = await rig.engine(time_scale=0.1)
    gateway = await rig.router(engine, hang_timeout="0.5")
    async with gateway.http.stream(
        "POST", "/v1/completions", json={"prompt": [1], "stream": True, "max_tokens": 20_000}
    ) as stream:
        engine.pause()
        assert b"it made no progress" in await stream.aread()
    assert await gateway.each("state") == ["down"]


async def test_a_long_unstreamed_reply_is_no_hang_while_a_trial_is_answered(rig):
    finish = asyncio.Event()

    async def answer(call):
        if json.loads(call.body)["max_tokens"] > 1:
            await finish.wait()
        return reply({})

    async def has_outlasted_the_timeout():
        return await gateway.metric("watchdog_findings_total", finding="trial_answered") > 4

    gateway = await rig.router((await rig.stub(routes={"/v1/completions": answer})).url, hang_timeout="1")
    client = gateway.begin([1])
    await eventually(has_outlasted_the_timeout)
    finish.set()
    assert (await client).status_code == 200


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_a_long_unstreamed_reply_is_no_hang_while_the_engines_counters_move(rig, kind):
    # With room for one request, a trial would never be answered.
    engine = await rig.engine(kind=kind, time_scale=1, max_running=1, events="off")
    gateway = await rig.router(engine, hang_timeout="1")
    await gateway.complete([1], max_tokens=150)
    assert await gateway.metric("watchdog_findings_total", finding="hung_rank") == 0


async def test_a_silent_prefill_gets_twice_its_estimate(rig):
    short, long = await rig.engines(2, max_model_len=2**18, num_blocks=2**14)
    clients = []
    for engine, length in ((long, 200_000), (short, 10)):
        engine.faults.hang = True
        gateway = await rig.router(engine, hang_timeout="0.2")
        clients.append(gateway.begin(tokens(length, 0), stream=True))
        await eventually(lambda: engine.requests)  # noqa: B023
    assert (await clients[1]).status_code == 504
    assert (clients[0].done(), long.requests[0].outcome) == (False, None)


async def test_a_trial_takes_the_route_that_the_model_has(rig):
    stub = await rig.stub(routes={"/v1/embeddings": lambda call: asyncio.Event().wait()})
    gateway = await rig.router(stub.url, hang_timeout="0.2")
    assert (await gateway.post("/v1/embeddings", input="hi")).status_code == 504
    stub.routes["/v1/embeddings"] = reply({})
    await gateway.until("state", ["ready"])


async def test_the_routers_own_stall_is_not_taken_for_the_workers(rig):
    engine = await rig.engine(time_scale=1)
    gateway = await rig.router(engine, hang_timeout="0.5", stall_timeout="0.5")
    body = {"prompt": [1], "stream": True, "max_tokens": 20}
    async with gateway.http.stream("POST", "/v1/completions", json=body) as stream:
        time.sleep(0.7)  # noqa: ASYNC251
        assert (await stream.aread()).count(b'"text"') == 20
