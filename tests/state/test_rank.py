"""Offloads, geometry, provisional blocks and load, on one rank."""

import pytest

from kvrouter.events.types import Tier
from kvrouter.state.index.blocks import UNREMOVED_TIER_TTL_S
from kvrouter.state.index.provisional import CONFIRM_WITHIN_S
from tests.support.publisher import CLEARED, inactive, removed, stored
from tests.support.ranks import feed, held, new_rank, prompt


def serve(rank, token_ids, now=0.0, **namespace):
    entry = rank.book(prompt(token_ids, **namespace), now)
    rank.load.prefilled(entry, now)
    rank.load.release(entry, 0)


def test_the_last_prompt_token_never_hits():
    rank = new_rank()
    feed(rank, stored([1, 2], range(8)))
    assert [rank.index.match(prompt(range(length))).tokens for length in (4, 5, 8, 9)] == [0, 4, 4, 8]


def test_an_offload_that_hides_its_salt_stays_in_the_salted_namespace():
    rank = new_rank()
    feed(rank, stored([1, 2], range(8), extra_keys=[["tenant"], None]))
    feed(rank, stored([1, 2], range(8), medium="CPU"), removed(1, 2))
    assert (held(rank, range(8), salt="tenant"), held(rank, range(8))) == ((0, 8, 0), (0, 0, 0))


@pytest.mark.parametrize(("chunk_hash", "chunk_tokens"), [(2, []), (2, range(8)), (-77, range(9))])
def test_an_offloaded_chunk_covers_all_its_blocks_until_it_is_removed(chunk_hash, chunk_tokens):
    rank = new_rank()
    feed(rank, stored([1, 2], range(8)), stored([chunk_hash], chunk_tokens, block_size=8, medium="cpu"))
    feed(rank, removed(2))
    assert held(rank, range(8)) == (4, 4, 0)
    feed(rank, removed(1))
    assert held(rank, range(8)) == (0, 8, 0)
    feed(rank, removed(chunk_hash, medium="CPU"))
    assert (held(rank, range(8)), len(rank.index.tree)) == ((0, 0, 0), 0)


def test_an_lmcache_chunk_belongs_to_the_adapter_whose_blocks_it_copies():
    rank = new_rank()
    feed(rank, stored([1, 2], range(8), lora_name="sql"), stored([-7], range(8), block_size=8, medium="cpu"))
    feed(rank, removed(1, 2))
    assert (held(rank, range(8), adapter="sql"), held(rank, range(8))) == ((0, 8, 0), (0, 0, 0))


def test_only_a_tier_that_never_removes_has_a_time_limit():
    rank = new_rank(block_size=4)
    feed(rank, stored([1], range(4), medium="cpu"), stored([2, 3], range(10, 18), medium="STORAGE"))
    feed(rank, removed(3, medium="STORAGE"))
    rank.tick(UNREMOVED_TIER_TTL_S - 1)
    assert rank.index.cached_blocks(Tier.HOST) == 1
    rank.tick(UNREMOVED_TIER_TTL_S + 1)
    assert (rank.index.cached_blocks(Tier.HOST), rank.index.cached_blocks(Tier.STORAGE)) == (0, 1)


def test_a_second_dense_group_neither_adds_nor_removes_copies():
    rank = new_rank()
    feed(
        rank,
        *(stored([1], range(4), group_idx=group, kv_cache_spec_kind="full_attention") for group in (1, 2)),
    )
    feed(rank, removed(1, group_idx=2), removed(1, group_idx=0))
    assert held(rank, range(4)) == (4, 0, 0)
    feed(rank, removed(1, group_idx=1))
    assert held(rank, range(4)) == (0, 0, 0)


def test_a_partial_entry_that_comes_first_does_not_fix_the_block_size():
    rank = new_rank()
    feed(rank, stored([9], [5, 6], block_size=2), stored([1], range(4)), stored([8], [5, 6], block_size=2))
    assert (rank.index.block_size, rank.index.cached_blocks(), held(rank, range(4))) == (4, 1, (4, 0, 0))


def test_a_store_of_many_steps_keeps_its_chain():
    rank = new_rank()
    feed(rank, stored(list(range(3000)), range(12_000)))
    assert held(rank, range(12_000)) == (12_000, 0, 0)
    feed(rank, removed(*range(1500, 3000)))
    assert held(rank, range(12_000)) == (6000, 0, 0)


