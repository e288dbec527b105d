"""active_blocks against the simulator's own pool."""

import asyncio
import random

import pytest

from tests.support.rig import http_client, tokens
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("each_store")
REQUESTS = 12


@pytest.mark.parametrize("block_inactive", [True, False])
@pytest.mark.parametrize("fleet", ["pair", "unsplit"])
async def test_it_stays_within_one_block_per_request_of_the_pool_and_ends_at_0(rig, fleet, block_inactive):
    config = {"usage_gauge": False, "block_inactive": block_inactive, "time_scale": 0.2}
    engines = await rig.pair(**config) if fleet == "pair" else [await rig.engine(**config)]
    decoder, pool = engines[-1], engines[-1].ranks[0]
    gateway = await rig.router(*engines)
    # One prefix is already cached, so that its blocks become active again without any event.
    await gateway.complete(tokens(480, 0))

    async def has_source():  # The ledger is at 0 before the first BlockInactive has come.
        return (await gateway.rank(-1))["active_source"] == ("events" if block_inactive else "ledger")

    await eventually(has_source)
    await gateway.until("active_blocks", [0] * len(engines))

    chance = random.Random(1)
    clients = [
        gateway.begin(
            tokens(480, user % 3) + tokens(chance.randrange(200), 10 + user), max_tokens=5000, stream=True
        )
        for user in range(REQUESTS)
    ]
    await eventually(lambda: pool.running == REQUESTS)

    async def is_close():
        return abs((await gateway.rank(-1))["active_blocks"] - pool.active_blocks) <= len(clients)

    while clients:
        # Generate far more than the tolerance between looks, so that a figure which stood still would fail.
        grown = pool.active_blocks + 3 * len(clients)
        await eventually(lambda grown=grown: pool.active_blocks >= grown)
        decoder.pause()
        await eventually(is_close)
        for _ in range(3):
            clients.pop().cancel()
        decoder.resume()
        await eventually(lambda: pool.running == len(clients))

    await gateway.until("active_blocks", [0] * len(engines))
    assert pool.active_blocks == 0
    assert await gateway.metric("unseen_blocks") == 0


async def test_a_reply_that_is_not_streamed_is_estimated_up_to_its_limit(rig):
    engine = await rig.engine(usage_gauge=False)
    gateway = await rig.router(engine)
    engine.pause()
    request = gateway.begin(tokens(160, 0), max_tokens=20)
    await gateway.until("active_blocks", [10 + 2])
    assert await gateway.metric("pending_prefill_tokens") == 0
    engine.resume()
    await request
    assert await gateway.each("active_blocks") == [0]
    assert await gateway.metric("prefill_time_scale") == 1  # It shows no end of prefill to learn from.


@pytest.mark.parametrize("busy", [0, 1])
async def test_of_two_equal_decode_caches_the_inactive_one_gets_the_traffic(rig, busy):
    prefill = await rig.engine(role="prefill")
    decoders = await rig.engines(2, role="decode", block_inactive=True, usage_gauge=False, time_scale=0.1)
    gateway = await rig.router(prefill, *decoders)
    prompt = tokens(640, 0)
    clients = [await rig.stack.enter_async_context(http_client(each.url)) for each in decoders]
    for client in clients:
        await client.post("/v1/completions", json={"prompt": tokens(32, 9), "max_tokens": 1})
    # Straight to the engines, so that only their events can tell the router.
    await clients[1 - busy].post("/v1/completions", json={"prompt": prompt, "max_tokens": 1})
    held = asyncio.create_task(
        clients[busy].post("/v1/completions", json={"prompt": prompt, "max_tokens": 9000})
    )
    await gateway.until_cached([0, 640, 640], [*prompt, 1])

    for user in range(4):
        await eventually(lambda: _is_idle(gateway, 2 - busy))
        reply = await gateway.complete(prompt + tokens(8, user))
        assert reply.headers["x-kvrouter-decode"] == (await gateway.each("id"))[2 - busy]
    held.cancel()


async def _is_idle(gateway, worker):
    return (await gateway.rank(worker))["active_blocks"] == 0


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_the_gauge_shows_load_that_bypasses_the_router(rig, kind):
    engine = await rig.engine(kind=kind, time_scale=0.1)
    gateway = await rig.router(engine)
    direct = await rig.stack.enter_async_context(http_client(engine.url))
    held = asyncio.create_task(
        direct.post("/v1/completions", json={"prompt": tokens(800, 0), "max_tokens": 9000})
    )
    await eventually(lambda: engine.ranks[0].running)
    engine.pause()
    await gateway.until("active_blocks", [engine.ranks[0].active_blocks])
    assert await gateway.metric("unseen_blocks") >= 50
    await engine.stop()
    await asyncio.gather(held, return_exceptions=True)
    await gateway.until("active_blocks", [0])
