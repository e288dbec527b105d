"""Each hand-off, when a leg fails or the client leaves."""

import asyncio

import pytest

from kvrouter.router.http.pool import ConnectionPool
from tests.support.apis import PATHS
from tests.support.bodies import body_for
from tests.support.fleets import CONNECTORS, split_engines, split_fleet, text_of, unsplit_text
from tests.support.rig import free_port, tokens, words
from tests.support.stub import reply
from tests.support.waiting import eventually

each_connector = pytest.mark.parametrize("connector", CONNECTORS)
each_role = pytest.mark.parametrize("role", ["prefill", "decode"])
PROMPT = tokens(600, 0)
NO_PROBES = {"probe_interval": "600"}


def identity(request):
    params = request.json.get("kv_transfer_params") or {}
    return request.json.get("bootstrap_room") or params.get("transfer_id") or request.headers["x-request-id"]


@each_connector
@each_role
@pytest.mark.parametrize("how", ["dies", "answers 500"])
async def test_fault_5_a_failed_leg_is_retried_elsewhere_under_a_new_identity(rig, connector, role, how):
    fleet = await split_fleet(rig, connector, 2, 2, NO_PROBES)
    victim, other = getattr(fleet, role)
    victim.faults.hang, victim.faults.fail_status = how == "dies", None if how == "dies" else 500
    client = fleet.gateway.begin(PROMPT)
    if how == "dies":
        await eventually(lambda: victim.requests)
        await victim.stop()
    assert text_of(await client) == await unsplit_text(rig, connector, PROMPT)
    assert identity(victim.requests[0]) != identity(other.requests[-1])
    assert sum(each.transfers for each in fleet.decode) == 1
    assert await fleet.gateway.metric("retries_total") == 1
    await eventually(lambda: not any(each.open_requests for each in fleet.engines))
    await fleet.gateway.until("inflight_requests", [0] * 4)


@each_role
async def test_fault_5_the_waiting_leg_is_cancelled_and_the_client_has_the_real_error(rig, role):
    fleet = await split_fleet(rig, "sglang")
    [victim], [peer] = (fleet.prefill, fleet.decode) if role == "prefill" else (fleet.decode, fleet.prefill)
    victim.faults.fail_status = 500
    answer = await fleet.gateway.post(prompt=PROMPT)
    direct = await (await rig.gateway(victim.url)).post(prompt=PROMPT)
    assert (answer.status_code, answer.content) == (500, direct.content)
    await fleet.until_idle()
    assert {each.outcome for each in peer.requests} <= {"aborted"}
    assert await fleet.gateway.metric("retries_refused_total", reason="no_other_worker") == 1


@pytest.mark.parametrize("connector", ["nixl", "nixl_push", "mooncake", "sglang"])
async def test_a_transfer_that_fails_inside_a_200_stream_is_retried_in_every_api(rig, connector):
    fleet = await split_fleet(rig, connector, 1, 2, {"policy": "round_robin"})
    fleet.decode[0].faults.fail_transfers = True
    for seed, (api, path) in enumerate(PATHS.items()):
        answer = await fleet.gateway.http.post(path, json=body_for(PATHS[api], words(60, seed), stream=True))
        assert (answer.status_code, '"error":{' in answer.text, "failed" in answer.text) == (
            200,
            False,
            False,
        )
        assert fleet.decode[1].transfers == seed + 1
        await fleet.gateway.stop()  # A new router has not learnt to avoid the worker.
        fleet.gateway = await rig.router(*fleet.engines, policy="round_robin")
    assert len(fleet.decode[0].requests) == len(PATHS)


@pytest.mark.parametrize("connector", ["nixl", "nixl_push", "mooncake"])
async def test_fault_6_hand_off_data_is_never_sent_twice_and_what_is_left_is_counted(rig, connector):
    fleet = await split_fleet(rig, connector)
    [prefill], [decode] = fleet.prefill, fleet.decode
    decode.faults.fail_transfers = True
    assert text_of(await fleet.gateway.complete(PROMPT)) == await unsplit_text(rig, connector, PROMPT)

    first, second, alone = (each.json.get("kv_transfer_params") for each in decode.requests)
    assert (len(prefill.requests), first != second, alone) == (2, True, None)
    assert await fleet.gateway.metric("handoff_fallbacks_total", reason="stranded_blocks") == 2
    assert "not after a hand-off" in await fleet.gateway.until_warned("transfers_failing", worker=1)


@pytest.mark.parametrize(
    ("connector", "pins"), [*((each, False) for each in CONNECTORS[:-1]), ("nixl", True)]
)
async def test_fault_6_a_client_that_leaves_between_the_legs_strands_nothing(
    rig, connector, pins, monkeypatch
):
    fleet = await split_fleet(rig, connector, flags=NO_PROBES, bidirectional_kv_xfer=pins)
    [decode], send, connecting = fleet.decode, ConnectionPool.send, asyncio.Event()

    async def connect_slowly_once(pool, address, method, *rest):
        if address.url == decode.url and method == "POST" and not connecting.is_set():
            connecting.set()
            await asyncio.Event().wait()
        return await send(pool, address, method, *rest)

    monkeypatch.setattr(ConnectionPool, "send", connect_slowly_once)
    client = fleet.gateway.begin(PROMPT, max_tokens=100)
    await connecting.wait()
    assert sum(each.stranded for each in fleet.engines) > 0
    client.cancel()
    await fleet.until_idle()
    assert [each.json["max_tokens"] for each in decode.requests] == [1]


