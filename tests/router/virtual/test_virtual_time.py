"""The virtual-time run, and that its faster engine behaves as the simulator's scheduler does."""

from random import Random

import pytest

from kvrouter.router.virtual.clock import VirtualClock
from kvrouter.router.virtual.engine import VirtualEngine
from kvrouter.router.virtual.fleet import VirtualFleet
from kvrouter.router.virtual.legs import PackedPrompt, VirtualLeg, prompt_of
from kvrouter.router.virtual.runner import run
from kvrouter.simulator.config import EngineConfig
from kvrouter.simulator.core.prompt import Prompt
from kvrouter.simulator.core.scheduler import Scheduler
from kvrouter.simulator.core.sequence import Sequence
from kvrouter.simulator.loadgen.summary import summarize
from kvrouter.simulator.profiles import PROFILES
from kvrouter.simulator.workloads.rag import RAGWorkload
from kvrouter.simulator.workloads.stage import Stage
from kvrouter.simulator.workloads.zipf import ZipfWorkload


def lean_times(config, requests):
    clock, times = VirtualClock(), {}
    engine = VirtualEngine(config, clock, Random(0), lambda changes: None)

    def note(leg, tokens):
        times.setdefault(leg, [leg.cached_tokens, clock.now, None])[2] = clock.now

    legs = []
    for request in requests:
        text = PackedPrompt.of(prompt_of(request), request.output_tokens, config.block_size)
        legs.append(VirtualLeg(text, request.output_tokens, note))
        clock.at(request.arrival_s, engine.add, legs[-1])
    clock.run()
    return [each for leg in legs for each in times[leg]]


def stepped_times(config, requests):
    scheduler, now, times = Scheduler(config, lambda sequence: 7, Random(0)), 0.0, {}
    sequences = [Sequence(Prompt(list(each.tokens())), each.output_tokens) for each in requests]
    due = [(each.arrival_s, sequence) for each, sequence in zip(requests, sequences, strict=True)]
    while due or scheduler.running or scheduler.waiting:
        while due and due[0][0] <= now:
            scheduler.add(due.pop(0)[1])
        step = scheduler.plan()
        now = now + step.seconds if step.work else due[0][0]
        for sequence in scheduler.complete(step):
            times.setdefault(sequence, [sequence.cached_tokens, now, None])[2] = now
    return [each for sequence in sequences for each in times[sequence]], scheduler.totals


@pytest.mark.parametrize(
    ("profile", "blocks", "is_cramped"),
    [("dense-32b", 800, False), ("dense-32b", 75, True), ("large-moe", 800, False)],
)
def test_the_lean_engine_gives_the_simulators_hits_and_times(profile, blocks, is_cramped):
    config = EngineConfig(block_size=64, num_blocks=blocks, profile=PROFILES[profile])
    workload = ZipfWorkload(
        request_rate=1.5,
        arrivals="poisson",
        num_system_prompts=8,
        system_prompt_size=2500,
        max_output_tokens=200,
    )
    requests = list(Stage(workload, total_requests=40).requests(seed=1))
    expected, totals = stepped_times(config, requests)
    assert totals.hit_tokens > 0
    assert (totals.preemptions > 0) == is_cramped
    assert lean_times(config, requests) == pytest.approx(expected)


def small_rag(requests=120, rate=6.0, cap=-1):
    workload = RAGWorkload(request_rate=rate, arrivals="poisson", document_size=2048, docs_per_request=2)
    return [Stage(workload, total_requests=requests, max_concurrent_requests=cap)]


@pytest.mark.parametrize(
    "shape", [{"prefill": 3, "decode": 2}, {"unsplit": 3}, {"prefill": 3, "decode": 2, "replicas": 2}]
)
def test_a_run_is_seeded_and_following_the_cache_pays(shape):
    fleet, ended = VirtualFleet(blocks=120, **shape), []
    ours = run("kv_aware", fleet, small_rag(), 5, seed=1, on_progress=ended.append)
    assert ours == run("kv_aware", fleet, small_rag(), 5, seed=1)
    assert [each.output_tokens for each in ended if each.completed] == [128] * 120
    blind = run("round_robin", fleet, small_rag(), 5, seed=1)
    assert summarize(ours, 5).hit_rate > summarize(blind, 5).hit_rate + 0.05


def test_a_lone_request_takes_its_prefill_transfer_and_hops():
    [outcome] = run("kv_aware", VirtualFleet(1, 1, time_scale=2), small_rag(requests=1), 5, seed=0)
    prefill_s = 0.010 + 5120 * (60e-6 + 2.1e-9 * 2560)
    assert outcome.prefill_s == pytest.approx(2 * prefill_s)
    assert outcome.ttft_s == pytest.approx(2 * (prefill_s + 0.005 + 5120 * 5e-6 + 0.018), rel=0.1)
    assert outcome.token_gap_s == pytest.approx(2 * (0.010 + 60e-6 + 26e-9 * 5184), rel=0.001)


def test_arrivals_wait_at_the_concurrency_cap():
    outcomes = run("kv_aware", VirtualFleet(unsplit=2), small_rag(requests=10, rate=100, cap=1), 5, seed=0)
    assert [each.sent_s for each in outcomes[1:]] == [each.end_s for each in outcomes[:-1]]


def test_a_request_that_no_worker_could_hold_fails_and_the_run_ends():
    outcomes = run("kv_aware", VirtualFleet(unsplit=1, blocks=8), small_rag(requests=3), 5, seed=0)
    assert [each.status for each in outcomes] == [400] * 3


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ({}, "needs"),
        ({"prefill": 1, "unsplit": 1}, "decode"),
        ({"unsplit": 1, "time_scale": 0}, "time_scale"),
    ],
)
def test_an_impossible_fleet_is_refused(shape, cause):
    with pytest.raises(ValueError, match=cause):
        VirtualFleet(**shape)
