"""An engine's start and stop, its routes and what it lets a test observe."""

import asyncio
import json

import httpx
import pytest

from kvrouter.simulator.config import EngineConfig
from kvrouter.simulator.engine import Engine
from tests.simulator.clients import cached_tokens, ids, number_of
from tests.support.waiting import eventually

ENDLESS = 30000


async def start_time(client, kind):
    if kind == "vllm":
        return (await client.metrics()).get("process_start_time_seconds")
    return (await client.json("/v1/loads")).get("process_start_time")


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_a_restart_keeps_the_ports_and_nothing_else(launch, subscribe, kind):
    engine, client = await launch(kind=kind, ranks=2)
    rank = engine.ranks[0]
    addresses = engine.url, rank.events_endpoint, rank.replay_endpoint
    await client.complete(ids(40))
    started = await start_time(client, kind)

    await engine.restart()
    assert (engine.url, rank.events_endpoint, rank.replay_endpoint) == addresses
    assert rank.cached_hashes == set()
    assert await start_time(client, kind) > started
    assert cached_tokens(await client.complete(ids(40))) == 0
    *batches, _ = await (await subscribe(rank)).replay()
    assert [number_of(frames) for frames in batches] == ([0] if kind == "vllm" else [0, 1])


async def test_stop_drops_open_connections_quietly_and_can_be_repeated(launch, caplog):
    caplog.set_level("INFO", "uvicorn")
    engine, client = await launch()
    async with client.pending(ids(40), max_tokens=ENDLESS, stream=True) as streaming:
        await eventually(lambda: engine.ranks[0].running)
        await engine.stop()
        with pytest.raises(httpx.TransportError):
            await streaming
    await engine.stop()
    assert engine.requests[-1].outcome == "aborted"
    await engine.start()
    assert (await client.get("/health")).status_code == 200
    assert [record.message for record in caplog.records if record.name.startswith("uvicorn")] == []


@pytest.mark.parametrize("turns", range(1, 20, 3))
async def test_a_cancelled_stop_still_frees_the_ports(launch, turns):
    engine, client = await launch(ranks=2)
    stopping = asyncio.create_task(engine.stop())
    for _ in range(turns):
        await asyncio.sleep(0)
    stopping.cancel()
    await asyncio.wait([stopping])
    await engine.start()
    assert (await client.send("Hi")).status_code == 200


async def test_a_failed_start_can_be_tried_again(launch):
    holder, client = await launch()
    engine = Engine(EngineConfig(port=httpx.URL(holder.url).port, model="second"))
    with pytest.raises(OSError, match="in use"):
        await engine.start()
    await holder.stop()
    async with engine:
        assert (await client.json("/v1/models"))["data"][0]["id"] == "second"


async def test_requests_are_recorded_up_to_a_bound(launch):
    engine, client = await launch(keep_requests=2)
    for _ in range(3):
        await client.complete(ids(40), {"X-Request-Id": "abc"}, unheard_of=[1])
    earlier, last = engine.requests
    assert (last.path, last.rank, last.cached_tokens, last.outcome) == ("/v1/completions", 0, 32, "finished")
    assert last.headers["x-request-id"] == "abc"
    assert last.json == json.loads(last.body) == {"prompt": ids(40), "max_tokens": 1, "unheard_of": [1]}
    assert last.client_port == earlier.client_port > 0


async def test_a_paused_engine_queues_until_it_is_resumed(launch):
    engine, client = await launch()
    engine.pause()
    async with client.pending(ids(40)) as queued:
        await eventually(lambda: engine.ranks[0].waiting == 1)
        assert (await client.metrics())["vllm:num_requests_waiting"] == 1
        assert (engine.requests[0].cached_tokens, engine.requests[0].outcome) == (None, None)
        engine.resume()
        assert (await queued).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
async def test_a_pause_flushes_events_and_a_disconnect_still_frees_blocks(launch, subscribe, stream):
    # At this pace the first step never ends.
    engine, client = await launch(time_scale=1e6, block_inactive=True)
    rank = engine.ranks[0]
    subscriber = await subscribe(rank)
    async with client.pending(ids(40), max_tokens=5, stream=stream):
        await eventually(lambda: rank.running)
        engine.pause()
        assert set((await subscriber.events())[0]["block_hashes"]) == rank.cached_hashes
        assert (await client.metrics())["vllm:kv_cache_usage_perc"] == 3 / 4095
    assert (await subscriber.events())[0]["type"] == "BlockInactive"
    assert (rank.active_blocks, rank.running, engine.requests[0].outcome) == (0, 0, "aborted")


