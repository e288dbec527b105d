"""The short cuts of the tree and its search, where the model's short prompts seldom reach."""

import random

import pytest
from xxhash import xxh3_64_intdigest

from kvrouter.events.types import Tier, pack_tokens
from kvrouter.state.index.keys import chain
from kvrouter.state.index.prefixes import known_depth
from kvrouter.state.index.tree import PrefixTree
from tests.support.publisher import removed, stored
from tests.support.ranks import StoredCopy, feed, held, new_rank, prompt


def test_every_guess_leads_to_the_same_depth():
    keys = list(range(9))
    for depth in range(10):
        for limit in range(10):
            found = {known_depth(keys, set(keys[:depth]), limit, guess) for guess in range(limit + 1)}
            assert found == {min(depth, limit)}


def test_one_prompt_is_matched_against_ranks_of_every_depth():
    depths = random.Random(0).choices(range(9), k=40)
    ranks, asked = [new_rank(block_size=4) for _ in depths], prompt(range(33))
    for rank, depth in zip(ranks, depths, strict=True):
        feed(rank, stored(list(range(depth)), range(4 * depth)))
    assert [rank.index.match(asked).tokens // 4 for rank in ranks] == depths


@pytest.mark.parametrize("blocks", [0, 1, 2, 63, 64, 65, 200])
def test_a_chain_of_any_length_hashes_each_whole_block_with_its_parent(blocks):
    expected = [7]
    for start in range(0, 4 * blocks, 4):
        expected.append(xxh3_64_intdigest(pack_tokens(range(start, start + 4)), expected[-1]) >> 4)
    assert chain(7, pack_tokens(range(4 * blocks + 3)), 4) == expected[1:]


@pytest.mark.parametrize("restored", [False, True])
def test_eviction_along_a_chain_stops_where_another_branches_off(restored):
    rank, branch = new_rank(), [*range(12), *[99] * 4]
    feed(rank, stored([1, 2, 3, 4, 5, 6], range(24)), stored([7], branch[12:], parent=3))
    if restored:
        rank = StoredCopy(rank).restore()
    feed(rank, removed(6, 5, 4, 3, 2))
    assert (held(rank, branch), len(rank.index.tree)) == ((4, 0, 0), 4)
    feed(rank, stored([2, 3], range(4, 12), parent=1))
    assert held(rank, branch) == (16, 0, 0)
    feed(rank, removed(7, 3, 2, 1))
    assert len(rank.index.tree) == 0


def test_chains_whose_keys_collide_midway_can_both_be_released():
    tree, chains = PrefixTree(), [[1, 2, 3, 4], [5, 6, 3, 7]]
    for keys in chains:
        tree.grow(None, keys, Tier.DEVICE)
    for keys in chains:
        assert all(map(tree.is_on_device, keys))
        tree.release(keys[::-1], Tier.DEVICE)
    assert len(tree) == 0
