"""The router credits what an engine would really hit, and nothing else."""

import socket

import pytest

from tests.support.publisher import CLEARED, removed, stored
from tests.support.rig import free_port, tokens, warm, words
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("each_store")


async def test_faults_1_and_3_one_prompt_matches_under_every_hash_seed_and_encoding(rig):
    engines = [
        await rig.engine(seed=1, hash_form="unsigned"),
        await rig.engine(seed=2, hash_form="signed", event_form="array"),
        await rig.engine(seed=3, hash_form="bytes", block_size=32),
        await rig.engine(seed=4, kind="sglang", event_form="array"),
        await rig.engine(seed=5, kind="sglang", block_size=1),
    ]
    gateway = await rig.router(*engines)
    for engine in engines:
        await warm(engine, prompt=tokens(50, 0))
        await warm(engine, prompt=tokens(120, 0))
    await gateway.until_cached([112, 112, 96, 112, 112], tokens(120, 0))
    await gateway.until_mirrors(engines)


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_the_index_follows_eviction(rig, kind):
    engine = await rig.engine(kind=kind, num_blocks=40)
    gateway = await rig.router(engine)
    for seed in [0, 1, 2, 0, 3, 4, 1, 4, 2, 4]:
        reply = await gateway.complete(tokens(200, seed))
        assert int(reply.headers["x-kvrouter-cached-tokens"]) == engine.requests[-1].cached_tokens

        async def mirrors():
            return await gateway.hashes() == engine.ranks[0].cached_hashes

        await eventually(mirrors)
    assert any(request.cached_tokens for request in engine.requests)


@pytest.mark.parametrize(("kind", "adapter"), [("vllm", "sql"), ("sglang", "sim:sql")])
async def test_fault_19_models_adapters_and_salts_match_their_own_blocks_alone(rig, kind, adapter):
    engine, other = await rig.engine(kind=kind, adapters=("sql",)), await rig.engine(kind=kind, model="other")
    gateway = await rig.router(engine, other)
    namespaces = [
        {"model": "sim"},
        {"model": "other"},
        {"model": adapter},
        {"model": "sim", "cache_salt": "a"},
        {"model": "sim", "cache_salt": "b"},
        {"model": adapter, "cache_salt": "a"},
    ]
    for done, namespace in enumerate(namespaces, 1):
        await warm(other if namespace["model"] == "other" else engine, prompt=tokens(70, 0), **namespace)
        await gateway.until_cached([64], tokens(70, 0), **namespace)
        found = [await gateway.cached(tokens(70, 0), **each) for each in namespaces]
        assert found == [[64]] * done + [[0]] * (len(namespaces) - done)


async def test_fault_19_credit_stops_at_an_image_that_differs(rig):
    engine = await rig.engine()
    gateway = await rig.router(engine)

    def messages(image):
        picture = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{image}"}}
        question = [picture, {"type": "text", "text": words(200, 1)}]
        return [{"role": "system", "content": words(200, 0)}, {"role": "user", "content": question}]

    await warm(engine, "/v1/chat/completions", messages=messages("AAAA"))
    await gateway.until_mirrors([engine])
    reply = await gateway.chat(messages("BBBB"))
    delivered = engine.requests[-1].cached_tokens
    assert 160 <= delivered - 32 <= int(reply.headers["x-kvrouter-cached-tokens"]) <= delivered
    assert (await gateway.explain(messages=messages("AAAA")))["prompt_tokens"] > 400


async def test_sglangs_blocks_with_an_image_are_indexed(rig):
    engine = await rig.engine(kind="sglang")
    gateway = await rig.router(engine)
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    question = [{"type": "text", "text": words(100, 0)}, picture, {"type": "text", "text": words(100, 1)}]
    await gateway.chat([{"role": "user", "content": question}])
    await gateway.until_mirrors([engine])
    assert (await gateway.rank())["cached_blocks"] > 12


