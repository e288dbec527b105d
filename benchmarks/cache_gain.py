"""The gains that /admin/cache estimates, against larger caches: python -m benchmarks.cache_gain"""

import argparse
from dataclasses import dataclass, replace
from statistics import mean

from kvrouter.router.exporters.cache_report import CacheReport, fill_report
from kvrouter.router.virtual.fleet import VirtualFleet
from kvrouter.router.virtual.runner import run
from kvrouter.simulator.workloads.fleet import DEFAULT_TIERS
from kvrouter.simulator.workloads.rag import RAGWorkload
from kvrouter.simulator.workloads.stage import Stage
from kvrouter.simulator.workloads.zipf import ZipfWorkload

_TTFT_TARGET_S = 15
_HOST = replace(DEFAULT_TIERS["CPUMemory"], capacity_gb=64)


@dataclass(frozen=True)
class Case:
    name: str
    workload: RAGWorkload | ZipfWorkload
    fleet: VirtualFleet
    tier: str = "device"

    def enlarged(self, factor):
        fleet = self.fleet
        if self.tier == "device":
            return replace(self, fleet=replace(fleet, blocks=round(fleet.blocks * factor)))
        tiers = tuple(replace(tier, capacity_gb=tier.capacity_gb * factor) for tier in fleet.tiers)
        return replace(self, fleet=replace(fleet, tiers=tiers))

    def measure(self, requests, seed):
        """The router's report on the tier, and the tier's hit rate by the engines' own count."""
        report, stages = CacheReport(), [Stage(self.workload, total_requests=requests)]

        def look(workers):
            list(fill_report(report, workers))

        outcomes = run("kv_aware", self.fleet, stages, _TTFT_TARGET_S, seed, on_end=look)
        hits = sum(outcome.cached_by_tier[self.tier] for outcome in outcomes)
        [tier] = [each for each in report.tiers if each.tier == self.tier]
        return tier, hits / sum(outcome.prompt_tokens for outcome in outcomes)


CASES = [
    Case("RAG, 1 worker", RAGWorkload(request_rate=0.05), VirtualFleet(unsplit=1)),
    Case("RAG, 1 ample worker", RAGWorkload(request_rate=0.05), VirtualFleet(unsplit=1, blocks=10_240)),
    Case("RAG, 4 + 4 workers", RAGWorkload(request_rate=0.25), VirtualFleet(prefill=4, decode=4, blocks=512)),
    Case(
        "RAG, the hosts of 2 workers",
        RAGWorkload(request_rate=0.1),
        VirtualFleet(unsplit=2, blocks=384, tiers=(_HOST,)),
        "host",
    ),
    Case(
        "Zipf, 8 workers, 2 replicas",
        ZipfWorkload(request_rate=4, num_system_prompts=1000),
        VirtualFleet(unsplit=8, blocks=256, replicas=2),
    ),
]


def row(case, requests, seeds):
    tiers, rates = zip(*(case.measure(requests, seed) for seed in seeds), strict=True)
    cells = [case.name, ", ".join(sorted({f"`{tier.verdict.code}`" for tier in tiers}))]
    cells.append(f"{mean(tier.hit_rate for tier in tiers):.1%} / {mean(rates):.1%}")
    for factor in (1.5, 2, 4):
        estimates = [
            gain.extra_hit_rate for tier in tiers for gain in tier.gains if gain.capacity_factor == factor
        ]
        larger = mean(case.enlarged(factor).measure(requests, seed)[1] for seed in seeds)
        cells.append(f"{100 * mean(estimates):.1f} / {100 * (larger - mean(rates)):.1f}")
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    if min(options.requests, options.seeds) < 1:
        parser.error("--requests and --seeds must be positive")
    print("Each pair is the router's figure, and then the engines'. Gains are in points of hit rate.\n")
    print("| Case | Verdict | Hit rate | Gain at 1.5 times | At 2 | At 4 |\n|---|---|---|---|---|---|")
    for each in CASES:
        print(row(each, options.requests, range(1, options.seeds + 1)), flush=True)
