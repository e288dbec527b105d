"""Probing, and what operators are told when a worker is not what we took it for."""

import json

import pytest

from kvrouter.events.sockets import Attach, EventSource
from kvrouter.router.config.load import load_settings
from kvrouter.router.engines.client import ProbeError, WorkerClient
from kvrouter.router.engines.endpoints import configured_source, reported_source
from kvrouter.router.engines.registry import profile_of
from kvrouter.router.engines.scrapes import Scrapes
from kvrouter.router.engines.sglang import probing as sglang
from kvrouter.router.http.address import Address
from kvrouter.router.http.pool import ConnectionPool
from tests.support.publisher import stored
from tests.support.rig import free_port, tokens, warm
from tests.support.stub import reply
from tests.support.waiting import eventually


@pytest.mark.parametrize(("kind", "version"), [("vllm", "0.32.0"), ("sglang", "1.0.1")])
async def test_a_bare_url_yields_everything(rig, kind, version):
    engine = await rig.engine(kind=kind, adapters=("sql",), ranks=2, block_size=32, num_blocks=100)
    gateway = await rig.router(engine.url.removeprefix("http://") + "/v1/")
    [worker] = await gateway.workers()
    assert (worker["url"], worker["engine"], worker["version"]) == (engine.url, kind, version)
    assert (worker["state"], worker["models"], worker["warnings"]) == ("ready", ["sim", "sql"], [])
    assert [
        (
            rank["rank"],
            rank["block_size"],
            rank["capacity_blocks"],
            rank["events"]["endpoint"],
            rank["events"]["replay"],
        )
        for rank in worker["ranks"]
    ] == [
        (number, 32, 100, rank.events_endpoint, rank.replay_endpoint)
        for number, rank in enumerate(engine.ranks)
    ]


async def test_workers_may_start_after_the_router(rig):
    port = free_port()
    gateway = await rig.router(f"127.0.0.1:{port}", ready=False)
    assert "refused" in await gateway.until_warned("unreachable")
    assert [(await gateway.http.get(path)).status_code for path in ("/health", "/ready")] == [200, 503]
    assert (await gateway.post(prompt=[1])).json()["error"]["message"] == "No worker is ready: 1 worker down."
    await rig.engine(port=port)
    await gateway.ready()
    await gateway.complete([1])
    assert await gateway.each("warnings") == [[]]


async def test_an_unhealthy_worker_is_set_aside_and_keeps_its_blocks(rig):
    engine = await rig.engine()
    gateway = await rig.router(engine)
    await gateway.complete(tokens(40, 0))
    engine.faults.unhealthy = True
    await gateway.until("state", ["down"])
    assert (await gateway.post(prompt=[1])).status_code == 503
    engine.faults.unhealthy = False
    await gateway.until("state", ["ready"])
    assert await gateway.cached(tokens(40, 0)) == [32]


async def test_another_engine_at_the_same_address_starts_afresh(rig):
    port = free_port()
    first = await rig.engine(port=port)
    gateway = await rig.router(first)
    await gateway.complete(tokens(40, 0))
    await gateway.until("cached_blocks", [2])
    await first.stop()
    second = await rig.engine(port=port)  # With new event ports.
    await warm(second, prompt=tokens(20, 1))
    await gateway.until("cached_blocks", [1])
    await second.stop()
    await rig.engine(port=port, kind="sglang", model="other", ranks=2)
    await gateway.until("models", [["other"]])
    assert (await gateway.each("cached_blocks"), (await gateway.post(prompt=[1])).status_code) == ([0], 404)


async def test_several_models_share_a_fleet(rig):
    pair, other = await rig.pair(model="a"), await rig.engine(kind="sglang", model="b")
    gateway = await rig.router(*pair, other)
    assert sorted(card["id"] for card in (await gateway.http.get("/v1/models")).json()["data"]) == ["a", "b"]
    for model in "abb":
        await gateway.complete([1, 2], model=model)
    assert [len(each.requests) for each in (*pair, other)] == [1, 1, 2]
    unnamed = await gateway.http.post("/v1/completions", json={"prompt": [1]})
    assert (unnamed.status_code, unnamed.json()["error"]["param"]) == (400, "model")


