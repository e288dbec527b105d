"""A new router gets its blocks back from Redis, but only those of the engine's current incarnation."""

import pytest

from tests.support.publisher import CLEARED, inactive, removed, stored
from tests.support.rig import tokens, warm
from tests.support.stub import reply
from tests.support.waiting import eventually


async def fill(gateway, engine, *seeds):
    for seed in seeds:
        await warm(engine, prompt=tokens(100, seed))
    await gateway.until_mirrors([engine])
    await gateway.until_stored()


@pytest.mark.parametrize(
    "config", [{}, {"kind": "sglang", "block_size": 1}], ids=["vllm", "sglang page size 1"]
)
async def test_after_kill_9_every_block_is_back_without_replay_and_new_ones_chain_on(rig, redis, config):
    engine = await rig.engine(replay=False, **config)
    first = await rig.router_process("--worker", engine.url, "--redis", redis.url)
    await fill(first, engine, 0, 1, 2)
    await first.command.kill()

    second = await rig.router(engine.url)
    assert await second.hashes() == engine.ranks[0].cached_hashes
    assert await second.cached(tokens(100, 1)) == [96]
    await warm(engine, prompt=tokens(200, 1))
    await second.until_cached([192], tokens(200, 1))
    assert (await second.rank())["orphan_blocks"] == 0
    assert await second.metric("restores_total", outcome="restored") == 1


@pytest.mark.parametrize("written_as", ["changes", "checkpoint"])
async def test_tiers_copies_active_state_and_hashes_come_back_whole(rig, redis, written_as):
    stub = await rig.stub(routes={"/metrics": reply("process_start_time_seconds 7\n")})
    publisher = rig.publisher(replay=False)
    first = await rig.router(f"{stub.url},{publisher.spec}")
    await publisher.subscribed()
    await eventually(first.holds_lease)
    publisher.send(
        stored([1, 2, 3], range(12)), stored([3], range(8, 12), parent=2), stored([9], range(4), parent=8)
    )
    publisher.send(stored([-5], range(8), block_size=8, medium="CPU"), stored([3], [], medium="STORAGE"))
    await first.until_applied(publisher.send(inactive(1, 2), removed(2)))
    if written_as == "checkpoint":
        await first.until_stored()
        await redis.call("FLUSHALL")
        await eventually(lambda: redis.keys("*:head"))
        assert not await redis.keys("*:changes")
    blocks = await first.blocks()
    await first.stop()

    second = await rig.router(f"{stub.url},{publisher.spec}")
    await publisher.subscribed(2)

    async def tiers():
        found = (await second.explain(list(range(13))))["candidates"][0]["cached_by_source"]
        return found["device"], found["host"], found["storage"]

    assert (await second.blocks(), await tiers(), await second.each("active_blocks")) == (
        blocks,
        (8, 4, 0),
        [2],
    )
    for events, expected in [
        ([removed(3)], (8, 4, 0)),
        ([removed(3)], (4, 4, 4)),
        ([removed(-5, medium="CPU")], (4, 0, 0)),
    ]:
        await second.until_applied(publisher.send(*events))
        assert await tiers() == expected
    assert await second.each("active_blocks") == [1]


@pytest.mark.parametrize("new_batches", [0, 2, 3, 8])
@pytest.mark.parametrize(
    "proof", [{"replay": False}, {"start_time": False}, {"replay": False, "start_time": False}], ids=str
)
async def test_no_block_of_an_earlier_incarnation_comes_back(rig, redis, proof, new_batches):
    engine = await rig.engine(**proof)
    first = await rig.router(engine)
    await fill(first, engine, 0, 1, 2)
    await first.stop()
    await engine.restart()
    for seed in range(new_batches):
        await warm(engine, prompt=tokens(100, 10 + seed))

    second = await rig.router(engine)
    assert await second.cached(tokens(100, 0)) == [0]
    await warm(engine, prompt=tokens(100, 99))
    await second.until_cached([96], tokens(100, 99))
    assert await second.hashes() <= engine.ranks[0].cached_hashes
    assert await second.metric("restores_total", outcome="restored") == 0


async def test_the_replayed_last_batch_is_proof_enough(rig, redis):
    engine = await rig.engine(start_time=False, replay_buffer=2)
    first = await rig.router(engine)
    await fill(first, engine, *range(6))
    await first.stop()
    await warm(engine, prompt=tokens(100, 6))
    second = await rig.router(engine)
    assert await second.hashes() == engine.ranks[0].cached_hashes


