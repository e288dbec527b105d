"""Scripted stores, hits and evictions, at exact times."""

import math

import msgspec
import pytest

from kvrouter.events.event_clock import EventClock
from kvrouter.events.wire import decode_batch
from kvrouter.state.ages.evictors import Evictors
from kvrouter.state.ages.tally import AGE_BOUNDS_S, CAPACITY_FACTORS, REUSE_BOUNDS, TIERS, UNKNOWN_AGE, Tally
from kvrouter.state.index.blocks import UNREMOVED_TIER_TTL_S
from tests.support.publisher import CLEARED, payload, removed, stored
from tests.support.ranks import feed, new_rank, prompt
from tests.support.rig import tokens

TEXT = tokens(16, 0)
DEVICE, HOST, _ = range(len(TIERS))


def send(rank, token_ids, now):
    asked = prompt([*token_ids, 1])
    return rank.book(asked, now, (1, 0.1), rank.ages.hit_depths(asked))


def finish(rank, entry, now):
    rank.load.prefilled(entry, now)
    rank.load.release(entry, now)


def serve(rank, token_ids, now):
    finish(rank, send(rank, token_ids, now), now)
    rank.index.provisional.withdraw_prefilled()


def tally_of(rank):
    rank.ages.tallies.add_exported_to(tally := Tally())
    return tally


def read(curve, bounds=AGE_BOUNDS_S):
    """Tokens by their bucket's bound, and the sum over blocks."""
    names = dict(enumerate([*bounds, math.inf])) | {UNKNOWN_AGE: "undated"}
    return {names[bucket]: count for bucket, count in enumerate(curve.tokens) if count}, curve.total


def read_removals(removals):
    return read(removals.ages), read(removals.lifetimes), read(removals.reuses, REUSE_BOUNDS)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_store_hits_a_demotion_and_evictions_give_the_exact_ages_tokens_and_reuses(engine):
    rank = new_rank(engine)
    feed(rank, stored([1, 2, 3, 4], TEXT), now=100)
    serve(rank, TEXT[:8], now=103)
    feed(rank, stored([1, 2, 3], [], medium="CPU"), now=110)
    feed(rank, removed(4), removed(3), removed(2), now=125)
    serve(rank, TEXT, now=148)
    feed(rank, removed(3, 2, 1, medium="CPU"), now=700)
    feed(rank, removed(1), now=8000)

    tally = tally_of(rank)
    assert read(tally.hits[DEVICE]) == ({5: 8, 60: 4}, 3 + 3 + 45)
    assert read(tally.hits[HOST]) == ({60: 8}, 45 + 48)
    assert read_removals(tally.demoted[DEVICE]) == (({30: 8}, 22 + 25), ({30: 8}, 25 + 25), ({0: 4, 1: 4}, 1))
    assert read_removals(tally.dropped[DEVICE]) == (
        ({30: 4, math.inf: 4}, 25 + 7852),
        ({30: 4, math.inf: 4}, 25 + 7900),
        ({0: 4, 2: 4}, 2),
    )
    assert read_removals(tally.dropped[HOST]) == (
        ({600: 12}, 3 * 552),
        ({600: 12}, 3 * 600),
        ({1: 4, 2: 8}, 5),
    )
    assert (tally.misses[DEVICE].loaded[-1], tally.misses[DEVICE].recomputed[-1]) == (8, 4)


def test_each_generated_block_has_its_own_age_and_a_block_stored_again_starts_anew():
    rank = new_rank()
    for at in range(4):
        feed(rank, stored([at + 1], TEXT[4 * at : 4 * at + 4], at or None), now=at)
    feed(rank, removed(4, 3, 2, 1), now=4)
    assert read(tally_of(rank).dropped[DEVICE].ages) == ({1: 4, 2: 4, 5: 8}, 1 + 2 + 3 + 4)
    feed(rank, stored([1], TEXT[:4]), now=50)
    serve(rank, TEXT[:4], now=51)
    assert read(tally_of(rank).hits[DEVICE]) == ({1: 4}, 1)


