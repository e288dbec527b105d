"""Workers that pass their health check and do nothing, workers that pause, and workers that are only slow."""

import asyncio
import json
import time

import pytest

from kvrouter.router.health import stall_detector
from tests.support.fleets import CONNECTORS, split_fleet, text_of, unsplit_text
from tests.support.rig import tokens
from tests.support.stub import STREAM_HEAD, chunk, reply
from tests.support.waiting import eventually

each_kind = pytest.mark.parametrize("kind", ["vllm", "sglang"])
TOKEN = b'data: {"choices": [{"text": "a"}]}\n\n'


def is_whole(answer):
    return answer.text.endswith("[DONE]\n\n") and '"error"' not in answer.text


async def until_found(gateway, finding, times=1):
    async def is_found():
        return await gateway.metric("watchdog_findings_total", finding=finding) >= times

    await eventually(is_found)


async def begin_flowing(gateway, count, max_tokens=300):
    """Streams that have had their first output."""
    before = await gateway.metric("time_to_first_token_seconds_count")
    clients = [gateway.begin(tokens(40, seed), stream=True, max_tokens=max_tokens) for seed in range(count)]

    async def all_flow():
        return await gateway.metric("time_to_first_token_seconds_count") == before + count

    await eventually(all_flow)
    return clients


@each_kind
async def test_fault_29_the_streams_of_a_hung_worker_move_and_it_returns_when_it_works(rig, kind):
    engines = await rig.engines(4, kind=kind)
    gateway = await rig.router(*engines, hang_timeout="1", policy="round_robin")
    engines[0].faults.hang = True
    clients = [gateway.begin(tokens(40, seed), stream=True) for seed in range(48)]
    assert all(map(is_whole, await asyncio.gather(*clients)))
    assert await gateway.metric("retries_total", reason="hung") >= 1
    assert "no progress" in await gateway.until_warned("hung")
    await gateway.until("state", ["down", "ready", "ready", "ready"])

    engines[0].faults.hang = False
    await gateway.until("state", ["ready"] * 4)
    assert await gateway.each("inflight_requests") == [0] * 4


async def test_a_silent_worker_gets_no_new_work_while_its_streams_wait_for_it(rig):
    paused, sound = await rig.engines(2, time_scale=0.2)
    gateway = await rig.router(paused, sound, hang_timeout="0.5", policy="round_robin", resume="never")
    clients = await begin_flowing(gateway, 4)
    paused.pause()
    await gateway.until("state", ["down", "ready"])
    answers = [await gateway.complete([1]) for _ in range(4)]
    assert {each.headers["x-kvrouter-decode"] for each in answers} == {(await gateway.each("id"))[1]}
    paused.resume()
    assert all(map(is_whole, await asyncio.gather(*clients)))
    assert await gateway.metric("retries_total") == 0


async def test_only_the_hung_rank_of_a_worker_is_avoided(rig):
    engine = await rig.engine(ranks=2)
    gateway = await rig.router(engine, hang_timeout="0.5", policy="round_robin")
    engine.ranks[0].pause()
    answers = await asyncio.gather(*(gateway.post(prompt=tokens(40, seed), stream=True) for seed in range(6)))
    assert all(map(is_whole, answers))
    assert "rank 0" in await gateway.until_warned("hung")
    assert await gateway.each("state") == ["ready"]


@each_kind
async def test_a_fleet_wide_pause_ejects_nobody_and_loses_nothing(rig, kind):
    """The last worker has no request, so only a canary shows that it is no place to move to."""
    engines = await rig.engines(3, kind=kind, time_scale=0.2)
    gateway = await rig.router(*engines, hang_timeout="1", policy="round_robin")
    clients = await begin_flowing(gateway, 1)
    for engine in engines:
        engine.pause()
    clients.append(gateway.begin([1], stream=True))
    states = set()
    await until_found(gateway, "silent_rank")
    time.sleep(0.5)  # noqa: ASYNC251 - the router's own stall must not hasten a verdict

    async def all_are_hung():
        states.update(await gateway.each("state"))
        return await gateway.metric("worker_warning", reason="hung") == 3

    await eventually(all_are_hung)
    clients += [gateway.begin(tokens(40, 9), stream=True)]
    await eventually(
        lambda: any(each.json["prompt"] == tokens(40, 9) for e in engines for each in e.requests)
    )
    for engine in engines:
        engine.resume()
    assert all(map(is_whole, await asyncio.gather(*clients)))
    assert (states, await gateway.metric("retries_total")) == ({"ready"}, 0)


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


