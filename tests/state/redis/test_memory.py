"""Redis has room for only some of the ranks."""

import re

import pytest

from kvrouter.state.redis.pressure import RECENT_S, MemoryPressure
from tests.support.publisher import stored
from tests.support.rig import tokens, until_acquainted
from tests.support.waiting import eventually

RANKS = 4
BLOCKS = 10_000


async def figure(redis, name):
    return int(re.search(rf"{name}[:=](\d+)", (await redis.call("INFO", "all")).decode())[1])


async def crowded(rig, redis, policy):
    """A router whose ranks were all stored, until Redis was given half the room that they take."""
    publishers = [rig.publisher() for _ in range(RANKS)]
    gateway = await rig.router(*[f"{(await rig.stub()).url},{each.spec}" for each in publishers])
    for number, publisher in enumerate(publishers):
        await publisher.subscribed()
        publisher.send(stored([2**60 + each for each in range(BLOCKS)], tokens(4 * BLOCKS, number)))
        await gateway.until_applied(0, number)
        await gateway.until_stored(number)
    limit = await figure(redis, "used_memory") - int(await gateway.metric("stored_bytes")) // 2
    await redis.call("CONFIG", "SET", "maxmemory-policy", policy)
    await redis.call("CONFIG", "SET", "maxmemory", limit)
    for publisher in publishers:
        publisher.send(stored([1], [1, 2, 3, 4]))
    return gateway


SHORTAGES = [
    ("noeviction", "out_of_memory", "(OOM)"),
    ("volatile-lru", "evicted", "volatile-lru"),
]


@pytest.mark.parametrize(("policy", "problem", "words"), SHORTAGES)
async def test_ranks_that_do_not_fit_wait_with_a_warning_and_return_with_the_room(
    rig, redis, caplog, policy, problem, words
):
    gateway = await crowded(rig, redis, policy)
    await gateway.until_store("state", "full")
    assert words in (await gateway.store())["error"]
    warning = next(each for each in caplog.records if getattr(each, "problem", None) == problem)
    assert (warning.levelname, words in warning.cause, "maxmemory" in warning.cause) == (
        "WARNING",
        True,
        True,
    )

    await redis.call("CONFIG", "SET", "maxmemory", 0)
    for number in range(RANKS):
        await gateway.until_stored(number)
    await gateway.until_store("state", "ok")


@pytest.mark.parametrize("policy", ["noeviction", "volatile-lru"])
async def test_no_rank_is_written_again_and_again(rig, redis, monkeypatch, policy):
    monkeypatch.setattr("kvrouter.state.redis.pressure._FIRST_PAUSE_S", 600)
    gateway = await crowded(rig, redis, policy)
    await gateway.until_store("state", "full")

    async def leases_taken_after_more_looks():
        goal = await figure(redis, "cmdstat_hmget:calls") + 3 * RANKS

        async def has_looked():
            return await figure(redis, "cmdstat_hmget:calls") >= goal

        await eventually(has_looked)
        return await figure(redis, "cmdstat_hset:calls")

    assert await leases_taken_after_more_looks() == await leases_taken_after_more_looks()
    assert await figure(redis, "used_memory") < await figure(redis, "maxmemory")


async def test_bookings_and_drains_spread_through_a_redis_that_is_full(rig, redis):
    engine = await rig.engine(time_scale=1)
    first, second = [await rig.router(f"{engine.url},name=w") for _ in range(2)]
    await until_acquainted(first, second)
    await redis.call("CONFIG", "SET", "maxmemory", 1)
    await first.until_store("state", "full")
    first.begin(tokens(100, 0), max_tokens=10_000, ignore_eos=True)
    await second.until("inflight_requests", [1])
    await first.admin.post("/admin/workers/w/drain")
    await second.until("state", ["draining"])
    await first.leave()
    await second.until("inflight_requests", [0])


def test_the_pauses_double_up_to_a_minute_and_start_short_after_a_calm():
    pressure, starts = MemoryPressure(), []
    for now in range(200):
        if pressure.note("evicted", now):
            starts.append(now)
    assert starts == [0, 1, 3, 7, 15, 31, 63, 123, 183]
    later = 183 + RECENT_S
    assert pressure.cause(later) is None
    pressure.note("evicted", later)
    assert (pressure.is_paused(later + 0.5), pressure.is_paused(later + 1)) == (True, False)