def test_a_requests_own_stores_are_no_hit_but_are_one_for_a_request_that_waited_for_them():
    rank = new_rank(block_size=4)
    first, second = send(rank, TEXT, now=0), send(rank, TEXT[:8], now=1)
    feed(rank, stored([1, 2, 3, 4], TEXT), now=3)
    finish(rank, first, now=3)
    assert not tally_of(rank).hits
    finish(rank, second, now=4)
    feed(rank, removed(4, 3, 2, 1), now=13)
    assert read(tally_of(rank).hits[DEVICE]) == ({1: 8}, 0)
    assert read_removals(tally_of(rank).dropped[DEVICE]) == (
        ({10: 16}, 40),
        ({10: 16}, 40),
        ({0: 8, 1: 8}, 2),
    )


def test_a_failed_attempt_leaves_the_hit_of_a_request_that_was_sent_with_it():
    rank = new_rank()
    feed(rank, stored([1], TEXT[:4]), now=0)
    serve(rank, TEXT[:4], now=1)
    failing, served = send(rank, TEXT[:4], now=20), send(rank, TEXT[:4], now=20)
    rank.load.release(failing, now=21)
    finish(rank, served, now=21)
    feed(rank, removed(1), now=22)
    assert read_removals(tally_of(rank).dropped[DEVICE]) == (({2: 4}, 2), ({30: 4}, 22), ({2: 4}, 2))


def test_a_restart_empties_the_report_and_not_the_counters():
    rank = new_rank()
    feed(rank, stored([1, 2], TEXT[:8]), removed(2))
    serve(rank, TEXT, now=1)
    list(rank.reset(new_incarnation=True))
    rank.ages.tallies.add_seen_to(seen := Tally())
    assert (seen.requests, seen.hits, seen.dropped) == (0, {}, {})
    exported = tally_of(rank)
    assert sum(exported.hits[DEVICE].tokens) == sum(exported.dropped[DEVICE].ages.tokens) == 4


def test_the_last_token_never_hits():
    rank = new_rank()
    feed(rank, stored([1, 2, 3, 4], TEXT))
    serve(rank, TEXT[:-1], now=1)
    assert read(tally_of(rank).hits[DEVICE]) == ({1: 12}, 3)


def test_only_the_last_copy_of_a_block_is_an_eviction():
    rank = new_rank("vllm")
    feed(rank, stored([1], TEXT[:4]), now=0)
    feed(rank, stored([1], TEXT[:4]), removed(1), now=7)
    assert not tally_of(rank).dropped
    feed(rank, removed(1), now=15)
    assert read(tally_of(rank).dropped[DEVICE].lifetimes) == ({20: 4}, 15)


def test_an_offloaded_chunk_counts_as_its_blocks_and_its_time_limit_is_no_eviction():
    rank = new_rank("vllm")
    feed(rank, stored([1, 2, 3, 4], TEXT), now=0)
    feed(rank, stored([9], TEXT, block_size=16, medium="cpu"), removed(4, 3, 2, 1), now=4)
    serve(rank, TEXT, now=8)
    rank.tick(5 + UNREMOVED_TIER_TTL_S)
    serve(rank, TEXT, now=6 + UNREMOVED_TIER_TTL_S)
    tally = tally_of(rank)
    assert read(tally.demoted[DEVICE].ages) == ({5: 16}, 16)
    assert read(tally.hits[HOST]) == ({10: 16}, 32)
    assert (list(tally.dropped), list(tally.misses)) == ([], [DEVICE])


def test_a_flush_is_no_eviction_and_leaves_the_host_without_ages():
    rank = new_rank("vllm")
    feed(rank, stored([1, 2, 3, 4], TEXT), stored([1, 2], [], medium="CPU"))
    pending = send(rank, TEXT, now=1)
    feed(rank, CLEARED, now=2)
    rank.load.release(pending, now=2)
    serve(rank, TEXT, now=3)
    tally = tally_of(rank)
    assert tally.dropped == tally.demoted == tally.misses == {}
    assert {level: read(curve) for level, curve in tally.hits.items()} == {HOST: ({"undated": 8}, 0)}


def test_replayed_history_has_no_age_and_its_evictions_are_not_counted():
    rank = new_rank()
    history = payload(stored([1, 2, 3, 4], TEXT), removed(4))
    list(rank.apply(decode_batch(history, rank.dialect, rank.index.status.skipped), 1000, math.inf))
    serve(rank, TEXT[:8], now=1000)
    feed(rank, removed(3, 2, 1), now=1003)
    tally = tally_of(rank)
    assert read(tally.hits[DEVICE]) == ({"undated": 8}, 0)
    assert read_removals(tally.dropped[DEVICE]) == (({5: 8, "undated": 4}, 6), ({"undated": 12}, 0), ({}, 0))