async def test_without_proof_it_starts_cold_and_says_so(rig, redis):
    engine = await rig.engine(replay=False, start_time=False)
    first = await rig.router(engine)
    await fill(first, engine, 0)
    await first.stop()
    second = await rig.router(engine)
    assert await second.each("cached_blocks") == [0]
    assert "no proof" in await second.until_warned("started_cold")


async def test_fault_13_a_live_batch_that_a_peer_stores_is_proof_for_a_late_replica(rig, redis):
    engine = await rig.engine(replay=False, start_time=False)
    first = await rig.router(engine)
    await fill(first, engine, 0)
    late = await rig.router(engine)
    await eventually(lambda: engine.ranks[0].subscribers == 2)
    await warm(engine, prompt=tokens(200, 0))
    await late.until_cached([192], tokens(200, 0))
    assert (await late.rank())["orphan_blocks"] == 0
    await late.until("warnings", [[]])


async def test_batches_that_nobody_heard_void_the_restored_blocks(rig, redis):
    engine = await rig.engine(replay=False)
    first = await rig.router(engine)
    await fill(first, engine, 0)
    await first.stop()
    await warm(engine, prompt=tokens(100, 1))
    second = await rig.router(engine)
    await warm(engine, prompt=tokens(100, 2))
    await second.until_cached([96], tokens(100, 2))
    assert await second.each("cached_blocks") == [6]


@pytest.mark.parametrize("loss", ["clear", "restart", "resync", "removal"])
async def test_fault_11_a_lost_cache_is_lost_in_redis_too_and_only_its_own_keys_change(rig, redis, loss):
    loser, replicator = engines = await rig.engines(2, kind="sglang", replay=False)
    gateway = await rig.router(f"{replicator.url},name=keeper")
    await gateway.admin.post("/admin/workers", json={"url": loser.url, "name": "loser"})
    await eventually(lambda: loser.ranks[0].subscribed)
    for engine in engines:
        await warm(engine, prompt=tokens(100, 0))
    await gateway.until_cached([96, 96], tokens(100, 0))
    for worker in (0, 1):
        await gateway.until_stored(worker)

    async def replicators_records():
        return [await redis.call("DUMP", key) for key in await redis.keys("*{keeper/0}:[hc]*")]

    before = await replicators_records()
    if loss == "removal":
        await gateway.admin.delete("/admin/workers/loser")
        assert not await redis.keys("*loser*")
        await gateway.admin.post("/admin/workers", json={"url": loser.url, "name": "loser"})
    elif loss == "resync":
        await gateway.admin.post("/admin/workers/loser/resync")
    elif loss == "restart":
        await loser.restart()
    else:
        loser.reset_cache()
    await gateway.until_cached([96, 0], tokens(100, 0))
    await gateway.until_stored(1)
    assert await replicators_records() == before

    await gateway.stop()
    later = await rig.router(f"{replicator.url},name=keeper")
    assert await later.cached(tokens(100, 0)) == [96, 0]


async def test_checkpoints_trim_the_changes_so_that_churn_does_not_grow_redis(rig, redis):
    gateway, publisher = await rig.scripted()
    await eventually(gateway.holds_lease)
    publisher.send(CLEARED)
    for turn in range(60):
        hashes = [2**63 + turn * 500 + block for block in range(500)]
        evicted = [each - 2000 for each in hashes]
        await gateway.until_applied(publisher.send(removed(*evicted), stored(hashes, tokens(2000, turn))))
    await gateway.until_stored()

    async def is_trimmed():
        return (await gateway.rank())["stored"]["stored_bytes"] < 2000 * 20 + 80_000

    await eventually(is_trimmed)
    blocks, [url] = await gateway.blocks(), await gateway.each("url")
    await gateway.stop()
    publisher.buffer = dict([publisher.buffer.popitem()])
    again = await rig.router(f"{url},{publisher.spec}")
    assert (await again.blocks(), len(blocks)) == (blocks, 2000)


async def test_redis_holds_no_token_ids_or_text(rig, redis):
    engine = await rig.engine(kind="sglang", block_size=1)
    gateway, _ = await rig.router(engine), await rig.router(engine)
    await gateway.complete([0x1ABCD] * 70, cache_salt="a-tenants-salt")
    await gateway.until_mirrors([engine])
    await gateway.until_stored()
    await redis.call("CONFIG", "SET", "rdbcompression", "no")
    content = b"".join([await redis.call("DUMP", key) for key in await redis.keys()])
    assert len(content) > 70 * 16
    assert not any(each in content for each in (b"\x01\xab\xcd", b"\xcd\xab\x01", b"109517", b"tenants"))
