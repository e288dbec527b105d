"""Event forms, namespaces and sockets that the recordings do not cover."""

import base64

import msgspec
import pytest
import zmq

from tests.simulator.clients import Subscriber, cached_tokens, ids, number_of
from tests.support.recordings import read_recording
from tests.support.waiting import eventually


def port_of(endpoint):
    return int(endpoint.rpartition(":")[2])


@pytest.mark.parametrize("form", ["unsigned", "signed", "bytes"])
async def test_every_hash_form_names_the_cached_hashes(launch, subscribe, form):
    engine, client = await launch(hash_form=form)
    subscriber = await subscribe(engine.ranks[0])
    await client.complete(ids(400))
    hashes = (await subscriber.events())[0]["block_hashes"]
    if form == "bytes":
        assert {len(digest) for digest in hashes} == {32}
        hashes = [int.from_bytes(digest[-8:], "big") for digest in hashes]
    assert (min(hashes) < 0) == (form == "signed")
    assert {value % 2**64 for value in hashes} == engine.ranks[0].cached_hashes


async def test_the_seed_decides_the_hashes(launch):
    caches = []
    for seed in (0, 0, 1):
        engine, client = await launch(seed=seed)
        await client.complete(ids(40))
        caches.append(engine.ranks[0].cached_hashes)
    assert caches[0] == caches[1]
    assert caches[0].isdisjoint(caches[2])


@pytest.mark.parametrize(("kind", "version"), [("vllm", "0.23.0"), ("sglang", "0.5.19")])
async def test_arrays_have_the_layout_of_the_last_release_that_sent_them(launch, subscribe, kind, version):
    def layout(event):
        return event[0], len(event), tuple(slot for slot, value in enumerate(event) if value == "GPU")

    lines = read_recording("event-shapes")
    payloads = [line["payload_b64"] for line in lines if line["name"].startswith(f"{kind}-{version}/")]
    real = {layout(event) for each in payloads for event in msgspec.msgpack.decode(base64.b64decode(each))[1]}
    engine, client = await launch(kind=kind, event_form="array", num_blocks=4)
    await client.complete(ids(40))
    await client.complete(ids(40), cache_salt="tenant")
    ours = {layout(event) for event in await (await subscribe(engine.ranks[0])).history()}
    assert {"BlockStored", "BlockRemoved"} <= {name for name, _, _ in ours}
    assert ours - {("AllBlocksCleared", 1, ())} <= real


@pytest.mark.parametrize(("role", "announced"), [("worker", True), ("decode", True), ("prefill", False)])
async def test_block_inactive_follows_a_request_except_on_prefill(launch, subscribe, role, announced):
    engine, client = await launch(role=role, block_inactive=True)
    await client.complete(ids(40))
    stored, *rest = await (await subscribe(engine.ranks[0])).history()
    inactive = {"type": "BlockInactive", "block_hashes": stored["block_hashes"][::-1], "medium": "GPU"}
    assert rest == ([inactive] if announced else [])


@pytest.mark.parametrize(("kind", "model"), [("vllm", "poet"), ("sglang", "sim:poet")])
async def test_an_adapter_has_a_cache_of_its_own(launch, subscribe, kind, model):
    engine, client = await launch(kind=kind, adapters=("poet",))
    hits = [cached_tokens(await client.complete(ids(40), model=name)) for name in ("sim", model, model)]
    assert hits == [0, 0, 32]
    stored = (await (await subscribe(engine.ranks[0])).history())[-1]
    assert stored["lora_name"] == "poet"
    assert stored.get("extra_keys") == ([["poet"], ["poet"]] if kind == "vllm" else None)
    cards = (await client.json("/v1/models"))["data"]
    assert [(card["id"], card["parent"]) for card in cards] == [("sim", None), ("poet", "sim")]


async def test_an_image_is_placeholders_keyed_by_its_identity(launch, subscribe):
    engine, client = await launch()

    async def hit(data):
        image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
        messages = [{"role": "system", "content": "word " * 20}, {"role": "user", "content": [image]}]
        return cached_tokens(await client.chat(messages, max_tokens=1))

    assert [await hit("AAAA"), await hit("BBBB"), await hit("AAAA")] == [0, 16, 96]
    stored = (await (await subscribe(engine.ranks[0])).history())[0]
    before, *covered = stored["extra_keys"]
    [[identifier, offset]] = covered[0]
    assert before is None
    assert covered == [[[identifier, offset - 16 * block]] for block in range(len(covered))]
    assert len(set(stored["token_ids"][16 + offset : 16 + offset + 64])) == 1


async def test_full_report_mode_announces_hits_again(launch, subscribe):
    engine, client = await launch()
    await client.complete(ids(40))
    await client.complete(ids(40), vllm_xargs={"kv_cache_report_mode": "full"})
    first, second = await (await subscribe(engine.ranks[0])).history()
    assert first == second


async def test_sglang_ranks_publish_apart_on_consecutive_ports(launch, subscribe):
    engine, client = await launch(kind="sglang", ranks=3, block_size=1)
    described = (await client.json("/server_info"))["kv_events"]
    for index, rank in enumerate(engine.ranks):
        assert port_of(rank.events_endpoint) == described["endpoint_port_base"] + index
        assert port_of(rank.replay_endpoint) == described["replay_endpoint_port_base"] + index
    subscriber = await subscribe(engine.ranks[2])
    await client.complete(ids(5), {"X-data-parallel-rank": "2"})
    _, [stored], rank = msgspec.msgpack.decode((await subscriber.frames())[2])
    assert (rank, len(stored["block_hashes"])) == (2, 5)


async def test_a_connecting_publisher_reaches_a_subscriber_that_binds(launch, sockets):
    subscriber = Subscriber(sockets, None)
    endpoint = f"tcp://127.0.0.1:{subscriber.live.bind_to_random_port('tcp://127.0.0.1', 20000, 30000)}"
    engine, client = await launch(events="connect", events_endpoint=endpoint, topic="")

    async def joined():
        # A socket that binds passes its subscription on only while it is being used.
        await subscriber.live.poll(0)
        return engine.ranks[0].subscribed

    await eventually(joined)
    await client.complete(ids(40))
    assert (await subscriber.frames())[:2] == [b"", bytes(8)]
    subscriber.live.close()
    await eventually(lambda: not engine.ranks[0].subscribed)


async def test_subscribed_follows_joins_to_the_right_topic(launch, subscribe, sockets):
    engine, _ = await launch()
    rank = engine.ranks[0]
    assert not rank.subscribed
    stranger = sockets(zmq.SUB)
    stranger.subscribe(b"another topic")
    stranger.connect(rank.events_endpoint)
    subscribers = [await subscribe(rank), await subscribe(rank)]
    await eventually(lambda: rank.subscribers == 2)
    for subscriber in subscribers:
        subscriber.live.close()
    await eventually(lambda: not rank.subscribed)


async def test_replay_keeps_only_the_newest_batches(launch, subscribe):
    engine, client = await launch(replay_buffer=2)
    for first in (1000, 2000, 3000):
        await client.complete(ids(40, first))
    *batches, _ = await (await subscribe(engine.ranks[0])).replay(0)
    assert [number_of(frames) for frames in batches] == [1, 2]