async def test_an_adapter_goes_only_to_workers_that_have_it_even_if_it_is_loaded_later(rig):
    stubs = [await rig.stub(routes={"/v1/completions": reply({})}) for _ in range(2)]
    gateway = await rig.router(*(stub.url for stub in stubs))
    stubs[1].routes["/v1/models"] = reply({"data": [{"id": "sim"}, {"id": "sql", "parent": "sim"}]})
    await gateway.until("adapters", [[], ["sql"]])
    for _ in range(3):
        await gateway.complete([1], model="sql")
    assert [len(stub.calls_to("/v1/completions")) for stub in stubs] == [0, 3]


async def test_a_worker_that_lists_no_models_gets_requests_for_any(rig):
    stub = await rig.stub(routes={"/v1/completions": reply({"choices": []})})
    del stub.routes["/v1/models"]
    gateway = await rig.router(stub.url)
    assert (await gateway.complete([1], model="anything")).json() == {"choices": []}


@pytest.mark.parametrize(("status", "state"), [(400, "ready"), (404, "down"), (502, "down")])
async def test_a_worker_that_lists_no_models_must_show_an_inference_route(rig, status, state):
    stub = await rig.stub(routes={"/v1/models": reply({"data": []}), "/v1/embeddings": reply({}, status)})
    gateway = await rig.router(stub.url, ready=False)
    await eventually(lambda: len(stub.calls_to("/v1/embeddings")) > 1)
    assert await gateway.each("state") == [state]
    assert {call.body for call in stub.calls_to("/v1/embeddings")} == {b"[]"}


async def test_a_sleeping_vllm_is_down_until_it_wakes(rig):
    sleeper, other = await rig.engines(2)
    gateway = await rig.router(sleeper, other)
    sleeper.sleep()
    assert "/wake_up" in await gateway.until_warned("asleep")
    for seed in range(4):
        await gateway.complete(tokens(40, seed))
    assert (await gateway.each("state"), len(sleeper.requests)) == (["down", "ready"], 0)
    sleeper.wake_up()
    await gateway.until("state", ["ready", "ready"])
    assert await gateway.each("warnings") == [[], []]


async def test_an_sglang_that_a_slow_health_check_marked_unready_comes_back(rig):
    async def generate(call):
        stub.routes["/ready"] = reply("")
        return reply("")

    stub = await rig.stub("sglang", routes={"/ready": reply("", 503), "/health_generate": generate})
    await rig.router(stub.url)


@pytest.mark.parametrize(
    ("kind", "routes", "certain"),
    [
        ("vllm", {"/health": 503}, True),
        ("vllm", {"/health": 504}, False),
        ("sglang", {"/ready": 503, "/health_generate": 503}, True),
        ("sglang", {"/ready": 503, "/health_generate": None}, False),
        ("sglang", {"/health": 503}, False),
    ],
)
async def test_a_failure_is_certain_only_if_the_engine_states_it(rig, monkeypatch, kind, routes, certain):
    async def never(call):
        await call.reader.read()

    monkeypatch.setattr(sglang, "_RECOVERY_TIMEOUT_S", 5.0 if certain else 0.1)
    stub = await rig.stub(
        kind, routes={path: reply("", code) if code else never for path, code in routes.items()}
    )
    pool = ConnectionPool()
    rig.stack.callback(pool.close)
    with pytest.raises(ProbeError) as failure:
        await profile_of(kind).check(WorkerClient(pool, Address.parse(stub.url), []), Scrapes())
    assert (failure.value.reason, failure.value.certain) == ("unhealthy", certain)


async def test_a_url_that_is_no_engines_gets_no_traffic(rig):
    engine = await rig.engine()
    gateway = await rig.router(f"{engine.url}/mistyped", ready=False)
    assert "is this an engine's URL" in await gateway.until_warned("unexpected_reply")
    assert await gateway.each("state") == ["down"]