@pytest.mark.parametrize("connector", CONNECTORS)
@pytest.mark.parametrize("role", ["prefill", "decode"])
async def test_the_last_worker_of_a_role_stays_ready_through_a_pause(rig, connector, role):
    fleet = await split_fleet(rig, connector, flags={"hang_timeout": "0.4"})
    [victim], gateway, prompt = getattr(fleet, role), fleet.gateway, tokens(300, 0)
    victim.pause()
    client = gateway.begin(prompt)
    await gateway.until_warned("hung", fleet.engines.index(victim))
    assert await gateway.each("state") == ["ready", "ready"]
    victim.resume()
    assert text_of(await client) == await unsplit_text(rig, connector, prompt)


@pytest.mark.parametrize("connector", ["nixl", "nixl_push"])
@pytest.mark.parametrize("hang_timeout", ["0.4", "600"])
async def test_a_request_whose_lease_may_lapse_is_never_served_from_it(
    rig, monkeypatch, connector, hang_timeout
):
    monkeypatch.setattr(stall_detector, "LEASE_OUTLASTS_SILENCE_S", 0.3)
    fleet = await split_fleet(rig, connector, flags={"hang_timeout": hang_timeout})
    [decode], prompt = fleet.decode, tokens(300, 0)
    decode.faults.hang = True
    client = fleet.gateway.begin(prompt)
    await eventually(lambda: decode.requests)
    if hang_timeout == "600":  # It is not yet suspect, so it gets the request again.
        decode.faults.hang = False
    assert text_of(await client) == await unsplit_text(rig, connector, prompt)
    assert (decode.requests[0].outcome, decode.transfers) == ("aborted", 0)
    assert await fleet.gateway.metric("watchdog_findings_total", finding="lease_lapsing") >= 1


async def test_an_old_data_parallel_sglang_prefill_survives_its_canaries(rig):
    fleet = await split_fleet(rig, "sglang", flags={"hang_timeout": "0.4"}, ranks=2, version="0.5.23")
    [prefill], gateway = fleet.prefill, fleet.gateway
    prefill.pause()
    client = gateway.begin(tokens(40, 0))
    await gateway.until_warned("unhealthy")  # Its own verdict on a /health_generate that timed out.
    assert await gateway.each("state") == ["ready", "ready"]
    prefill.resume()
    assert ((await client).status_code, prefill.crash_reason) == (200, None)

    async def is_clear():
        return await gateway.metric("worker_warning", reason="unhealthy") == 0

    await eventually(is_clear)
    direct = asyncio.create_task((await rig.gateway(prefill.url)).post(prompt=[1], max_tokens=1))
    await eventually(lambda: prefill.crash_reason)
    await asyncio.gather(direct, return_exceptions=True)


async def test_a_hang_is_found_although_every_client_gives_up_first(rig):
    hung, sound = await rig.engines(2)
    gateway = await rig.router(hung, sound, hang_timeout="0.5", request_timeout="50ms", policy="round_robin")
    hung.faults.hang = True
    assert (await gateway.post(prompt=[1])).json()["error"]["code"] == "timeout"
    await gateway.until("state", ["down", "ready"])


async def test_the_requests_of_a_hung_worker_end_at_the_stall_timeout(rig):
    engine = await rig.engine(time_scale=0.1)
    gateway = await rig.router(engine, hang_timeout="0.2", stall_timeout="0.8")
    [flowing] = await begin_flowing(gateway, 1, max_tokens=20_000)
    engine.pause()
    waiting = await gateway.post(prompt=[1])
    assert (waiting.status_code, "it made no progress" in waiting.text) == (504, True)
    assert "its stream was silent for 0.8 s" in (await flowing).text