@each_connector
@pytest.mark.parametrize("phase", ["prefill", "decode's queue", "generating"])
async def test_fault_26_a_client_that_leaves_frees_everything_in_every_api(rig, connector, phase):
    fleet = await split_fleet(rig, connector, time_scale=0.01)
    [prefill], [decode], gateway = fleet.prefill, fleet.decode, fleet.gateway
    holder = prefill if phase == "prefill" else decode
    cases = [(api, stream) for api in PATHS for stream in (False, True)]
    for seed, (api, stream) in enumerate(cases):
        if phase != "generating":
            holder.pause()
        body = body_for(PATHS[api], words(300, seed), limit=20_000, stream=stream)
        client = asyncio.create_task(gateway.http.post(PATHS[api], json=body))
        await eventually(lambda: decode.transfers > seed if phase == "generating" else holder.open_requests)  # noqa: B023
        assert (await gateway.each("inflight_requests"))[1] == 1
        client.cancel()
        await gateway.until("inflight_requests", [0, 0])
        if connector != "lmcache":  # There, the legs go on until decode has emptied its buffer.
            await eventually(lambda: not holder.open_requests)
        holder.resume()
        await eventually(lambda: connector != "lmcache" or decode.transfers > seed)  # noqa: B023
        await fleet.until_idle()
    assert await gateway.metric("requests_total", outcome="client_left") == len(cases)


@each_connector
@each_role
async def test_fault_28_a_reset_connection_costs_no_request_in_any_api(rig, connector, role):
    fleet = await split_fleet(rig, connector)
    [victim] = getattr(fleet, role)
    await fleet.gateway.complete(PROMPT)
    for seed, (api, path) in enumerate(PATHS.items()):
        await eventually(lambda: not any(each.open_requests for each in fleet.engines))
        victim.faults.reset_reused_connections = 1
        answer = await fleet.gateway.http.post(path, json=body_for(PATHS[api], words(300, seed)))
        assert answer.status_code == 200
        assert answer.headers["x-kvrouter-prefill"] != answer.headers["x-kvrouter-decode"]
    assert await fleet.gateway.metric("retries_total", reason="no_reply") == len(PATHS)


@each_connector
async def test_one_dead_prefill_and_one_failing_decode_worker_lose_no_request(rig, monkeypatch, connector):
    monkeypatch.setattr("kvrouter.router.workers.outlier_detector._FIRST_EJECTION_S", 60)
    fleet = await split_fleet(rig, connector, 2, 2, NO_PROBES)
    await fleet.prefill[0].stop()
    fleet.decode[0].faults.fail_status = 500
    prompts = [tokens(300, seed) for seed in range(30)]
    answers = await asyncio.gather(*(fleet.gateway.post(prompt=prompt) for prompt in prompts))
    assert [each.status_code for each in answers] == [200] * 30
    direct = await rig.gateway((await rig.engine(kind=fleet.decode[0].config.kind)).url)
    assert [text_of(each) for each in answers] == [text_of(await direct.complete(p)) for p in prompts]
    assert await fleet.gateway.metric("worker_faults_total", reason="server_error") > 0
    assert await fleet.gateway.metric("worker_warning", reason="failing", role="decode") == 1


@pytest.mark.parametrize("connector", ["nixl", "nixl_push"])
async def test_a_prefill_worker_whose_transfers_fail_has_the_failure_counted(rig, connector):
    params = {"remote_engine_id": "gone", "remote_request_id": "r", "remote_block_ids": [[1]], "tp_size": 1}
    params |= {"remote_host": "127.0.0.1", "remote_port": free_port(), "do_remote_prefill": True}
    broken = await rig.stub(routes={"/v1/completions": reply({"choices": [], "kv_transfer_params": params})})
    sound, decode, _ = await split_engines(rig, connector, 1, 2)
    spec = f"{broken.url},connector={connector},name=broken"
    gateway = await rig.router(*sound, *decode, prefill=[spec], policy="least_loaded")
    await gateway.until("state", ["ready"] * 4)
    sound[0].pause()  # With this request on it, the broken worker always looks the better.
    gateway.begin([1])
    await eventually(lambda: sound[0].open_requests)
    clients = []
    for seed in range(3):
        clients.append(gateway.begin(tokens(40, seed)))
        await eventually(lambda: sound[0].open_requests == seed + 2)  # noqa: B023
    sound[0].resume()
    assert [each.status_code for each in await asyncio.gather(*clients)] == [200] * 3
    assert await gateway.metric("worker_warning", reason="failing", role="decode") == 0
    assert await gateway.metric("worker_warning", reason="failing", worker="broken") == 1


async def test_when_every_transfer_fails_the_last_attempt_goes_without_one(rig):
    fleet = await split_fleet(rig, "nixl", 3, 4)
    for engine in fleet.decode:
        engine.faults.fail_transfers = True
    await fleet.gateway.complete(PROMPT)
    assert [sum(len(each.requests) for each in side) for side in (fleet.prefill, fleet.decode)] == [3, 4]


@pytest.mark.parametrize("connector", ["nixl_push", "mooncake"])
async def test_decode_does_not_wait_for_a_prefill_worker_that_died_after_its_reply(rig, connector):
    fleet = await split_fleet(rig, connector, 2, 1)
    [doomed, sound], [decode] = fleet.prefill, fleet.decode
    decode.faults.hang = True  # As the real one does when nothing is sent.
    client = fleet.gateway.begin(PROMPT, stream=True)
    await eventually(lambda: decode.requests)
    decode.faults.hang = False
    await doomed.stop()
    assert ((await client).status_code, len(sound.requests), decode.transfers) == (200, 1, 1)
    assert await fleet.gateway.metric("worker_faults_total", role="decode") == 0