def test_a_full_index_counts_what_it_drops(monkeypatch):
    monkeypatch.setattr("kvrouter.state.index.resolver.MAX_INDEXED_BLOCKS", 2)
    rank = new_rank()
    feed(rank, stored([1, 2], range(8)), stored([3], range(8, 12), parent=2))
    assert (rank.index.cached_blocks(), rank.index.status.skipped) == (2, {"index_full": 1})


class TestOrphans:
    def test_they_are_counted_and_never_roots(self):
        rank = new_rank()
        feed(rank, stored([3], range(8, 12), parent=2), stored([4], range(12, 16), parent=3))
        assert (rank.index.status.orphans, rank.index.cached_blocks(), held(rank, range(8, 16))) == (
            2,
            2,
            (0, 0, 0),
        )

    def test_a_prompt_that_we_sent_anchors_them_while_a_descendant_remains(self):
        rank = new_rank(block_size=4)
        serve(rank, range(14))
        feed(rank, stored([3], range(8, 12), parent=2), stored([5], [7] * 4, parent=2))
        assert (rank.index.status.orphans, held(rank, range(12)), rank.index.cached_blocks()) == (
            0,
            (12, 0, 0),
            2,
        )
        feed(rank, removed(3))
        assert held(rank, range(12)) == (8, 0, 0)
        feed(rank, removed(5))
        assert (held(rank, range(12)), len(rank.index.tree)) == ((0, 0, 0), 0)

    def test_they_may_run_on_into_generated_tokens_at_page_size_1(self):
        rank = new_rank("sglang", block_size=1)
        serve(rank, range(45))
        feed(rank, stored(list(range(21, 50)), range(21, 50), parent=999, block_size=1))
        assert held(rank, range(50)) == (48, 0, 0)

    def test_the_removal_of_the_unseen_parent_ends_its_credit(self):
        rank = new_rank(block_size=4)
        serve(rank, range(13))
        feed(rank, stored([3], range(8, 12), parent=2), removed(2))
        assert held(rank, range(12)) == (4, 0, 0)

    def test_the_same_tokens_under_two_prefixes_anchor_nothing(self):
        rank = new_rank(block_size=4)
        for first in (1, 2):
            serve(rank, [first] * 4 + [5, 6, 7, 8, 9])
        feed(rank, stored([3], [5, 6, 7, 8], parent=2))
        assert (rank.index.status.orphans, len(rank.index.tree)) == (1, 0)

    def test_a_prompt_of_another_adapter_anchors_nothing(self):
        rank = new_rank(block_size=4)
        serve(rank, range(13), adapter="sql")
        feed(rank, stored([3], range(8, 12), parent=2))
        assert rank.index.status.orphans == 1


class TestProvisionalCredit:
    def test_it_lasts_through_a_slow_prefill_and_a_little_longer(self):
        rank = new_rank(block_size=4)
        entry = rank.book(prompt(range(9)), now=0)
        rank.tick(30)
        rank.load.prefilled(entry, now=30)
        rank.load.release(entry, 0)
        rank.tick(30 + CONFIRM_WITHIN_S / 2)
        assert rank.index.provisional_tokens(prompt(range(9))) == (8, 0)
        rank.tick(30 + CONFIRM_WITHIN_S)
        assert (rank.index.provisional_tokens(prompt(range(9))), rank.index.status.expired_provisional) == (
            (0, 0),
            1,
        )

    @pytest.mark.parametrize("events", [[stored([1, 2], range(8)), removed(2, 1)], [CLEARED]])
    def test_it_does_not_outlive_the_blocks(self, events):
        rank = new_rank(block_size=4)
        serve(rank, range(9))
        feed(rank, *events)
        assert rank.index.provisional_tokens(prompt(range(9))) == (0, 0)

    def test_a_failed_request_earns_none(self):
        rank = new_rank(block_size=4)
        rank.load.release(rank.book(prompt(range(9)), now=0), 0)
        assert rank.index.provisional_tokens(prompt(range(9))) == (0, 0)

    def test_without_events_the_record_is_bounded_by_capacity_and_evicts_tails_first(self):
        rank = new_rank(block_size=4, capacity_tokens=16)
        rank.index.has_live_events = False
        serve(rank, range(13))
        serve(rank, range(100, 109))
        rank.tick(1000)
        assert [rank.index.provisional_tokens(prompt(each))[1] for each in (range(13), range(100, 109))] == [
            8,
            8,
        ]


