"""Lower tiers in virtual time."""

from dataclasses import replace

import pytest

from kvrouter.router.virtual.fleet import VirtualFleet
from kvrouter.router.virtual.runner import run
from kvrouter.simulator.config import EngineConfig
from kvrouter.simulator.loadgen.summary import summarize
from kvrouter.simulator.workloads.fleet import DEFAULT_TIERS
from kvrouter.simulator.workloads.stage import Stage
from kvrouter.simulator.workloads.zipf import ZipfWorkload
from tests.router.virtual.test_virtual_time import lean_times, small_rag, stepped_times


def test_the_lean_engine_loads_as_the_simulator_does():
    config = EngineConfig(block_size=64, num_blocks=120, host_blocks=150, storage_blocks=400)
    workload = ZipfWorkload(num_system_prompts=8, system_prompt_size=2500, max_output_tokens=100)
    requests = list(Stage(workload, total_requests=25).requests(seed=1))
    expected, totals = stepped_times(config, requests)
    assert min(totals.host_tokens, totals.storage_tokens) > 0
    assert lean_times(config, requests) == pytest.approx(expected)


@pytest.mark.parametrize("shape", [{"unsplit": 2}, {"prefill": 2, "decode": 1}])
def test_each_further_tier_adds_hits_and_saves_time(shape):
    tiers = (replace(DEFAULT_TIERS["CPUMemory"], capacity_gb=3), DEFAULT_TIERS["DistributedFS"])
    fleets = [VirtualFleet(blocks=20, tiers=tiers[:count], **shape) for count in range(3)]
    runs = [run("kv_aware", fleet, small_rag(60, cap=1), 5, seed=1) for fleet in fleets]
    hits = [summarize(each, 5).hit_rate_by_tier for each in runs]
    assert [[tier for tier, rate in each.items() if rate] for each in hits] == [
        ["device"],
        ["device", "host"],
        ["device", "host", "storage"],
    ]
    device, host, storage = (sum(outcome.ttft_s for outcome in each) for each in runs)
    assert device > host > storage