async def test_the_requests_of_a_hung_worker_end_once_it_says_that_it_is_dead(rig):
    engine = await rig.engine(time_scale=0.1)
    gateway = await rig.router(engine, hang_timeout="0.4")
    [client] = await begin_flowing(gateway, 1, max_tokens=20_000)
    engine.pause()
    engine.faults.unhealthy = True
    assert "its engine has died" in (await client).text
    assert await gateway.each("state") == ["down"]


async def test_sse_comments_are_not_progress(rig):
    async def comment_for_ever(call):
        if json.loads(call.body).get("stream"):
            call.writer.write(STREAM_HEAD + chunk(TOKEN))
        while not call.writer.is_closing():
            call.writer.write(chunk(b": keep-alive\n\n") if json.loads(call.body).get("stream") else b"")
            await asyncio.sleep(0.02)

    stub = await rig.stub(routes={"/v1/completions": comment_for_ever})
    gateway = await rig.router(stub.url, hang_timeout="0.2", stall_timeout="0.6")
    assert "its stream was silent" in (await gateway.post(prompt=[1], stream=True)).text
    assert await gateway.metric("watchdog_findings_total", finding="hung_rank") == 1


@each_kind
async def test_visible_progress_outweighs_a_failing_probe(rig, kind):
    doubted, sound = await rig.engines(2, kind=kind, time_scale=0.2)
    gateway = await rig.router(doubted, sound, hang_timeout="2", policy="round_robin")
    await begin_flowing(gateway, 1, max_tokens=20_000)
    doubted.faults.unhealthy = True
    await gateway.until_warned("unhealthy")
    for _ in range(4):
        await gateway.complete([1])
    assert (await gateway.each("state"), len(doubted.requests)) == (["ready", "ready"], 3)
    await gateway.leave()
    await gateway.until("state", ["down", "ready"])


async def test_a_worker_whose_probes_fail_is_avoided_unless_it_is_the_last(rig):
    stubs = [await rig.stub(routes={"/v1/completions": reply({})}) for _ in range(2)]
    gateway = await rig.router(*(stub.url for stub in stubs), policy="round_robin")
    await gateway.until("state", ["ready", "ready"])
    stubs[0].routes["/health"] = b"not HTTP"
    await gateway.until("state", ["down", "ready"])
    for _ in range(4):
        await gateway.complete([1])
    assert not stubs[0].calls_to("/v1/completions")

    stubs[1].routes["/health"] = b"not HTTP"
    await gateway.until_warned("unreachable", 1)
    await gateway.until("state", ["ready", "ready"])
    await gateway.complete([1])


async def test_a_connection_that_times_out_does_not_take_the_last_worker_out(rig, monkeypatch):
    stub = await rig.stub(routes={"/v1/completions": reply({})})
    gateway = await rig.router(stub.url, probe_interval="600")
    with monkeypatch.context() as patches:
        patches.setattr("kvrouter.router.http.pool._CONNECT_TIMEOUT_S", 0)
        assert "no connection within" in (await gateway.post(prompt=[1])).text
    await gateway.complete([1])


async def test_a_long_unstreamed_reply_is_no_hang_while_a_canary_is_answered(rig):
    finish = asyncio.Event()

    async def answer(call):
        if json.loads(call.body)["max_tokens"] > 1:
            await finish.wait()
        return reply({})

    gateway = await rig.router((await rig.stub(routes={"/v1/completions": answer})).url, hang_timeout="1")
    client = gateway.begin([1])
    await until_found(gateway, "trial_answered", 5)
    finish.set()
    assert (await client).status_code == 200
    assert await gateway.metric("watchdog_findings_total", finding="hung_rank") == 0


@each_kind
async def test_a_long_unstreamed_reply_is_no_hang_while_the_engines_counters_move(rig, kind):
    # With room for one request, a canary would never be answered.
    engine = await rig.engine(kind=kind, time_scale=1, max_running=1, events="off")
    gateway = await rig.router(engine, hang_timeout="1")
    await gateway.complete([1], max_tokens=150)
    assert await gateway.metric("watchdog_findings_total", finding="hung_rank") == 0


