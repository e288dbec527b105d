"""Replicas share their load, their leases and what operators set."""

import asyncio
import signal

import pytest

from kvrouter.state.redis.address import RedisAddress
from kvrouter.state.redis.archive import Head, LeaseLostError, RankArchive
from kvrouter.state.redis.link import RedisLink
from kvrouter.state.store import RankId
from tests.support.process import Command
from tests.support.rig import free_port, prefill_of, tokens, until_acquainted, warm
from tests.support.waiting import eventually


async def load_of(gateway):
    fields = ("inflight_requests", "active_blocks", "pending_prefill_tokens")
    return [[worker["ranks"][0][field] for field in fields] for worker in await gateway.workers()]


async def test_every_replica_counts_a_request_through_all_its_phases(rig, redis):
    prefill, decode = await rig.pair(usage_gauge=False, time_scale=0.1)
    first, second = await rig.router(prefill, decode), await rig.router(prefill, decode)
    await until_acquainted(first, second)

    prefill.pause()
    request = first.begin(tokens(160, 0), stream=True, max_tokens=9000)
    await second.until("inflight_requests", [1, 1])
    other = second.begin(tokens(160, 0) + tokens(32, 1), max_tokens=1)
    late = await rig.router(prefill, decode)

    async def until_all_show(*accepted):
        async def agree():
            loads = [await load_of(each) for each in (first, second, late)]
            return loads[0] == loads[1] == loads[2] and loads[0] in accepted

        await eventually(agree)

    await until_all_show([[2, 12, 160 + 32], [2, 12, 0]])
    prefill.resume()
    await other
    await eventually(lambda: decode.ranks[0].active_blocks > 20)
    decode.pause()
    await until_all_show(
        *([[0, 0, 0], [1, decode.ranks[0].active_blocks + error, 0]] for error in (-1, 0, 1))
    )
    request.cancel()
    await until_all_show([[0, 0, 0], [0, 0, 0]])


async def test_a_prefix_sent_through_one_replica_draws_the_others_requests(rig, redis):
    engines = await rig.engines(3, events="off")
    first, second = await rig.router(*engines), await rig.router(*engines)
    await until_acquainted(first, second)
    await first.complete(tokens(500, 0))
    home = prefill_of(await first.complete(tokens(500, 1)))
    await second.until_cached([0, 496, 0], tokens(600, 1))
    await second.until("inflight_requests", [0, 0, 0])  # Until then, its prefill counts against that worker.
    assert prefill_of(await second.complete(tokens(600, 1))) == home


async def test_fault_27_a_burst_spreads_and_a_killed_replicas_bookings_and_leases_pass_on(rig, redis):
    engines = await rig.engines(4, usage_gauge=False)
    doomed = await rig.router_process("--redis", redis.url, *(f"--worker={engine.url}" for engine in engines))
    for worker in range(4):
        await eventually(lambda worker=worker: doomed.holds_lease(worker))
    survivor = await rig.router(*engines)
    await until_acquainted(doomed, survivor)
    for engine in engines:
        engine.pause()
    # Alone, each replica would send its two requests to the first two workers.
    for seed, gateway in enumerate([doomed, doomed, survivor, survivor]):
        gateway.begin(tokens(500, seed), stream=True)
        for each in (doomed, survivor):
            await each.until("inflight_requests", [1] * (seed + 1) + [0] * (3 - seed))

    await doomed.command.kill()
    await survivor.until("inflight_requests", [0, 0, 1, 1])
    for worker in range(4):
        await eventually(lambda worker=worker: survivor.holds_lease(worker))
    assert await survivor.metric("replicas") == 1
    assert await survivor.metric("lease_holder", replica=(await survivor.store())["replica"]) == 4


async def test_a_replica_that_stops_hands_over_at_once(rig, redis):
    engine = await rig.engine()
    first = await rig.router(engine)
    await eventually(first.holds_lease)
    second = await rig.router(engine)
    await until_acquainted(first, second)
    name = (await first.store())["replica"]
    await first.stop()
    assert name.encode() not in [
        await redis.call("HGET", key, "replica") for key in await redis.keys("*:lease")
    ]
    await eventually(second.holds_lease)


