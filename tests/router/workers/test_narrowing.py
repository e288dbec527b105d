"""A pool that is narrowed for a retry."""

import random

from kvrouter.router.workers.model_pool import _build_pool
from tests.router.scheduling.test_prefill_cost import pool_of


def test_narrowing_gives_the_pool_that_would_be_built_without_those_workers():
    chance = random.Random(0)
    for _ in range(200):
        pool = pool_of(*chance.choices(["prefill", "decode", "worker"], [2, 2, 1], k=5), "decode")
        gone = chance.sample(pool.members, chance.randrange(7))
        avoided = [chance.choice([worker, worker.ranks[0]]) for worker in gone]
        assert pool.without(avoided) == _build_pool(pool.model, pool.members, avoided)


def test_a_list_that_loses_no_rank_is_shared_with_the_narrowed_pool():
    pool = pool_of("prefill", "prefill", "decode")
    first, second = (pool.without([worker]) for worker in pool.members[:2])
    assert first.standalone is second.standalone
    assert [rank in first.prefill for rank in pool.prefill] == [False, True]