async def test_fault_20_other_cache_groups_leave_the_chain_intact(rig):
    gateway, publisher = await rig.scripted()
    publisher.send(
        stored([3], range(12), group_idx=0, kv_cache_spec_kind="sliding_window"),
        stored([1, 2, 3], range(12), group_idx=1, kv_cache_spec_kind="full_attention"),
        stored([], range(8), group_idx=2, kv_cache_spec_kind="mamba"),
    )
    await gateway.until_applied(publisher.send(removed(3, 2, group_idx=0), removed(1, group_idx=2)))
    assert await gateway.cached(list(range(13))) == [12]
    assert await gateway.metric("events_skipped_total", reason="sparse_group") == 2
    publisher.send(removed(3, group_idx=1))
    await gateway.until_cached([8], list(range(13)))


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_fault_21_each_rank_has_its_own_stream_blocks_and_load(rig, kind):
    engine = await rig.engine(kind=kind, ranks=4)
    gateway = await rig.router(engine)
    for rank in range(4):
        await warm(engine, prompt=tokens(100, rank), headers={"x-data-parallel-rank": str(rank)})
    await gateway.until_mirrors([engine])
    assert await gateway.cached(tokens(100, 2)) == [0, 0, 96, 0]
    for rank in (3, 1, 0, 2):
        await gateway.complete(tokens(100, rank), headers={"x-data-parallel-rank": "1"})
        assert (engine.requests[-1].rank, engine.requests[-1].cached_tokens) == (rank, 96)

    engine.pause()
    gateway.begin(tokens(100, 3))
    await gateway.until("inflight_requests", [1])
    assert [await gateway.metric("inflight_requests", rank=str(rank)) for rank in range(4)] == [0, 0, 0, 1]


async def test_fault_22_a_demoted_block_earns_less_and_a_second_copy_survives_a_removal(rig):
    gateway, publisher = await rig.scripted()
    prompt = list(range(1, 2002))
    publisher.send(stored([1], prompt[:1000], block_size=1000), stored([2], prompt[1000:2000], 1, 1000))
    await gateway.until_applied(publisher.send(stored([2], prompt[1000:2000], 1, 1000), removed(2)))
    on_device = (await gateway.explain(prompt))["candidates"][0]
    await gateway.until_applied(publisher.send(stored([2], [], block_size=0, medium="CPU"), removed(2)))
    demoted = (await gateway.explain(prompt))["candidates"][0]
    await gateway.until_applied(publisher.send(removed(2, medium="CPU")))
    gone = (await gateway.explain(prompt))["candidates"][0]

    assert [each["cached_tokens"] for each in (on_device, demoted, gone)] == [2000, 2000, 1000]
    assert demoted["cached_by_source"]["host"] == 1000
    assert on_device["cost"] < demoted["cost"] < gone["cost"]


@pytest.mark.parametrize("loss", ["clear", "restart", "restart without replay", "restart without any proof"])
@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_fault_11_a_lost_cache_stops_counting_and_other_workers_keep_theirs(rig, kind, loss):
    loser = await rig.engine(kind=kind, replay="without" not in loss, start_time="proof" not in loss)
    replicator = await rig.engine(kind=kind)
    gateway = await rig.router(loser, replicator)
    for engine in (loser, replicator):
        await warm(engine, prompt=tokens(70, 0))
    await gateway.until_cached([64, 64], tokens(70, 0))

    if loss == "clear":
        assert loser.reset_cache()
    else:
        await loser.restart()
        await gateway.until_cached([0, 64], tokens(70, 0))
        await eventually(lambda: loser.ranks[0].subscribed)
    await warm(loser, prompt=tokens(70, 1))
    await gateway.until_cached([64, 0], tokens(70, 1))
    assert await gateway.cached(tokens(70, 0)) == [0, 64]