async def test_a_paused_holder_that_wakes_leaves_its_successors_copy_alone(rig, redis):
    engine = await rig.engine(replay=False)
    sleeper = await rig.router_process("--redis", redis.url, "--worker", engine.url)
    await eventually(sleeper.holds_lease)
    successor = await rig.router(engine)
    await warm(engine, prompt=tokens(100, 0))
    await sleeper.until_mirrors([engine])
    sleeper.command.process.send_signal(signal.SIGSTOP)
    await warm(engine, prompt=tokens(100, 1))
    await eventually(successor.holds_lease)
    await successor.until_stored()
    [head_key] = await redis.keys("*:head")
    head = await redis.call("GET", head_key)

    sleeper.command.process.send_signal(signal.SIGCONT)
    await sleeper.until_mirrors([engine])

    async def knows_its_successor():
        return (await sleeper.rank())["stored"]["lease_holder"] == (await successor.store())["replica"]

    await eventually(knows_its_successor)
    assert await redis.call("GET", head_key) == head


async def test_every_write_is_fenced_by_the_lease(rig, redis):
    link = RedisLink(RedisAddress.parse(redis.url), "")
    rig.stack.push_async_callback(link.close)
    old, new = (RankArchive(link, "p:", RankId("w", 0), name) for name in ("old", "new"))
    head, other = (Head(generation, "", None, 1, 1, 0, 1, 1) for generation in "ab")
    await old.acquire(None, 0)
    with pytest.raises(LeaseLostError):
        await new.acquire(None, 0)
    await new.acquire((await new.poll()).lease, 0)
    await new.replace(head, [b"part"])
    for write in (old.replace(other, [b"stale"]), old.extend(head, other, b"stale")):
        with pytest.raises(LeaseLostError):
            await write
    await old.release()
    view = await old.poll()
    assert (view.head, view.lease.replica, await old.read(head)) == (head, "new", ([b"part"], []))


@pytest.mark.parametrize("start_time", [True, False])
@pytest.mark.parametrize("missed", ["in the middle", "at the end"])
@pytest.mark.parametrize("loser_holds_lease", [True, False])
async def test_fault_34_a_replica_that_missed_batches_reloads_the_good_copy(
    rig, redis, loser_holds_lease, missed, start_time
):
    engine = await rig.engine(replay=False, start_time=start_time, num_blocks=20)
    relays = [rig.relay(engine), rig.relay(engine)]
    await eventually(lambda: engine.ranks[0].subscribers == 2)
    holder = await rig.router(relays[0].spec)
    await eventually(holder.holds_lease)
    replicas = [holder, await rig.router(relays[1].spec)]
    await until_acquainted(*replicas)
    await warm(engine, prompt=tokens(100, 0))
    for replica in replicas:
        await replica.until_mirrors([engine])

    loser = 0 if loser_holds_lease else 1
    relays[loser].drop_batches = 3
    for seed in range(1, 4 if missed == "at the end" else 5):  # These evict the first prompt.
        await warm(engine, prompt=tokens(100, seed))

    async def all_mirror():
        return [await each.hashes() for each in replicas] == [engine.ranks[0].cached_hashes] * 2

    await eventually(all_mirror)
    assert await replicas[loser].metric("restores_total", outcome="restored") == 1
    assert [await each.metric("index_resets_total") for each in replicas] == [0, 0]


async def test_a_replica_with_the_fuller_history_takes_the_lease_and_the_other_reloads(rig, redis):
    engine = await rig.engine(replay=False)
    veteran = await rig.router(engine)
    await warm(engine, prompt=tokens(100, 0))
    await veteran.until_mirrors([engine])
    await redis.kill()
    novice = await rig.router(engine)
    assert "it was down" in await novice.until_warned("started_cold")
    await warm(engine, prompt=tokens(100, 1))
    await novice.until("cached_blocks", [6])
    await redis.start()
    await novice.until("cached_blocks", [12])
    await eventually(veteran.holds_lease)
    assert await veteran.each("cached_blocks") == [12]


async def test_added_workers_and_drains_reach_every_replica_and_survive_a_restart(rig, redis):
    fixed, added = await rig.engines(2)
    spec = f"{fixed.url},name=fixed"
    first, second = await rig.router(spec), await rig.router(spec)
    await first.admin.post("/admin/workers", json={"url": added.url, "name": "added"})
    await first.admin.post("/admin/workers/fixed/drain")
    await second.until("state", ["draining", "ready"])
    for gateway in (first, second):
        await gateway.stop()

    third, fourth = await rig.router(spec), await rig.router(spec)
    assert (await third.each("id"), await third.each("state")) == (["fixed", "added"], ["draining", "ready"])
    await third.admin.delete("/admin/workers/added")
    await third.admin.delete("/admin/workers/fixed/drain")
    await fourth.until("state", ["ready"])

    async def has_no_keys():
        return not await redis.keys("*added*")

    await eventually(has_no_keys)


