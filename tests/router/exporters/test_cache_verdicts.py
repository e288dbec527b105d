"""Verdicts and estimated gains, on the RAG workload in virtual time."""

from dataclasses import replace

import pytest

from benchmarks.cache_gain import Case
from kvrouter.events.types import Tier
from kvrouter.router.exporters.cache_verdict import Evidence, judge
from kvrouter.router.virtual.fleet import VirtualFleet
from kvrouter.simulator.workloads.fleet import DEFAULT_TIERS
from kvrouter.simulator.workloads.rag import RAGWorkload
from kvrouter.simulator.workloads.zipf import ZipfWorkload

RAG = RAGWorkload(num_documents=8, docs_per_request=3, document_size=2048, output_tokens=8, request_rate=1)
HOST = replace(DEFAULT_TIERS["CPUMemory"], capacity_gb=4)


def measure(case, requests=250):
    return case.measure(requests, seed=1)


@pytest.mark.parametrize(
    "small",
    [
        Case("one worker", RAG, VirtualFleet(unsplit=1, blocks=100)),
        Case("a split fleet", RAG, VirtualFleet(prefill=3, decode=1, blocks=36, replicas=2)),
        Case("the host", RAG, VirtualFleet(unsplit=1, blocks=30, tiers=(HOST,)), "host"),
    ],
    ids=lambda case: case.name,
)
def test_a_small_cache_evicts_before_reuse_and_one_of_twice_the_size_gains_what_was_estimated(small):
    (tier, hit_rate), (_, larger_hit_rate) = measure(small), measure(small.enlarged(2))
    [gain] = [each.extra_hit_rate for each in tier.gains if each.capacity_factor == 2]
    assert tier.hit_rate == pytest.approx(hit_rate, abs=0.01)
    assert gain > 0.1
    assert gain == pytest.approx(larger_hit_rate - hit_rate, rel=0.25)
    assert tier.verdict.code == "evicts_before_reuse"
    assert f"The {small.tier} tier" in tier.verdict.text


@pytest.mark.parametrize(
    ("workload", "blocks", "words"),
    [
        (RAG, 400, "large enough so far"),
        # The questions never recur, so even a cache that holds every system prompt must evict.
        (
            ZipfWorkload(num_system_prompts=4, system_prompt_size=4096, request_rate=1),
            120,
            "finished content",
        ),
    ],
)
def test_an_ample_cache_is_called_so_and_a_larger_one_gains_nothing(workload, blocks, words):
    ample = Case("ample", workload, VirtualFleet(unsplit=1, blocks=blocks))
    (tier, hit_rate), (_, larger_hit_rate) = measure(ample), measure(ample.enlarged(4))
    assert (tier.verdict.code, words in tier.verdict.text) == ("evicts_finished", True), tier.verdict.text
    assert max(tier.gains[-1].extra_hit_rate, larger_hit_rate - hit_rate) < 0.01


@pytest.mark.parametrize(("requests", "code"), [(10, "too_little_data"), (60, "rarely_reused")])
def test_documents_that_never_recur(requests, code):
    case = Case("unique", replace(RAG, num_documents=100_000), VirtualFleet(unsplit=1, blocks=100))
    assert measure(case, requests)[0].verdict.code == code


def evidence(tier=Tier.DEVICE, loss=0.2, hits=(0, 10, 0), evictions=(0, 0, 10), evicted=100, hit_rate=0.6):
    return Evidence(tier, 100, [*hits], [*evictions], 100, evicted, 0.9, hit_rate, hit_rate, [loss] * 5, 0)


def test_a_small_loss_counts_only_where_hits_still_come_at_the_age_of_evictions():
    codes = [judge(evidence(loss=0.02, hits=hits), []).code for hits in [(0, 10, 0), (0, 5, 5)]]
    assert codes == ["evicts_finished", "evicts_before_reuse"]


def test_a_tier_that_has_evicted_nothing_is_large_enough_only_if_it_is_being_hit():
    idle = [evidence(loss=0, evictions=[0], evicted=0, hit_rate=rate) for rate in (0.8, 0.05)]
    assert [judge(each, []).code for each in idle] == ["evicts_finished", "too_little_data"]


@pytest.mark.parametrize(
    ("engine", "tier", "flags"),
    [
        ("sglang", "device", ["--max-running-requests"]),
        ("sglang", "host", ["--hicache-size", "--hicache-write-policy"]),
        ("vllm", "device", ["--max-num-seqs"]),
        ("vllm", "host", ["--kv-offloading-size"]),
    ],
)
@pytest.mark.parametrize("loss", [0, 0.2])
def test_a_verdict_names_the_tier_and_the_settings_of_its_own_engine(engine, tier, flags, loss):
    verdict = judge(evidence(Tier(tier), loss), [engine])
    assert [word for word in [tier, *flags] if word not in verdict.text] == []
    assert list(verdict.settings) == [engine]