async def test_a_silent_prefill_gets_twice_its_estimate(rig):
    short, long = await rig.engines(2, max_model_len=2**18, num_blocks=2**14)
    gateways = []
    for engine, length in ((long, 200_000), (short, 10)):
        engine.faults.hang = True
        gateways.append(await rig.router(engine, hang_timeout="0.2"))
        gateways[-1].begin(tokens(length, 0), stream=True)
        await eventually(lambda: engine.requests)  # noqa: B023
    await until_found(gateways[1], "hung_rank")
    assert await gateways[0].metric("watchdog_findings_total", finding="silent_rank") == 0


async def test_a_canary_takes_the_route_that_the_model_has(rig):
    stub = await rig.stub(routes={"/v1/embeddings": lambda call: asyncio.Event().wait()})
    gateway = await rig.router(stub.url, hang_timeout="0.2", stall_timeout="0.2")
    assert (await gateway.post("/v1/embeddings", input="hi")).status_code == 504
    stub.routes["/v1/embeddings"] = reply({})
    await until_found(gateway, "trial_answered")


async def test_the_routers_own_stall_is_not_taken_for_the_workers(rig):
    engine = await rig.engine(time_scale=1)
    gateway = await rig.router(engine, hang_timeout="0.5", stall_timeout="0.5")
    body = {"prompt": [1], "stream": True, "max_tokens": 20}
    async with gateway.http.stream("POST", "/v1/completions", json=body) as stream:
        time.sleep(0.7)  # noqa: ASYNC251
        assert (await stream.aread()).count(b'"text"') == 20


async def test_a_worker_that_refuses_canaries_is_not_hung_for_want_of_traffic(rig):
    async def refuse_canaries(call):
        return reply({}, 400) if json.loads(call.body)["max_tokens"] == 1 else await asyncio.Event().wait()

    metrics = reply("vllm:generation_tokens_total 0\n")
    stub = await rig.stub(routes={"/v1/completions": refuse_canaries, "/metrics": metrics})
    gateway = await rig.router(stub.url, hang_timeout="0.4", request_timeout="50ms")
    assert (await gateway.post(prompt=[1])).status_code == 504
    await until_found(gateway, "trial_answered")


@pytest.mark.parametrize("connector", ["nixl_push", "mooncake"])
async def test_decode_does_not_wait_for_a_prefill_worker_that_was_removed_and_died(rig, connector):
    fleet = await split_fleet(rig, connector, 0, 1, {"hang_timeout": "2"})
    [decode], gateway = fleet.decode, fleet.gateway
    doomed = await rig.engine(role="prefill", connector=connector)
    keys = dict(each.split("=") for each in doomed.spec.split(",")[1:])
    added = await gateway.admin.post("/admin/workers", json={"url": doomed.url, "role": "prefill", **keys})
    decode.faults.hang = True  # As the real one does when nothing is sent.
    client = gateway.begin(tokens(300, 0), stream=True)
    await eventually(lambda: decode.requests)
    decode.faults.hang = False
    await gateway.admin.delete(f"/admin/workers/{added.json()['id']}")
    await doomed.stop()
    assert is_whole(await client)


async def test_paused_mooncake_bootstrap_servers_use_up_no_attempts(rig, monkeypatch):
    monkeypatch.setattr("kvrouter.router.handoff.connectors.mooncake._QUERY_TIMEOUT_S", 0.02)
    prefill = await rig.engines(4, role="prefill", connector="mooncake")
    silent = await rig.stub(routes={"/query": lambda call: asyncio.Event().wait()})
    specs = [f"{each.url},connector=mooncake,bootstrap_port={silent.port}" for each in prefill]
    gateway = await rig.router(await rig.engine(role="decode", connector="mooncake"), prefill=specs)
    await gateway.until("state", ["ready"] * 5)
    await gateway.complete(tokens(300, 0))


async def test_a_sleeping_worker_stays_down_while_its_metrics_fail(rig):
    stub = await rig.stub(routes={"/metrics": reply('vllm:engine_sleep_state{sleep_state="awake"} 0\n')})
    gateway = await rig.router(stub.url, ready=False, probe_interval="0.01")
    await gateway.until_warned("asleep")
    stub.routes["/metrics"] = reply("", 500)
    stub.calls.clear()
    await eventually(lambda: len(stub.calls_to("/health")) > 12)
    assert await gateway.each("state") == ["down"]