async def test_a_resync_reaches_every_replica_and_is_not_undone_from_redis(rig, redis):
    engine = await rig.engine(replay=False)
    replicas = [await rig.router(f"{engine.url},name=w") for _ in range(2)]
    await warm(engine, prompt=tokens(100, 0))
    for replica in replicas:
        await replica.until_mirrors([engine])
    await replicas[1].admin.post("/admin/workers/w/resync")
    for replica in replicas:
        await replica.until("cached_blocks", [0])
    await warm(engine, prompt=tokens(100, 1))
    for replica in replicas:
        await replica.until_cached([96], tokens(100, 1))
        await replica.until_stored()
    assert await (await rig.router(f"{engine.url},name=w")).each("cached_blocks") == [6]


async def test_a_configured_worker_beats_a_stored_one_at_its_address(rig, redis):
    engine = await rig.engine()
    first = await rig.router(ready=False)
    await first.admin.post("/admin/workers", json={"url": engine.url, "name": "stored"})
    second = await rig.router(f"{engine.url},name=configured")
    assert await second.each("id") == ["configured"]
    assert (await second.store())["skipped_workers"] == {
        "stored": "worker 'configured' has its name or address"
    }
    assert (await second.admin.delete("/admin/workers/stored")).status_code == 200
    await first.until("id", [])


async def test_a_replica_that_reaches_redis_late_does_not_undo_a_resync(rig, redis):
    engine = await rig.engine(replay=False)
    await redis.call("ACL", "SETUSER", "late", "off", ">x", "~*", "+@all")
    late = await rig.router(f"{engine.url},name=w", redis=f"redis://late:x@127.0.0.1:{redis.port}")
    punctual = await rig.router(f"{engine.url},name=w")
    await warm(engine, prompt=tokens(100, 0))
    for replica in (late, punctual):
        await replica.until_mirrors([engine])
    await punctual.admin.post("/admin/workers/w/resync")
    await redis.call("ACL", "SETUSER", "late", "on")
    for replica in (late, punctual):
        await replica.until("cached_blocks", [0])


async def test_two_workers_of_one_name_are_warned_of_and_do_not_fight_for_the_lease(rig, redis, monkeypatch):
    monkeypatch.setattr("kvrouter.state.redis.replicator._STALLED_AFTER_S", 0)
    ours, theirs = await rig.engines(2)
    await warm(theirs, prompt=tokens(100, 0))
    holder = await rig.router(f"{ours.url},name=w")
    await eventually(holder.holds_lease)
    other = await rig.router(f"{theirs.url},name=w")
    assert (await holder.store())["replica"] in await other.until_warned("name_clash")
    assert await other.metric("checkpoints_total") == 0


async def test_two_fleets_in_one_redis_share_nothing(rig, redis):
    engine, extra = await rig.engines(2, usage_gauge=False)
    blue, green = [await rig.router(f"{engine.url},name=w", fleet=name) for name in ("blue", "green")]
    await blue.admin.post("/admin/workers", json={"url": extra.url, "name": "extra"})
    await blue.admin.post("/admin/workers/extra/drain")
    engine.pause()
    blue.begin(tokens(100, 0))
    await blue.until("inflight_requests", [1, 0])
    await asyncio.gather(eventually(blue.holds_lease), eventually(green.holds_lease))
    assert (await green.each("inflight_requests"), await green.metric("replicas")) == ([0], 1)
    assert {tuple(key.split(":")[:3]) for key in await redis.keys()} == {
        ("kvrouter", "v1", "blue"),
        ("kvrouter", "v1", "green"),
    }


async def test_a_publisher_that_reaches_one_replica_only_is_warned_of(rig, redis):
    engine = await rig.engine(events="connect", events_endpoint=f"tcp://127.0.0.1:{free_port()}")
    first = await rig.router(engine)
    await rig.router(engine, ready=False)
    assert "only this replica" in await first.until_warned("one_listener")


async def test_status_shows_the_store_its_replicas_and_the_lease(rig, redis):
    engine = await rig.engine()
    first = await rig.router(engine)
    await eventually(first.holds_lease)
    second = await rig.router(engine)
    await until_acquainted(first, second)
    await second.until_stored()
    status = await Command.start(rig.stack, "status", "--url", second.url)
    assert await status.ended() == 0
    holder, asked = [(await each.store())["replica"] for each in (first, second)]
    assert status.lines[1].rstrip().endswith(holder)
    assert f"{redis.url}/0, fleet default: ok, lag 0.00 s" in status.output
    assert f"{asked} (this one)" in status.output
