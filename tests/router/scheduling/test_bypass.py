"""When a decode rank serves a request alone. Times are the cost model's prior."""

import pytest

from kvrouter.events.types import BlockStored
from kvrouter.router.scheduling.scheduler import Scheduler
from tests.router.scheduling.test_dispatcher import shape_of, text
from tests.router.scheduling.test_prefill_cost import pool_of


class Fleet:
    def __init__(self, decode=1):
        self.pool = pool_of("prefill", *["decode"] * decode)
        self.prefill, self.decode = self.pool.prefill[0], self.pool.standalone[-1]

    def cache(self, rank, tokens):
        event = BlockStored(list(range(tokens // 16)), None, text(tokens, "asked"), 16)
        list(rank.state.apply([event], 0))

    def decode_replies(self, replies, tokens):
        for seed in range(replies):
            self.decode.state.book(shape_of(tokens, seed).prompts["vllm"], 0)

    def prefiller_of(self, tokens):
        scheduler = Scheduler("kv_aware", 5, bypass=True)
        return scheduler.book(shape_of(tokens, "asked"), self.pool, 0).prefill.rank


@pytest.mark.parametrize("decode", [1, 3])
def test_the_decode_rank_that_holds_the_conversation_serves_its_next_turn(decode):
    fleet = Fleet(decode)
    fleet.cache(fleet.decode, 16_000)
    assert fleet.prefiller_of(17_000) is fleet.decode


def test_a_turn_that_is_as_cheap_to_split_does_not_stall_other_streams():
    fleet = Fleet()
    for rank in (fleet.prefill, fleet.decode):
        fleet.cache(rank, 16_000)
    fleet.decode_replies(4, 100)
    assert fleet.prefiller_of(17_000) is fleet.prefill


@pytest.mark.parametrize(("context_tokens", "is_alone"), [(100, True), (60_000, False)])
def test_a_stall_costs_more_on_a_rank_whose_steps_are_already_slow(context_tokens, is_alone):
    fleet = Fleet()
    fleet.cache(fleet.decode, 16_000)
    fleet.decode_replies(6, context_tokens)
    assert (fleet.prefiller_of(17_000) is fleet.decode) == is_alone


@pytest.mark.parametrize(("backlog_s", "is_alone"), [(0, False), (3, False), (6, True)])
def test_a_new_prompt_is_split_unless_it_would_be_late(backlog_s, is_alone):
    fleet = Fleet()
    fleet.prefill.state.load.backlog.add(50_000, backlog_s, 0, is_ours=True)
    assert (fleet.prefiller_of(4000) is fleet.decode) == is_alone