def test_a_replayed_batch_is_timed_from_the_last_live_one_whatever_the_engines_clock_says():
    def sent_at(time):
        return msgspec.msgpack.encode([time, [], 0])

    clock = EventClock()
    assert clock.late_s(sent_at(5000.0), now=10) == math.inf
    clock.note_live(sent_at(5000.0), now=10)
    late_s = [clock.late_s(sent_at(time), now=40) for time in (5004.0, 6000.0, 4000.0, math.nan, None)]
    assert late_s == [26, 0, math.inf, math.inf, math.inf]


def test_ancestors_that_were_never_announced_hit_without_an_age():
    rank = new_rank(block_size=4)
    entry = send(rank, TEXT, now=0)
    feed(rank, stored([3, 4], TEXT[8:], parent=2), now=1)
    finish(rank, entry, now=1)
    serve(rank, TEXT, now=4)
    assert read(tally_of(rank).hits[DEVICE]) == ({5: 8, "undated": 8}, 6)


def churn(rank, capacity, documents):
    """One-block documents pass through a cache that holds so many."""
    for number in range(documents):
        oldest = [removed(number - capacity)] if number >= capacity else []
        feed(rank, *oldest, stored([number], [number] * 4), now=number)


@pytest.mark.parametrize(
    ("evicted_since", "least_factor"), [(0, 1.25), (12, 1.5), (24, 2), (80, 4), (100, None)]
)
def test_a_miss_counts_at_each_size_that_would_have_kept_it(evicted_since, least_factor):
    rank = new_rank()
    churn(rank, capacity=32, documents=300)
    serve(rank, [300 - 32 - 1 - evicted_since] * 4, now=300)
    expected = [4 * (factor >= (least_factor or math.inf)) for factor in CAPACITY_FACTORS]
    assert tally_of(rank).misses[DEVICE].recomputed == expected


def test_a_miss_counts_against_the_rank_that_evicted_it_wherever_the_request_goes():
    evictor, other = ranks = new_rank(block_size=4), new_rank(block_size=4)
    evictors = Evictors()
    for rank in ranks:
        rank.ages.share_evictions(evictors)
    feed(evictor, stored([1, 2, 3, 4], TEXT), removed(4, 3, 2, 1))
    feed(other, stored([1], TEXT[:4]))
    serve(other, TEXT, now=1)
    assert [tally_of(rank).misses[DEVICE].recomputed[-1] for rank in ranks] == [12, 0]
    list(evictor.reset(new_incarnation=True))
    assert evictors.table == {}


def test_a_rank_that_serves_any_model_leaves_nothing_behind_in_their_tables():
    rank, tables = new_rank(block_size=4), [Evictors(), Evictors()]
    for number in range(4):
        rank.ages.share_evictions(tables[number % 2])
        feed(rank, stored([number], tokens(4, number)), removed(number))
    list(rank.reset(new_incarnation=True))
    assert not any(tables)


@pytest.mark.parametrize("block_size", [4, 1])
def test_the_memory_of_evicted_content_is_bounded(block_size):
    rank, capacity, length = new_rank(block_size=block_size), 16, 32
    blocks = length // block_size
    for number in range(200):
        hashes = list(range(number * blocks, (number + 1) * blocks))
        oldest = [removed(*(each - capacity * blocks for each in hashes))] if number >= capacity else []
        feed(rank, *oldest, stored(hashes, tokens(length, number), block_size=block_size))
    runs = rank.ages.tracker.runs
    assert 4 * capacity <= len(runs.heads) == len(runs.tails) <= 4 * capacity + 2
    assert len(runs.evictors.table) == len(runs.heads) - capacity
    assert len(runs.members or ()) == (2 * len(runs.heads) if block_size == 1 else 0)


def test_a_run_that_moves_between_tiers_bit_by_bit_does_not_stay_in_pieces():
    rank, hashes, text = new_rank("sglang"), list(range(1, 65)), tokens(256, 0)
    feed(rank, stored(hashes, text), stored(hashes, [], medium="CPU"))
    feed(rank, *(event for each in hashes for event in (removed(each), removed(0, medium="STORAGE"))))
    assert len(rank.ages.tracker.runs.heads) == 64
    feed(rank, stored(hashes, text))
    assert len(rank.ages.tracker.runs.heads) == 1