async def test_json_nested_too_deeply_costs_only_what_it_would_have_told(rig):
    nested = '{"x":' + "[" * 50_000 + "]" * 50_000 + "}"
    vllm = await rig.stub(routes={"/version": reply(nested)})
    sglang = await rig.stub("sglang", routes={"/server_info": reply({"kv_events_config": nested})})
    gateway = await rig.router(vllm.url, sglang.url, ready=False)
    await gateway.until("state", ["ready", "ready"])
    assert "/version" in await gateway.until_warned("discovery")


async def test_adapters_of_one_name_on_different_models_are_not_paired(rig):
    prefill = await rig.engine(role="prefill", model="a", adapters=("sql",))
    decode = await rig.engine(role="decode", model="b", adapters=("sql",))
    await (await rig.router(prefill, decode)).complete([1, 2], model="sql")
    assert not prefill.requests


async def test_a_discovery_route_that_fails_for_a_while_does_not_cost_the_index(rig):
    publisher = rig.publisher()
    stub = await rig.stub(routes={"/kv_event_sources": reply({"0": {"endpoint": publisher.endpoint}})})
    gateway = await rig.router(stub.url)
    await publisher.subscribed()
    await gateway.until_applied(publisher.send(stored([1], range(4))))
    stub.routes["/kv_event_sources"] = reply({}, 500)
    assert "/kv_event_sources answered 500" in await gateway.until_warned("discovery")
    stub.routes["/v1/models"] = reply({"data": [{"id": "sim"}, {"id": "sql", "parent": "sim"}]})
    await gateway.until("adapters", [["sql"]])
    assert await gateway.each("cached_blocks") == [1]


async def test_decode_serves_alone_while_no_prefill_worker_is_up(rig):
    prefill, decode = await rig.pair()
    gateway = await rig.router(prefill, decode)
    await prefill.stop()
    await gateway.complete([1, 2])
    assert await gateway.metric("handoff_fallbacks_total", reason="no_prefill_worker") == 1


async def test_a_pair_that_we_cannot_split_over_is_named(rig):
    prefill, decode = await rig.engines(2, kind="sglang")
    gateway = await rig.router(prefill=[prefill.url], decode=[f"{decode.url},connector=nixl"], ready=False)
    assert "sglang has no connector nixl" in await gateway.until_warned("connector", worker=1)
    assert "runs as 'worker'" in await gateway.until_warned("role")
    answer = await gateway.post(prompt=[1])
    assert (answer.status_code, "unsupported connector" in answer.text) == (503, True)


async def test_sglang_releases_with_broken_events_are_routed_on_our_record(rig):
    config = json.dumps({"publisher": "zmq", "endpoint": f"tcp://*:{free_port()}"})
    stubs = [
        await rig.stub(
            "sglang", routes={"/get_server_info": reply({"version": version, "kv_events_config": config})}
        )
        for version in ("0.5.2", "0.5.10")
    ]
    gateway = await rig.router(*(stub.url for stub in stubs), ready=False)
    await gateway.until("state", ["ready", "ready"])
    assert [(await gateway.rank(worker))["events"] is not None for worker in (0, 1)] == [False, True]


async def test_fault_4_the_block_size_of_events_beats_the_reported_one(rig):
    metrics = reply('vllm:cache_config_info{block_size="32",num_gpu_blocks="8"} 1.0\n')
    stub, publisher = await rig.stub(routes={"/metrics": metrics}), rig.publisher()
    gateway = await rig.router(f"{stub.url},{publisher.spec}")
    await publisher.subscribed()
    await gateway.until_applied(publisher.send(stored([1], range(4))))
    assert await gateway.cached(list(range(5))) == [4]
    assert "block size 32" in await gateway.until_warned("block_size")


@pytest.mark.parametrize("topic", ["", "kv@model"])
async def test_fault_4_any_topic_is_followed(rig, topic):
    engine = await rig.engine(topic=topic, discovery=False)
    gateway = await rig.router(f"{engine.url},events={engine.ranks[0].events_endpoint}")
    await eventually(lambda: engine.ranks[0].subscribed)
    await warm(engine, prompt=tokens(40, 0))
    await gateway.until_cached([32], tokens(40, 0))


