"""The synchronous core, run in virtual time."""

from collections import Counter
from dataclasses import replace
from random import Random

import pytest

from kvrouter.simulator.config import EngineConfig
from kvrouter.simulator.core.changes import Inactive, Removed, Stored, short_hash
from kvrouter.simulator.core.prompt import Prompt
from kvrouter.simulator.core.scheduler import Scheduler
from kvrouter.simulator.core.sequence import Sequence
from kvrouter.simulator.profiles import DEFAULT_PROFILE, PROFILES
from tests.simulator.clients import ids


def scheduler_with(**settings):
    return Scheduler(EngineConfig(**settings), lambda sequence: sequence.checksum % 3, Random(0))


def submit(scheduler, tokens, max_tokens=1):
    sequence = Sequence(Prompt(tokens), max_tokens)
    scheduler.add(sequence)
    return sequence


def run_step(scheduler):
    step = scheduler.plan()
    scheduler.complete(step)
    return step


def drain(scheduler):
    steps = []
    while (step := run_step(scheduler)).work:
        steps.append(step)
    return steps


def test_steps_take_the_modelled_time():
    scheduler = scheduler_with()
    submit(scheduler, ids(10000), max_tokens=2)
    first, second, decode = drain(scheduler)
    assert first.seconds == pytest.approx(0.010 + 8192 * 60e-6 + 2.1e-9 * 8192 * 4096, rel=0.1)
    assert second.seconds == pytest.approx(0.010 + 1808 * 60e-6 + 2.1e-9 * 1808 * (8192 + 904), rel=0.1)
    assert decode.seconds == pytest.approx(0.010 + 60e-6 + 26e-9 * 10000)
    assert DEFAULT_PROFILE.transfer_seconds(1000) == pytest.approx(0.010)


def test_another_profile_has_its_own_fixed_steps_and_terms():
    scheduler = scheduler_with(profile=replace(PROFILES["h200-8b"], prefill_variation=0))
    submit(scheduler, ids(8000), max_tokens=2)
    prefill, decode = drain(scheduler)
    assert prefill.seconds == pytest.approx(18.6e-3 + 14.1e-6 * 8000 + 0.98e-9 * 8000**2 / 2)
    assert decode.seconds == pytest.approx(4.45e-3 + 22e-6 + 31.6e-9 * 8000)


def test_prefill_chunks_shrink_beside_decoding():
    scheduler = scheduler_with()
    submit(scheduler, ids(10), max_tokens=3)
    run_step(scheduler)
    submit(scheduler, ids(13000, 5000))
    chunks = [[tokens for _, tokens in step.work] for step in drain(scheduler)]
    assert chunks == [[1, 2048], [1, 2048], [8192], [712]]


def test_requests_beyond_max_running_wait():
    scheduler = scheduler_with(max_running=2)
    for first in (1000, 2000, 3000):
        submit(scheduler, ids(20, first), max_tokens=5)
    run_step(scheduler)
    assert (scheduler.running, scheduler.waiting) == (2, 1)


def test_a_shared_prefix_is_held_once_and_goes_inactive_with_its_last_user():
    scheduler = scheduler_with(block_inactive=True)
    first, second = (submit(scheduler, [*ids(32), last], max_tokens=5) for last in (1, 2))
    run_step(scheduler)
    [stored] = scheduler.pool.take_changes()
    assert scheduler.pool.active_blocks == 4
    scheduler.remove(first)
    assert (scheduler.pool.active_blocks, scheduler.pool.take_changes()) == (3, [])
    scheduler.remove(second)
    assert scheduler.pool.take_changes() == [Inactive(stored.digests[::-1])]
    assert (scheduler.pool.active_blocks, len(scheduler.pool.cached_hashes)) == (0, 2)


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_preemption_delays_the_newest_request_without_changing_its_output(kind):
    outputs = []
    for num_blocks in (6, 100):
        scheduler = scheduler_with(kind=kind, num_blocks=num_blocks)
        sequences = [submit(scheduler, ids(20, first), max_tokens=50) for first in (1000, 2000)]
        drain(scheduler)
        assert bool(scheduler.totals.preemptions) == (num_blocks == 6)
        outputs.append([sequence.tokens for sequence in sequences])
    assert outputs[0] == outputs[1]


def follow(copies, changes):
    for change in changes:
        if isinstance(change, Stored):
            assert change.parent is None or copies[change.parent]
            copies.update(change.digests)
        elif isinstance(change, Removed):
            copies.subtract(change.digests)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("kind", "block_size"), [("vllm", 4), ("sglang", 4), ("sglang", 1)])
def test_events_and_counts_describe_the_pool_under_churn(kind, block_size, seed):
    random, copies, live = Random(seed), Counter(), []
    scheduler = scheduler_with(kind=kind, block_size=block_size, num_blocks=120 // block_size)
    for _ in range(800):
        if random.random() < 0.25:
            stem = ids(random.randint(1, 30), 1000 * random.randint(1, 4))
            live.append(submit(scheduler, stem + ids(random.randint(0, 9), 7), random.randint(1, 20)))
        if live and random.random() < 0.05:
            scheduler.remove(live.pop(random.randrange(len(live))))
        run_step(scheduler)
        live = [sequence for sequence in live if not sequence.finished]
        follow(copies, scheduler.pool.take_changes())
        assert min(copies.values(), default=0) >= 0
        assert kind == "vllm" or max(copies.values(), default=0) <= 1
        assert {short_hash(digest) for digest in +copies} == scheduler.pool.cached_hashes
        assert scheduler.pool.active_blocks == len({block for each in live for block in each.blocks})
        copies = +copies
    drain(scheduler)
    assert all(sequence.finished for sequence in live)
    assert scheduler.pool.active_blocks == 0
