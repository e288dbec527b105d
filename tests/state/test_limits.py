"""Stores without removals."""

import pytest

from kvrouter.events.types import Tier
from kvrouter.state.index.blocks import UNREMOVED_TIER_TTL_S
from tests.support.publisher import removed, stored
from tests.support.ranks import StoredCopy, feed, held, new_rank

ON_HOST = {"medium": "CPU"}


def chain(number, blocks=10, **fields):
    first = number * 1000
    return stored(list(range(first, first + blocks)), range(first, first + 4 * blocks), **fields)


def tokens_of(number, blocks=10):
    return range(number * 1000, number * 1000 + 4 * blocks)


@pytest.fixture(autouse=True)
def small_unsized_limit(monkeypatch):
    monkeypatch.setattr("kvrouter.state.index.limits.UNSIZED_BLOCKS", 1000)


@pytest.mark.parametrize(("capacity_tokens", "limit"), [(400, 200), (None, 1000)])
@pytest.mark.parametrize("parent", [None, 7])
def test_the_device_is_bounded_and_the_lower_tiers_are_kept(capacity_tokens, limit, parent):
    rank = new_rank(block_size=4, capacity_tokens=capacity_tokens)
    feed(rank, chain(9999, **ON_HOST))
    copy, most = StoredCopy(rank), 0
    for number in range(1, 250):
        feed(rank, chain(number, parent=parent))
        most = max(most, rank.index.cached_blocks())
    assert (most, rank.index.status.overflow) == (limit, ("device", limit))
    assert rank.index.status.skipped["over_capacity"] + rank.index.cached_blocks() == 2490
    assert held(rank, tokens_of(249)) == (0 if parent else 40, 0, 0)
    assert held(rank, tokens_of(9999)) == (0, 40, 0)
    assert copy.restore().index.blocks.device == rank.index.blocks.device


def test_a_rank_that_removes_is_never_cleared():
    rank = new_rank(block_size=4, capacity_tokens=400)
    for number in range(250):
        feed(rank, removed(*chain(number - 10)["block_hashes"]), chain(number))
    assert (rank.index.cached_blocks(), rank.index.status.overflow) == (100, None)


@pytest.mark.parametrize("other_kind", ["mamba", "sliding_window", "full_attention"])
def test_one_group_of_a_hybrid_model_may_hold_many_times_the_reported_capacity(other_kind):
    rank = new_rank(block_size=4, capacity_tokens=40)
    for number in range(8):
        feed(rank, chain(number, group_idx=0), chain(number, group_idx=1, kv_cache_spec_kind=other_kind))
    assert (rank.index.cached_blocks(), rank.index.status.overflow) == (80, None)


@pytest.mark.parametrize(
    "event",
    [
        lambda number: chain(number, **ON_HOST),
        lambda number: chain(1, medium="STORAGE"),
        lambda number: stored([number * 1000], tokens_of(number), block_size=40, **ON_HOST),
        lambda number: stored(chain(number)["block_hashes"], [], block_size=0, **ON_HOST),
    ],
    ids=["blocks", "the same blocks", "chunks", "unknown hashes"],
)
def test_the_lower_tiers_are_bounded_and_the_device_is_kept(event):
    rank = new_rank(block_size=4, capacity_tokens=400)
    feed(rank, chain(9999))
    copy = StoredCopy(rank)
    for number in range(1, 251):
        feed(rank, event(number))
        timed = [
            len(hashes) for table in rank.index.blocks.tiers.values() for _, hashes in table.unremoved or ()
        ]
        assert max(len(rank.index.blocks), len(rank.index.tree), sum(timed)) <= 1010
    assert (rank.index.status.overflow, held(rank, tokens_of(9999))) == (
        ("host and storage", 1000),
        (40, 0, 0),
    )
    assert copy.restore().index.blocks.tiers[Tier.HOST].keys == rank.index.blocks.tiers[Tier.HOST].keys
    rank.tick(UNREMOVED_TIER_TTL_S + 1)
    assert rank.index.blocks.lower_tier_blocks == 0


def test_an_endless_chain_whose_start_is_removed_is_bounded():
    rank = new_rank(block_size=4, capacity_tokens=400)
    feed(rank, chain(0))
    for number in range(1, 250):
        behind = chain(number - 1)["block_hashes"]
        feed(rank, chain(number, parent=behind[-1]), removed(*behind))
        assert len(rank.index.tree) <= 1200
    assert rank.index.status.overflow


async def test_the_worker_is_warned_of_until_a_resync(rig):
    engine, publisher = await rig.engine(block_size=4, num_blocks=100), rig.publisher(replay=False)
    gateway = await rig.router(f"{engine.url},{publisher.spec}")
    await publisher.subscribed()
    for number in range(25):
        publisher.send(chain(number))
        if number == 20:  # The limit is checked once for all the batches that wait together.
            await gateway.until_warned("over_capacity")
    assert "over 200 device blocks" in await gateway.until_warned("over_capacity")
    await gateway.until_cached([40], [*tokens_of(24), 0])
    assert await gateway.metric("events_skipped_total", reason="over_capacity") == 210
    [worker] = await gateway.each("id")
    await gateway.admin.post(f"/admin/workers/{worker}/resync")
    await gateway.until("warnings", [[]])