async def test_fault_4_a_wrong_event_port_is_named_and_affinity_goes_on(rig):
    engine, port = await rig.engine(), free_port()
    gateway = await rig.router(f"{engine.url},events=127.0.0.1:{port}")
    assert f"tcp://127.0.0.1:{port}" in await gateway.until_warned("events_unreachable")
    await gateway.complete(tokens(40, 0))
    assert await gateway.cached(tokens(40, 0)) == [32]


async def test_fault_4_a_silent_replay_socket_is_named(rig):
    engine = await rig.engine()
    engine.faults.replay_silent = True
    gateway = await rig.router(engine)
    assert engine.ranks[0].replay_endpoint in await gateway.until_warned("replay_failing")


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_fault_4_a_missing_or_wrong_api_key_is_named(rig, kind):
    engine = await rig.engine(kind=kind, api_key="engine-secret")
    for flags in ({}, {"worker_key": "wrong-secret"}):
        gateway = await rig.router(engine, ready=False, **flags)
        warning = await gateway.until_warned("unauthorized")
        assert "--worker-key" in warning
        assert "secret" not in warning
    gateway = await rig.router(engine, worker_key="engine-secret")
    await gateway.complete("hello", headers={"authorization": "Bearer the-clients"})


async def test_fault_4_a_worker_that_serves_but_never_matches_is_flagged(rig):
    engine = await rig.engine()
    engine.faults.mute_events = True
    gateway = await rig.router(engine)
    for seed in range(5):
        await gateway.complete(tokens(40, seed))
    assert "no events have arrived" in await gateway.until_warned("no_match")
    engine.faults.mute_events = False
    await gateway.complete(tokens(40, 9))
    await gateway.until("warnings", [[]])


@pytest.mark.parametrize(
    ("endpoint", "replay", "expected"),
    [
        ("tcp://*:5557", "tcp://*:5657", EventSource("tcp://gpu1:5557", "tcp://gpu1:5657")),
        ("tcp://[::]:5557", "tcp://0.0.0.0:5657", EventSource("tcp://gpu1:5557", "tcp://gpu1:5657")),
        (
            "tcp://gpu2:5557",
            "tcp://127.0.0.1:5657",
            EventSource("tcp://gpu2:5557", "tcp://gpu1:5657", Attach.EITHER),
        ),
        ("tcp://fd00::2:5557", "tcp://:::5657", EventSource("tcp://[fd00::2]:5557", "tcp://gpu1:5657")),
        ("ipc:///run/kv", "inproc://replay", EventSource("ipc:///run/kv")),
        ("inproc://kv", None, None),
    ],
)
def test_reported_addresses_are_made_reachable_from_here(endpoint, replay, expected):
    assert reported_source(endpoint, replay, "gpu1") == expected


def test_configured_addresses_are_offset_per_rank():
    [spec] = load_settings({"worker": ["gpu1:8000,events=tcp://*:5557,replay=5657"]}, {}).workers
    assert configured_source(spec, 2, None) == EventSource("tcp://gpu1:5559", "tcp://gpu1:5659")


async def test_the_wildcard_of_an_engine_on_ipv6_is_reached_over_ipv4(rig):
    publisher = rig.publisher()
    sources = {"0": {"endpoint": publisher.endpoint.replace("127.0.0.1", "*")}}
    stub = await rig.stub(host="::1", routes={"/kv_event_sources": reply(sources)})
    gateway = await rig.router(stub.url)
    await publisher.subscribed()
    await gateway.until_applied(publisher.send(stored([1], range(4))))


async def test_every_worker_of_a_large_fleet_has_its_turn_at_the_ticks(rig):
    stubs = [await rig.stub() for _ in range(35)]
    gateway = await rig.router(*(stub.url for stub in stubs), probe_interval="600")
    workers = gateway.router.fleet.workers
    for worker in workers:
        worker.outliers.pause(now=0.0)
    await eventually(lambda: not any(worker.outliers.paused_until for worker in workers))
