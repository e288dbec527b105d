"""Models that have only sliding-window layers."""

import random
from itertools import count

import pytest

from kvrouter.simulator.config import EngineConfig
from kvrouter.simulator.core.prompt import Prompt
from kvrouter.simulator.core.sequence import Sequence
from kvrouter.simulator.core.window import WindowPool
from kvrouter.simulator.wire import encode_batch
from tests.support.publisher import removed, stored
from tests.support.ranks import StoredCopy, feed, feed_payload, held, new_rank, prompt
from tests.support.rig import tokens

WINDOW = {"group_idx": 0, "kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": 8}


def test_a_hit_needs_only_the_window_before_it_or_every_block_from_the_start():
    rank = new_rank()
    feed(rank, stored([1, 2, 3, 4, 5], range(20), **WINDOW))
    depths = [held(rank, range(20))[0]]
    for evicted in (2, 5, 3, 1):
        feed(rank, removed(evicted, group_idx=0))
        depths.append(held(rank, range(20))[0])
    assert depths == [20, 20, 16, 4, 0]


def test_only_the_last_window_of_a_prompt_is_named_over_several_steps():
    rank = new_rank()
    copy = StoredCopy(rank)
    feed(rank, stored([], range(12), **WINDOW))
    feed(rank, stored([], [9] * 4, parent=77, **WINDOW), stored([], range(12, 24), parent=3, **WINDOW))
    feed(rank, stored([8, 9], range(24, 36), parent=6, **WINDOW))
    for each in (rank, copy.restore(), StoredCopy(rank).restore()):
        assert [held(each, range(length))[0] for length in (40, 36, 32, 12)] == [36, 36, 0, 0]
        assert (each.index.cached_blocks(), each.index.status.orphans) == (2, 0)
    feed(rank, removed(8, 9, group_idx=0))
    assert len(rank.index.tree) == 0


def test_a_salt_that_the_events_hide_is_taken_from_the_prompt_that_we_sent():
    rank = new_rank(block_size=4)
    rank.book(prompt(range(21), salt="a"), 0)
    feed(rank, stored([4, 5], range(20), **WINDOW))
    assert [held(rank, range(20), salt=salt)[0] for salt in ("a", None)] == [20, 0]


def test_a_dense_group_that_stores_later_takes_over():
    rank = new_rank()
    feed(rank, stored([1], range(4), **WINDOW))
    feed(rank, stored([2], range(50, 54), group_idx=1), stored([2], range(50, 54), **WINDOW))
    feed(rank, removed(2, group_idx=0))
    assert (set(rank.index.blocks.device), rank.index.geometry.window, held(rank, range(50, 54))) == (
        {2},
        None,
        (4, 0, 0),
    )


@pytest.mark.parametrize("event_form", ["map", "array"])
@pytest.mark.parametrize("seed", range(3))
def test_every_hit_of_a_simulated_pool_is_predicted_from_its_events_alone(seed, event_form):
    config = EngineConfig(block_size=4, num_blocks=120, sliding_window=16, event_form=event_form)
    chance, pool, rank, fresh = random.Random(seed), WindowPool(config), new_rank(), count()
    earlier, hits = [[]], 0
    for _ in range(200):
        opening = chance.choice(earlier[-8:] + [[]] * 2)
        opening = opening[: chance.choice([200, 200, chance.randrange(100)])]
        earlier.append(opening + [next(fresh) for _ in range(chance.randrange(1, 60))])
        sequence = Sequence(Prompt(earlier[-1]), max_tokens=1)
        predicted = rank.index.match(prompt(earlier[-1])).tokens
        assert pool.admit(sequence)
        assert predicted == sequence.computed
        hits += predicted > config.sliding_window
        for computed in range(sequence.computed + 24, len(sequence.tokens) + 24, 24):
            pool.store(sequence, min(computed, len(sequence.tokens)))
            assert not feed_payload(rank, encode_batch(pool.take_changes(), config, 0, 0.0))
        pool.release(sequence)
    assert hits > 50
    assert set(rank.index.blocks.device) == pool.cached_hashes


async def test_a_conversation_follows_its_window_from_turn_to_turn(rig):
    engines = await rig.engines(2, sliding_window=64)
    gateway, conversation = await rig.router(*engines), tokens(9000, 0)
    await gateway.complete(conversation, max_tokens=40)
    await gateway.until_mirrors(engines)
    assert await gateway.cached(conversation[:5000] + tokens(100, 1)) == [0, 0]
    reply = await gateway.complete(conversation + tokens(100, 1))
    [engine] = [each for each in engines if each.requests]
    assert int(reply.headers["x-kvrouter-cached-tokens"]) == engine.requests[-1].cached_tokens == 8992
