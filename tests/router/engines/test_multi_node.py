"""Servers that span several nodes or processes."""

import json

import msgspec

from kvrouter.router.config.worker_spec import parse_spec
from kvrouter.router.engines.sglang import probing as sglang
from kvrouter.simulator.api import discovery
from tests.support.rig import tokens, warm
from tests.support.stub import reply
from tests.support.waiting import eventually

TWO_NODES = {"kind": "sglang", "ranks": 4, "attn_dp": True, "nodes": ("127.0.0.2",)}


async def event_addresses(gateway):
    [worker] = await gateway.workers()
    return [
        rank["events"] and (rank["events"]["endpoint"], rank["events"]["replay"]) for rank in worker["ranks"]
    ]


async def test_follower_nodes_get_no_traffic(rig):
    leader, followers = await rig.engine(kind="sglang"), await rig.engines(2, kind="sglang", is_follower=True)
    gateway = await rig.router(leader, *followers)
    assert "follower node" in await gateway.until_warned("no_routes", worker=1)
    for seed in range(6):
        await gateway.complete(tokens(40, seed))
    assert await gateway.each("state") == ["ready", "down", "down"]
    assert (len(leader.requests), await gateway.metric("retries_total")) == (6, 0)


async def test_several_tokenizer_workers_are_not_taken_for_restarts(rig, monkeypatch):
    """Each reports its own start time."""
    loads, describe = [], discovery.sglang_loads
    monkeypatch.setattr(
        discovery, "sglang_loads", lambda process: loads.append(describe(process)) or loads[-1]
    )
    engine = await rig.engine(kind="sglang", tokenizer_workers=3)
    gateway = await rig.router(engine, probe_interval="0.02")
    await warm(engine, prompt=tokens(40, 0))
    await gateway.until_mirrors([engine])
    loads.clear()
    await eventually(lambda: len(loads) > 6)
    assert len({each["process_start_time"] for each in loads}) == 3
    assert (await gateway.cached(tokens(40, 0)), await gateway.metric("index_resets_total")) == ([32], 0)
    await engine.restart()
    await gateway.until("cached_blocks", [0])


async def test_attention_ranks_count_without_an_event_publisher(rig):
    engine = await rig.engine(kind="sglang", ranks=4, attn_dp=True, events="off")
    gateway = await rig.router(engine, policy="round_robin")
    for seed in range(4):
        await gateway.complete(tokens(40, seed))
    assert len((await gateway.workers())[0]["ranks"]) == 4
    assert {request.rank for request in engine.requests} == {0, 1, 2, 3}


async def test_ranks_on_another_node_are_followed_there(rig):
    engine = await rig.engine(**TWO_NODES)
    gateway = await rig.router(f"{engine.url},nodes=127.0.0.2")
    assert await event_addresses(gateway) == [
        (each.events_endpoint, each.replay_endpoint) for each in engine.ranks
    ]
    await warm(engine, prompt=tokens(40, 0), routed_dp_rank=3)
    await gateway.until_cached([0, 0, 0, 32], tokens(40, 0))


async def test_ranks_on_an_unknown_node_are_not_looked_for_on_the_first(rig):
    gateway = await rig.router(await rig.engine(**TWO_NODES))
    assert [bool(each) for each in await event_addresses(gateway)] == [True, True, False, False]
    assert "rank 2: it runs on node 1" in await gateway.until_warned("no_events")


def test_a_node_that_names_its_own_address_is_found_there():
    states = [
        {"node_rank": node, "host": host}
        for node, host in enumerate(["gpu1", "gpu2", "0.0.0.0", "127.0.0.1"])
    ]
    server = msgspec.convert({"internal_states": states}, sglang._ServerInfo)
    assert sglang._other_hosts(server, parse_spec({"url": "gpu1:30000"}, None, None)) == {1: "gpu2"}


async def test_pipeline_stages_on_other_nodes_publish_nothing(rig):
    publisher = rig.publisher()
    events = json.dumps({"publisher": "zmq", "endpoint": publisher.endpoint.replace("127.0.0.1", "*")})
    info = {"nnodes": 2, "pp_size": 2, "kv_events_config": events}
    stub = await rig.stub("sglang", routes={"/server_info": reply(info)})
    await rig.router(f"{stub.url},nodes=127.0.0.2")
    await publisher.subscribed()


async def test_vllms_ranks_are_shared_among_its_nodes(rig):
    engine = await rig.engine(**TWO_NODES)  # Only for its publishers.
    ports = [rank.events_endpoint.rpartition(":")[2] for rank in engine.ranks]
    sources = {rank: {"endpoint": f"tcp://*:{port}"} for rank, port in enumerate(ports)}
    stub = await rig.stub(routes={"/kv_event_sources": reply(sources)})
    await rig.router(f"{stub.url},nodes=127.0.0.2")
    await eventually(lambda: all(rank.subscribed for rank in engine.ranks))