async def test_a_pause_stops_generation_with_every_token_delivered(launch):
    engine, client = await launch()
    body = {"prompt": "Hello", "max_tokens": ENDLESS, "stream": True}
    async with client.stream("POST", "/v1/completions", json=body) as response:
        await eventually(lambda: engine.ranks[0].cached_hashes)  # Only generated tokens can fill a block.
        engine.pause()
        generated = (await client.metrics())["vllm:generation_tokens_total"]
        lines, received = response.aiter_lines(), 0
        while received < generated:
            received += bool(await anext(lines))
        assert (await client.metrics())["vllm:generation_tokens_total"] == generated > 0
        await lines.aclose()


@pytest.mark.parametrize(
    ("kind", "route", "status"), [("vllm", "/reset_prefix_cache", 200), ("sglang", "/flush_cache", 400)]
)
async def test_a_busy_cache_is_not_reset(launch, kind, route, status):
    engine, client = await launch(kind=kind)
    async with client.pending(ids(40), max_tokens=ENDLESS):
        await eventually(lambda: engine.ranks[0].cached_hashes)
        assert (await client.post(route)).status_code == status
        assert engine.ranks[0].cached_hashes
    await eventually(engine.reset_cache)
    assert engine.ranks[0].cached_hashes == set()


@pytest.mark.parametrize(("kind", "junk_status"), [("vllm", 200), ("sglang", 400)])
async def test_a_header_pins_the_rank(launch, kind, junk_status):
    engine, client = await launch(kind=kind, ranks=2)
    await client.complete(ids(40), {"X-data-parallel-rank": "1"})
    assert [len(rank.cached_hashes) for rank in engine.ranks] == [0, 2]
    assert engine.requests[0].rank == 1
    assert (await client.send("Hi", {"X-data-parallel-rank": "2"})).status_code == 400
    assert (await client.send("Hi", {"X-data-parallel-rank": "junk"})).status_code == junk_status


async def test_a_pool_smaller_than_the_context_limits_the_request(launch):
    _, client = await launch(num_blocks=4)
    assert (await client.complete(ids(40), max_tokens=100))["usage"]["total_tokens"] == 48
    assert (await client.send(ids(48))).status_code == 400


@pytest.mark.parametrize(
    ("kind", "guarded", "open_to_all"),
    [
        ("vllm", ["/v1/models"], ["/health", "/metrics", "/version", "/kv_event_sources"]),
        ("sglang", ["/v1/models", "/server_info", "/v1/loads"], ["/health", "/ready", "/metrics"]),
    ],
)
async def test_the_api_key_covers_each_kinds_own_paths(launch, kind, guarded, open_to_all):
    _, client = await launch(kind=kind, api_key="sesame")
    for path in guarded + open_to_all:
        refused = await client.get(path, headers={"Authorization": "Bearer wrong"})
        assert refused.status_code == (401 if path in guarded else 200), path
        assert (await client.get(path, headers={"Authorization": "Bearer sesame"})).status_code == 200


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_usage_start_time_and_discovery_can_be_hidden(launch, kind):
    _, client = await launch(kind=kind, usage_gauge=False, start_time=False, discovery=False)
    assert await start_time(client, kind) is None
    names = list(await client.metrics())
    if kind == "vllm":
        assert (await client.get("/kv_event_sources")).status_code == 404
    else:
        assert "kv_events" not in await client.json("/server_info")
        names += (await client.json("/v1/loads"))["loads"][0]
    assert [name for name in names if "usage" in name or "used" in name] == []


async def test_sockets_that_are_off_are_not_announced(launch):
    _, silent = await launch(events="off")
    engine, forgetful = await launch(replay=False)
    assert await silent.json("/kv_event_sources") == {}
    source = (await forgetful.json("/kv_event_sources"))["0"]
    assert (source["endpoint"], source["replay_endpoint"]) == (engine.ranks[0].events_endpoint, None)


async def test_idle_connections_are_closed(launch):
    engine, client = await launch(keep_alive=0.001)

    async def reconnected():
        try:
            await client.complete("Hi")
        except httpx.TransportError:
            return True
        return len({request.client_port for request in engine.requests}) > 1

    assert await eventually(reconnected)
