"""In a large fleet, ranks whose copies are in order are polled less often."""

import pytest

from kvrouter.state.redis import replicator
from tests.state.redis.test_interruptions import Pair
from tests.support.publisher import stored
from tests.support.waiting import eventually


def replicator_of(gateway):
    return gateway.router.fleet.workers[0].ranks[0].subscriber.stream.archive


@pytest.fixture
async def resting(rig, redis, monkeypatch):
    """The reader's next poll is an hour away, unless something brings it forward."""
    pair = await Pair.start(rig)
    monkeypatch.setattr(replicator, "_REST_PER_RANK_S", 3600)
    monkeypatch.setattr(replicator, "_LONGEST_REST_S", 3600)
    await eventually(lambda: replicator_of(pair.reader)._trusts_holder)
    return pair


async def test_a_resting_replica_shows_no_lag_and_takes_over_when_the_holder_stops(resting):
    seq = resting.send(stored([3], range(4), parent=2))
    await resting.reader.until_applied(seq)
    assert (await resting.reader.store())["lag_seconds"] == 0
    await resting.holder.stop()
    await eventually(resting.reader.holds_lease)
    await resting.reader.until_stored()


async def test_a_replica_does_not_rest_while_the_holder_lacks_its_batches(resting):
    await resting.reader.until_applied(resting.send(stored([3], range(4), parent=2), heard_by=(False, True)))
    reader = replicator_of(resting.reader)
    reader.poll_now()
    await eventually(resting.reader.holds_lease)


async def test_an_outage_ends_the_rest_so_an_empty_redis_is_refilled_and_not_taken_for_a_full_one(
    resting, redis
):
    for _ in range(2):
        await redis.kill()
        await resting.reader.until_store("state", "down")
        await resting.holder.stop()
        await redis.start()
        await eventually(lambda: redis.keys("*:head"))
    assert "evicted" not in (await resting.reader.store())["problems"]