async def test_fault_11_a_removed_worker_returns_without_its_old_blocks(rig):
    stub, publisher = await rig.stub(), rig.publisher()
    gateway = await rig.router(ready=False)
    spec = {"url": stub.url, "name": "w", "events": publisher.endpoint}
    await gateway.admin.post("/admin/workers", json=spec)
    await publisher.subscribed()
    await gateway.until_applied(publisher.send(stored([1], range(4))))
    for number in range(2, 500):
        publisher.send(stored([number], [number] * 4))
    assert (await gateway.admin.delete("/admin/workers/w")).status_code == 200
    assert 'worker="w"' not in (await gateway.admin.get("/metrics")).text

    await gateway.admin.post("/admin/workers", json=spec)
    await publisher.subscribed(2)
    await gateway.until_applied(publisher.send(stored([1000], range(4, 8))))
    assert await gateway.each("cached_blocks") == [1]


@pytest.mark.parametrize("replay", [True, False])
async def test_fault_12_dropped_batches_are_replayed_or_end_our_trust(rig, replay):
    engine = await rig.engine(replay=replay)
    gateway = await rig.router(engine)
    await warm(engine, prompt=tokens(70, 0))
    await gateway.until_cached([64], tokens(70, 0))
    engine.faults.drop_batches = 3
    for seed in range(1, 5):
        await warm(engine, prompt=tokens(70, seed))
    await gateway.until_cached([64], tokens(70, 4))
    assert await gateway.each("cached_blocks") == [20 if replay else 4]
    assert await gateway.metric("event_gaps_total", outcome="filled" if replay else "lost") == 1


async def test_fault_13_a_late_router_recovers_from_replay(rig):
    engine = await rig.engine()
    await warm(engine, prompt=tokens(70, 0))
    gateway = await rig.router(engine)
    assert await gateway.cached(tokens(70, 0)) == [64]


async def test_fault_13_without_replay_orphans_are_counted_quietly_until_our_prompt_anchors_them(rig, caplog):
    engine = await rig.engine(replay=False)
    system = tokens(320, 0)
    await warm(engine, prompt=[*system, 1])
    gateway = await rig.router(engine)
    await eventually(lambda: engine.ranks[0].subscribed)
    for user in range(1, 21):
        await warm(engine, prompt=system + tokens(33, user))
    await gateway.until("cached_blocks", [40])
    assert await gateway.metric("orphan_blocks_total") == 40
    assert await gateway.cached(tokens(33, 1)) == [0]
    assert not caplog.records

    await gateway.complete(system + tokens(33, 50))
    await gateway.until("cached_blocks", [42])
    [candidate] = (await gateway.explain(system + tokens(33, 51)))["candidates"]
    assert candidate["cached_by_source"]["device"] == 320


@pytest.mark.parametrize("told", [False, True])
@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_a_publisher_that_connects_is_followed(rig, kind, told):
    endpoint = f"tcp://127.0.0.1:{free_port()}"
    engine = await rig.engine(
        kind=kind, events="connect", events_endpoint=endpoint, discovery=not told, replay=False
    )
    gateway = await rig.router(engine.url + (f",events=bind:{endpoint}" if told else ""))
    await eventually(lambda: engine.ranks[0].subscribed)
    await warm(engine, prompt=tokens(70, 0))
    await gateway.until_cached([64], tokens(70, 0))
    assert (await gateway.rank())["events"]["we_bind"]


async def test_a_clear_on_vllm_keeps_offloaded_blocks(rig):
    gateway, publisher = await rig.scripted()
    publisher.send(stored([1, 2], range(8)), stored([1], [], block_size=0, medium="CPU"))
    await gateway.until_applied(publisher.send(CLEARED))
    assert await gateway.cached(list(range(9))) == [4]
    assert [await gateway.metric("cached_blocks", tier=tier) for tier in ("device", "host")] == [0, 1]


async def test_a_connecting_publisher_is_followed_once_its_address_is_free(rig):
    with socket.create_server(("127.0.0.1", 0)) as earlier_router:
        endpoint = f"tcp://127.0.0.1:{earlier_router.getsockname()[1]}"
        engine = await rig.engine(events="connect", events_endpoint=endpoint)
        gateway = await rig.router(engine, ready=False)
        await gateway.until("state", ["ready"])
    await warm(engine, prompt=tokens(70, 0))
    await gateway.until_cached([64], tokens(70, 0))
