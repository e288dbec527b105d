"""Events of one block that are gathered leave a rank as they would one at a time."""

import random
from collections import Counter

import pytest

from kvrouter.events.types import Tier
from kvrouter.events.wire import decode_batch
from kvrouter.state.index import resolver, tables
from kvrouter.state.index.single_blocks import gather
from tests.state.test_ages_model import counts_of
from tests.support.publisher import CLEARED, inactive, payload, removed, stored
from tests.support.ranks import StoredCopy, feed, new_rank, prompt

SHAPES = [("vllm", 4), ("sglang", 4), ("sglang", 1)]


class Engine:
    """Its chains fork, repeat and lose blocks anywhere. An unruly one also mixes up hashes and tiers."""

    def __init__(self, seed, block_size, is_unruly):
        self.chance, self.size, self.is_unruly = random.Random(seed), block_size, is_unruly
        self.hashes, self.names = {}, []

    def hash_of(self, name):
        if self.is_unruly and self.chance.random() < 0.04:
            return self.chance.choice([1, 2, 3, 100 + len(self.hashes) - 1])
        return self.hashes.setdefault(name, 100 + len(self.hashes))

    def recent(self):
        return self.chance.choice(self.names[-self.chance.choice([1, 6, 20, 20]) :] or [()])

    def event(self):
        chance, fields = self.chance, {"group_idx": 0}
        if self.is_unruly and chance.random() < 0.04:
            fields |= chance.choice([{"medium": "CPU"}, {"group_idx": 1}, {"extra_keys": [[["image", 0]]]}])
        if (fate := chance.random()) < 0.3:
            if (name := self.recent()) and fate > 0.03:
                self.names.remove(name)
            return removed(self.hash_of(name), **fields)
        if self.is_unruly and fate < 0.32:
            return inactive(self.hash_of(self.recent()))
        if self.is_unruly and fate < 0.323:
            self.names.clear()
            return CLEARED
        parent = () if fate > 0.9 else self.recent()
        self.names.append(name := parent + (chance.randrange(3),) * self.size)
        parent_hash = self.hash_of(parent) if parent else None
        return stored([self.hash_of(name)], name[len(parent) :], parent_hash, self.size, **fields)


def contents(rank):
    blocks, tree = rank.index.blocks, rank.index.tree
    keys = [key for some in tree.in_steps(100) for key in some]
    copies = [[tree.copies_in(key, tier) for tier in Tier] for key in keys]
    return {
        "hashes": [(dict(table.keys), table.extra_copies) for table in blocks.tiers.values()],
        "nodes": dict(zip(keys, zip(tree.parents_of(keys), copies, strict=True), strict=True)),
        "gaps": (tree.holes, tree.assumed, tree.second_copies),
        "active": rank.load.ledger.announced,
    }


def play(engine, kind, monkeypatch):
    """Yields two ranks after each batch. Only the first gathers."""
    ranks, kinds = [new_rank(kind, block_size=engine.size) for _ in range(2)], Counter()

    def counting(*arguments):
        changes = gather(*arguments)
        kinds.update(type(each).__name__ for each in changes if len(each.hashes) > 1)
        return changes

    copy = StoredCopy(ranks[0])
    for now in range(200):
        data = payload(*(engine.event() for _ in range(engine.chance.randint(1, 12))))
        asked = prompt([*engine.recent(), 9])
        for rank, gatherer in zip(ranks, [counting, lambda *_: []], strict=True):
            monkeypatch.setattr(resolver, "gather", gatherer)
            entry = rank.book(asked, now, (1, 0.1), rank.ages.hit_depths(asked))
            list(rank.apply(decode_batch(data, rank.dialect, Counter()), now))
            rank.load.prefilled(entry, now)
            rank.load.release(entry, now)
        yield ranks
    assert kinds.keys() == {"Removed", "Extended", "Stored"}, "it must have gathered several of each"
    assert contents(copy.restore()) == contents(ranks[1])


@pytest.mark.parametrize(("kind", "block_size"), SHAPES)
@pytest.mark.parametrize("largest_dict", [3, tables.LARGEST_DICT])
def test_the_index_is_the_same_whatever_the_engine_sends(kind, block_size, largest_dict, monkeypatch):
    monkeypatch.setattr(tables, "LARGEST_DICT", largest_dict)
    for seed in range(6):
        for ours, plain in play(Engine(seed, block_size, is_unruly=True), kind, monkeypatch):
            assert contents(ours) == contents(plain), seed
            assert ours.index.status == plain.index.status, seed
            assert [each.keys for each in ours.index.provisional] == [
                each.keys for each in plain.index.provisional
            ], seed


@pytest.mark.parametrize(("kind", "block_size"), SHAPES)
def test_the_cache_ages_are_the_same(kind, block_size, monkeypatch):
    for seed in range(6):
        for ours, plain in play(Engine(seed, block_size, is_unruly=False), kind, monkeypatch):
            assert counts_of(ours) == counts_of(plain), seed


def test_a_step_of_decoding_and_a_prompt_sent_by_the_page_are_three_changes():
    rank = new_rank()
    feed(rank, *(stored([number], [number] * 4) for number in range(1, 5)))
    step = [removed(1), stored([30], range(4), 3), removed(2), stored([40], range(4), 4)]
    pages = [stored([number + 1], range(4), number) for number in (40, 41)]
    changes = gather(decode_batch(payload(*step, *pages), rank.dialect, Counter()), 0, rank.index)
    assert [each.hashes for each in changes] == [[1, 2], [30, 40], [41, 42]]


@pytest.mark.parametrize(
    "odd",
    [
        removed(1),
        stored([9], range(2), 3, block_size=2),
        stored([9], range(4), 3, kv_cache_spec_kind="sliding_window", kv_cache_spec_sliding_window=8),
    ],
)
def test_a_second_removal_or_a_block_of_another_shape_is_not_gathered(odd):
    rank = new_rank()
    feed(rank, *(stored([number], [number] * 4) for number in (1, 1, 2, 3)))
    events = decode_batch(payload(removed(1), stored([20], range(4), 2), odd), rank.dialect, Counter())
    assert [each.hashes for each in gather(events, 0, rank.index)] == [[1], [20]]