class TestActiveBlocks:
    def test_the_ledger_counts_a_shared_prefix_once_and_adds_what_each_request_owns(self):
        rank = new_rank(block_size=4)
        first, second = rank.book(prompt(range(10)), 0), rank.book(prompt([*range(8), 50, 51, 52, 53]), 0)
        assert rank.load.active_blocks == 2 + 1 + 1
        rank.load.ledger.grow(first, 3)
        assert rank.load.active_blocks == 5
        rank.load.release(first, 0)
        assert rank.load.active_blocks == 3
        rank.load.release(second, 0)
        assert rank.load.active_blocks == 0

    def test_requests_that_each_fetch_one_prefix_hold_a_copy_each(self):
        rank = new_rank(block_size=4)
        first, second = (rank.book(prompt([*range(8), *[last] * 4]), 0) for last in (50, 60))
        feed(rank, *(stored([1, 2, last], [*range(8), *[last] * 4]) for last in (50, 60)))
        assert rank.load.active_blocks == 6
        rank.load.release(first, 0)
        assert rank.load.active_blocks == 3
        rank.load.release(second, 0)
        assert rank.load.active_blocks == 0

    def test_events_count_orphans_and_traffic_that_bypasses_us(self):
        rank = new_rank()
        feed(rank, stored([1, 2], range(8)), stored([9], range(4), parent=8))
        assert rank.load.active_blocks == 0
        feed(rank, inactive(2))
        assert (rank.load.active_blocks, held(rank, range(8))) == (2, (8, 0, 0))
        feed(rank, removed(9), inactive(1))
        assert rank.load.active_blocks == 0

    def test_the_ledger_sums_the_contexts_of_the_requests_that_decode(self):
        rank = new_rank()
        ledger, (first, second) = rank.load.ledger, [rank.book(prompt(range(each)), 0) for each in (10, 21)]
        ledger.grow(second, 1)
        assert (ledger.decoding_requests, ledger.decoding_tokens) == (0, 0)
        for entry in (first, second):
            ledger.begin_decoding(entry)
            rank.load.prefilled(entry, 0)
        ledger.grow(first, 3)
        assert (ledger.decoding_requests, ledger.decoding_tokens) == (2, 10 + 3 + 21 + 1)
        rank.load.release(first, 0)
        ledger.begin_decoding(first)
        assert (ledger.decoding_requests, ledger.decoding_tokens) == (1, 21 + 1)

    def test_events_and_the_ledger_form_a_union(self):
        rank = new_rank()
        feed(rank, stored([1, 2], range(8)), inactive(1, 2))
        entry = rank.book(prompt(range(13)), 0)
        assert rank.load.active_blocks == 2 + 1 + 1  # Hit with no event, booked, being filled.
        feed(rank, stored([3], range(8, 12), parent=2))
        assert rank.load.active_blocks == 4
        rank.load.ledger.grow(entry, 4)
        feed(rank, stored([4], range(12, 16), parent=3))
        assert rank.load.active_blocks == 5
        feed(rank, inactive(1, 2, 3, 4))
        rank.load.release(entry, 0)
        assert rank.load.active_blocks == 0

    def test_the_gauge_adds_only_what_we_do_not_see_and_then_lapses(self):
        rank = new_rank(block_size=4)
        rank.book(prompt(range(8)), 0)
        rank.load.note_usage(used_tokens=40, known_when_asked=0, valid_until=3)
        assert rank.load.active_blocks == 10
        rank.tick(4)
        assert rank.load.active_blocks == 2
        rank.load.note_usage(used_tokens=4, known_when_asked=2, valid_until=9)
        assert rank.load.active_blocks == 2

    def test_page_size_1_is_counted_in_pages(self):
        rank = new_rank("sglang", block_size=1)
        rank.book(prompt(range(40)), 0)
        rank.book(prompt(range(35)), 0)
        assert rank.load.active_blocks == 32 + 8 + 3
