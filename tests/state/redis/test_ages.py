"""Cache ages over two replicas."""

import asyncio

import msgspec

from kvrouter.state.ages.tally import RankTallies, Tally
from kvrouter.state.redis.bookings import BookingStart, BusMessage
from kvrouter.state.redis.exports import EvictionExports
from tests.state.redis.test_bookings import RANK, Replica, talk
from tests.support.publisher import removed, stored
from tests.support.ranks import feed, new_rank, prompt
from tests.support.rig import tokens, until_acquainted
from tests.support.stub import reply
from tests.support.waiting import eventually

TEXT = tokens(16, 0)


async def total(gateways, name, **labels):
    return sum([await gateway.metric(name, **labels) for gateway in gateways])


async def device_of(gateway):
    return (await gateway.admin.get("/admin/cache")).json()["tiers"][0]


async def test_sums_count_each_hit_and_eviction_once_and_a_restore_has_no_age(rig, redis):
    stub, publisher = await rig.stub(routes={"/v1/completions": reply({})}), rig.publisher()
    spec = f"{stub.url},{publisher.spec}"
    holder = await rig.router(spec)
    await publisher.subscribed()
    await holder.until_applied(publisher.send(stored([1, 2, 3, 4], TEXT)))
    await holder.until_stored()
    late = await rig.router(spec)
    both = [holder, late]
    await publisher.subscribed(2)
    await until_acquainted(*both)
    assert (await late.rank())["stored"]["restores"] == {"restored": 1}

    await late.complete([*TEXT[:8], 1])

    async def holder_has_heard():
        return sum((await device_of(holder))["hit_tokens"]) == 8

    await eventually(holder_has_heard)
    assert await total(both, "kv_undated_tokens_total", event="hit") == 8
    assert await total(both, "kv_age_tokens_total", event="hit") == 0

    seq = publisher.send(stored([5], TEXT[12:], parent=4), removed(5, 4, 3, 2))
    for gateway in both:
        await gateway.until_applied(seq)
    assert [(await device_of(each))["undated_evicted_tokens"] for each in both] == [0, 8]
    assert (await device_of(holder))["never_reused_share"] == 3 / 4, "a hit through the other counts here"

    async def evicted():
        dated = await total(both, "kv_age_tokens_total", event="evict")
        return dated + await total(both, "kv_undated_tokens_total", event="evict")

    # The lease may pass at any time. Both poll Redis twice a second, and would have counted by then.
    await eventually(evicted)
    await asyncio.sleep(1)
    assert await evicted() == 16


def test_evictions_are_exported_by_whoever_writes_them_also_when_the_lease_passes():
    first, second = ranks = new_rank(), new_rank()
    exports = {rank: EvictionExports(rank.ages.tallies) for rank in ranks}

    def evict_in(seq):
        for rank in ranks:
            feed(rank, stored([seq + 1], [seq] * 4), removed(seq + 1))
            exports[rank].collect(seq)

    def blocks(view):
        totals = [Tally() for _ in ranks]
        for rank, tally in zip(ranks, totals, strict=True):
            view(rank.ages.tallies, tally)
        return [sum(tally.dropped[0].ages.blocks) for tally in totals]

    evict_in(0)
    exports[first].we_wrote(0)
    for seq in range(1, 50):  # The holder is paused, and the other takes over.
        evict_in(seq)
        exports[second].found_stored(0)
    assert blocks(RankTallies.add_exported_to) == [1, 0]
    exports[second].we_wrote(49)
    exports[first].found_stored(49)
    evict_in(50)
    exports[first].we_wrote(50)
    exports[second].found_stored(50)
    assert (blocks(RankTallies.add_exported_to), blocks(RankTallies.add_seen_to)) == ([2, 49], [51, 51])


async def test_a_lone_replica_goes_on_exporting_evictions_while_redis_is_down(rig, redis):
    gateway, publisher = await rig.scripted(replay=False)
    await gateway.until_applied(publisher.send(stored([1, 2], TEXT[:8]), removed(2)))
    await eventually(lambda: gateway.metric("kv_age_tokens_total"))
    await redis.kill()
    await gateway.until_store("state", "down")
    publisher.send(removed(1))

    async def has_both():
        return await gateway.metric("kv_age_tokens_total", event="evict") == 8

    await eventually(has_both)


def test_a_peers_request_hits_what_it_hit_there_and_only_once_however_often_it_is_told():
    ours, theirs = replicas = [Replica("a"), Replica("b")]
    talk(replicas)
    for replica in replicas:
        feed(replica.rank, stored([1], TEXT[:4]))
    asked = prompt([*TEXT, 1])
    entry = theirs.rank.book(asked, 5, (1, 0.1), theirs.rank.ages.hit_depths(asked))
    theirs.rank.load.prefilled(entry, 5)
    feed(ours.rank, stored([2, 3, 4], TEXT[4:], parent=1), now=5)  # Its own stores outrun the booking.
    talk(replicas, now=5)
    theirs.speak(now=6)  # This one is lost, so every booking is sent again.
    talk(replicas, now=6)
    feed(ours.rank, removed(4, 3, 2, 1), now=8)

    ours.rank.ages.tallies.add_seen_to(seen := Tally())
    assert (seen.requests, sum(seen.hits[0].tokens), seen.dropped[0].reuses.total) == (1, 4, 1)
    assert seen.dropped[0].ages.total == 4 * 3
    assert not ours.rank.ages.tallies.ours.hits


def test_a_booking_from_a_replica_that_tells_no_hits_is_still_read():
    opening = [RANK, [1, 2], 9, 4, None]
    packed = msgspec.msgpack.encode(["old", 1, [[0, opening, 1, None, False, False]], [], False])
    assert msgspec.msgpack.decode(packed, type=BusMessage).updates[0].start == BookingStart(*opening)
