"""The fleet-wide table of holders, held to each rank's own index."""

import random

import pytest

from kvrouter.events.types import Tier
from kvrouter.state.index.holders import LANDMARK_TOKENS, Holders
from tests.support.publisher import CLEARED, removed, stored
from tests.support.ranks import StoredCopy, feed, new_rank, prompt

SIZE = LANDMARK_TOKENS  # So every block is a landmark.
MEDIA = ["GPU", "GPU", "CPU", "STORAGE"]


def tokens_of(path):
    return [token for token in path for _ in range(SIZE)]


def expected(state, key, tier):
    tree = state.index.tree
    tiers = tree.tiers_holding(key)
    is_too_slow = any(tiers) and not any(tiers[: list(Tier).index(tier) + 1])
    return (key in tree and not is_too_slow) or key in state.index.sent


@pytest.mark.parametrize("seed", range(3))
def test_holders_agree_with_the_indexes_through_every_kind_of_change(seed):  # noqa: C901
    chance, holders, hashes, entries, bits = random.Random(seed), Holders(), {}, [], {}
    ranks = [new_rank(block_size=SIZE) for _ in range(5)]
    ranks[0].index.has_live_events = False
    ranks[0].index.capacity_tokens = 9 * SIZE
    for _ in range(500):
        rank, path = chance.choice(ranks), chance.choices(range(2), k=chance.randint(1, 5))
        chain = [hashes.setdefault(tuple(path[: end + 1]), len(hashes)) for end in range(len(path))]
        asked, first = prompt([*tokens_of(path), 0]), chance.choice([0, len(path) - 1])
        match chance.choices(
            ["store", "remove", "book", "end", "clear", "restore", "move"], [9, 9, 4, 4, 1, 1, 2]
        ):
            case ["store"]:
                parent, medium = chain[first - 1] if first else None, chance.choice(MEDIA)
                feed(rank, stored(chain[first:], tokens_of(path[first:]), parent, SIZE, medium=medium))
            case ["remove"]:
                feed(rank, removed(*chain[first:][::-1], medium=chance.choice(MEDIA)))
            case ["book"]:
                entries.append((rank, rank.book(asked, 0)))
            case ["end"] if entries:
                rank, entry = entries.pop(chance.randrange(len(entries)))
                if chance.random() < 0.5:
                    rank.load.prefilled(entry, 0)
                rank.load.release(entry, 0)
            case ["clear"]:
                feed(rank, CLEARED)
            case ["restore"]:
                list(rank.restore_from(StoredCopy(chance.choice(ranks)).restore()))
            case ["move"] if rank in bits:
                holders.remove(rank.index)
                del bits[rank]
            case ["move"]:
                bits[rank] = holders.add(rank.index)
        holders.catch_up(chance.randrange(2))
        search, depth = asked.search(SIZE), chance.randrange(len(path))
        for tier in Tier:
            found = holders.of(search, depth, tier)
            for rank, bit in bits.items():
                is_provisional = rank.index.provisional.depth(search.keys, search.limit) > depth
                is_held = is_provisional or expected(rank, search.keys[depth], tier)
                assert bool(found & bit) == is_held or (holders.incomplete and found & bit)
    for rank in bits:
        holders.remove(rank.index)
    holders.catch_up(1000)
    tables = [holders.announced, holders.recorded, *holders.below.values()]
    assert [*map(len, tables), holders.provisional.distinct_keys] == [0] * 5


@pytest.mark.parametrize("block_size", [1, 16])
def test_a_lead_of_some_hundred_tokens_is_nearly_always_found_from_a_quarter_of_the_blocks(block_size):
    holders, rank, chance = Holders(), new_rank("sglang", block_size=block_size), random.Random(0)
    bit, found, blocks = holders.add(rank.index), 0, 256 // block_size
    for number in range(100):
        tokens = chance.choices(range(1000), k=256)
        feed(rank, stored(list(range(number * blocks, (number + 1) * blocks)), tokens, None, block_size))
        found += holders.of(prompt([*tokens, 0]).search(block_size), 0) == bit
    assert found >= 96
    assert 0.2 < len(holders.announced) / len(rank.index.tree) < 0.35
