"""A rank that is too large for one dict, and for the garbage collector to walk."""

import gc
import random
import sys
from itertools import count

import pytest
from hypothesis import settings
from hypothesis.stateful import run_state_machine_as_test

from kvrouter.state.ages import evictors
from kvrouter.state.index import tables
from kvrouter.state.index.tables import SplitTable
from kvrouter.state.listing import scan_blocks
from kvrouter.state.redis.checkpoint import Blocks, dump
from tests.state import test_ages_model, test_index_model
from tests.support.publisher import removed, stored
from tests.support.ranks import StoredCopy, feed, held, new_rank


@pytest.fixture
def small_dicts(monkeypatch):
    monkeypatch.setattr(tables, "LARGEST_DICT", 3)
    monkeypatch.setattr(tables, "_PARTS", 7)
    monkeypatch.setattr(evictors, "_LARGEST_DICT", 2)


def fill(rank, prompts, blocks, hashes):
    chance, chains = random.Random(0), []
    for _ in range(prompts):
        chains.append(([next(hashes) for _ in range(blocks)], chance.choices(range(10**6), k=4 * blocks)))
        feed(rank, stored(*chains[-1]))
    return chains


def test_split_tables_agree_with_the_model(small_dicts):
    few = settings(max_examples=25, stateful_step_count=40, derandomize=True, deadline=None, database=None)
    run_state_machine_as_test(test_index_model.IndexAgainstModel, settings=few)


def test_ages_agree_with_split_tables(small_dicts):
    script = test_ages_model.UnrulyScript(0, "vllm", 4)
    for _ in range(60):
        script.play(4)
        script.audit()
    assert isinstance(script.rank.ages.tracker.runs.evictors.table, SplitTable)


def test_a_split_table_finds_the_evictor_of_the_deepest_key(small_dicts):
    table = evictors.Evictors()
    for key in range(1, 6):
        table.note(key, f"rank {key}")
    assert [table.of_deepest(keys) for keys in ([9, 2, 4, 8], [9])] == ["rank 4", None]


def test_no_dict_of_a_large_rank_is_large_even_when_restored(monkeypatch):
    monkeypatch.setattr(tables, "LARGEST_DICT", 2000)
    rank = new_rank()
    chains = fill(rank, 40, 500, count())
    for each in (rank, StoredCopy(rank).restore()):
        for table in (each.index.blocks.device, each.index.tree._nodes):
            assert len(table) == sum(map(len, table.parts)) == 20_000
            assert max(map(len, table.parts)) < 500
        assert [held(each, tokens) for _, tokens in chains] == [(2000, 0, 0)] * 40
    page = []
    list(scan_blocks(rank, page, 3, 100, None, None))
    assert [each.hash for each in page] == [101, 102, 103]


def test_a_split_table_is_checkpointed_in_chains_and_so_stays_compact(monkeypatch):
    monkeypatch.setattr(tables, "LARGEST_DICT", 2000)
    rank = new_rank()
    fill(rank, 40, 500, count())
    parts = [part for part in dump(rank, None, []) if isinstance(part, Blocks)]
    assert sorted(each for part in parts for each in part.hashes) == list(range(20_000))
    assert sum(len(part.branches) for part in parts) < 400


def test_a_block_that_expires_while_a_table_is_being_split_does_not_come_back(monkeypatch):
    rank = new_rank()
    feed(rank, stored(list(range(3000)), range(12_000), medium="CPU"))
    monkeypatch.setattr(tables, "LARGEST_DICT", 2000)
    for _ in rank.index.make_room():
        rank.tick(10_000)
    for _ in range(3):
        rank.tick(10_000)
    assert len(rank.index.blocks) == len(rank.index.tree) == 0


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="It tracks every dict, but collects in increments.")
def test_the_garbage_collector_has_no_more_to_walk_in_a_rank_with_more_prompts():
    def references_walked(prompts):
        gc.collect()
        before = {id(each): each for each in gc.get_objects()}
        rank = new_rank()
        for hashes, _ in fill(rank, prompts, 8, count())[::2]:
            feed(rank, removed(*hashes[::-1]))
        gc.collect()
        new = [each for each in gc.get_objects() if id(each) not in before and each is not before]
        return len(
            gc.get_referents(*[each for each in new if each is not rank.ages.tracker.runs.evictors.table])
        )

    assert references_walked(1000) < references_walked(100) + 100


def test_a_rank_that_is_dropped_leaves_no_run_behind():
    rank = new_rank()
    [(hashes, _)] = fill(rank, 1, 8, count())
    feed(rank, removed(*hashes[::-1]))
    [run] = rank.ages.tracker.runs.heads.values()
    del rank
    gc.collect()
    assert sys.getrefcount(run) == 2  # Our name for it, and the argument.


@pytest.mark.parametrize("kind", [dict, SplitTable])
def test_keys_are_added_all_or_none(kind):
    table = kind()
    assert tables.add_if_all_new(table, [1, 2], "ab")
    assert not tables.add_if_all_new(table, [3, 2], "cd")
    assert not tables.add_if_all_new(table, [3, 4, 3], "cde")
    assert dict(table) == {1: "a", 2: "b"}
    assert tables.pop_each(table, [2, 5, 1, 2]) == ["b", None, "a", None]
