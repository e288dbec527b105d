"""Goodput in virtual time, against other routers' rules. docs/performance.md has the method."""

import argparse
import gc
import os
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice, product

from benchmarks.figures import spread
from benchmarks.rivals import RIVALS
from kvrouter.router.virtual.fleet import VirtualFleet
from kvrouter.router.virtual.runner import run
from kvrouter.simulator.loadgen.summary import GAP_TARGET_S, WARM_UP_SHARE, summarize
from kvrouter.simulator.profiles import DEFAULT_PROFILE, PROFILES
from kvrouter.simulator.workloads.parameters import NO_LIMIT, WorkloadError
from kvrouter.simulator.workloads.rag import RAGWorkload
from kvrouter.simulator.workloads.stage import Stage
from kvrouter.simulator.workloads.trace import TraceWorkload
from kvrouter.simulator.workloads.workload import Workload
from kvrouter.simulator.workloads.zipf import ZipfWorkload

FLEETS = {"pd": VirtualFleet(prefill=8, decode=8), "unsplit": VirtualFleet(unsplit=8)}
SMALL_FLEETS = {"pd": VirtualFleet(prefill=4, decode=4), "unsplit": VirtualFleet(unsplit=4)}
AIMS = {"pd": 1.15, "unsplit": 1.0, "shed": 0.85}
WORKLOADS = ("Conv", "RAG-10", "RAG-20", "Zipf")
SMALL_WORKLOADS = ("Conv-small", "RAG-small", "Zipf-small")
"""These run on SMALL_FLEETS, in about a fifth of the time."""
IN_TARGET_SHARE = 0.9
P99_TARGETS = 6
OVERLOAD = 1.5
RATE_STEP = 1.01
TRACE_SOURCE = "FAST25-release/traces/conversation_trace.jsonl in https://github.com/kvcache-ai/Mooncake"


@dataclass(frozen=True)
class Case:
    workload: Workload
    requests: int
    ttft_target_s: float
    first_rate: float = 1.0
    """Where the search for the rivals' goodput begins, on a split fleet."""
    first_ratios: tuple[float, float] = (1.0, 1.0)
    """The first guess at our goodput over theirs, split and unsplit. A good guess only saves runs."""
    warm_up_rate: float | None = None
    """If given, the warm-up is a stage of its own that climbs to this rate, whatever rate is measured."""
    gap_target_s: float = GAP_TARGET_S

    def on(self, profile):
        """With the targets and the first rates scaled by the profile's speed."""
        slowness = prefill_slowness(profile)
        return replace(
            self,
            ttft_target_s=self.ttft_target_s * slowness,
            gap_target_s=self.gap_target_s * profile.decode_step_s / DEFAULT_PROFILE.decode_step_s,
            first_rate=self.first_rate / slowness,
            warm_up_rate=self.warm_up_rate and self.warm_up_rate / slowness,
        )

    def summary(self, outcomes):
        return summarize(outcomes, self.ttft_target_s, gap_target_s=self.gap_target_s)

    @property
    def warm_up_requests(self):
        return int(self.requests * WARM_UP_SHARE)

    def stages(self, rate):
        def stage(requests, **parameters):
            return Stage(replace(self.workload, **parameters), requests, max_concurrent_requests=NO_LIMIT)

        if self.warm_up_rate is None:
            return [stage(self.requests, request_rate=rate)]
        first = self.warm_up_requests
        return [
            stage(first, request_rate=self.warm_up_rate, ramp_requests=first),
            stage(self.requests - first, request_rate=rate),
        ]


def prefill_slowness(profile):
    return profile.prefill_seconds(16_384) / DEFAULT_PROFILE.prefill_seconds(16_384)


@cache
def case_of(name):
    if name == "Conv-small":
        return replace(case_of("Conv"), requests=1800, first_rate=2.8)
    if name == "Conv":
        trace = TraceWorkload(trace=os.environ["TRACE"])
        return Case(trace, trace.length, 5, 6.6, (1.15, 1.02))
    return {
        "RAG-10": Case(RAGWorkload(arrivals="poisson"), 3000, 15, 10, (3, 1.25), warm_up_rate=6),
        "RAG-20": Case(RAGWorkload(arrivals="poisson", num_documents=20), 1500, 15, 1.1, (1.15, 1.65)),
        "Zipf": Case(ZipfWorkload(arrivals="poisson", ramp_requests=1200), 6000, 1, 44, (1.38, 1.1)),
        "RAG-small": Case(RAGWorkload(arrivals="poisson", num_documents=14), 500, 15, 0.62, (1.2, 1.3)),
        "Zipf-small": Case(
            ZipfWorkload(arrivals="poisson", num_system_prompts=500, ramp_requests=400),
            2000,
            1,
            19,
            (1.2, 1.05),
        ),
    }[name]


class _TooManyMissesError(Exception):
    """The run cannot reach IN_TARGET_SHARE any more."""


def sustains(policy, fleet, case, rate, seed):
    stages, target_s = case.stages(rate), case.ttft_target_s
    warm_until_s = max(each.arrival_s for each in islice(stages[0].requests(seed), case.warm_up_requests))
    misses = 0

    def give_up_early(outcome):
        nonlocal misses
        is_measured = outcome.stage == len(stages) - 1 and outcome.arrival_s > warm_until_s
        misses += is_measured and not outcome.meets(target_s, case.gap_target_s)
        if misses > (1 - IN_TARGET_SHARE) * (case.requests - case.warm_up_requests) + 1:
            raise _TooManyMissesError

    try:
        summary = case.summary(run(policy, fleet, stages, target_s, seed, on_progress=give_up_early))
    except _TooManyMissesError:
        return False
    finally:
        gc.collect()
    return summary.in_target >= IN_TARGET_SHARE and summary.ttft_s.p99 < P99_TARGETS * target_s


def highest_rate(is_sustained: Callable[[float], bool], start: float, least: float) -> float:
    """To within RATE_STEP, by doubling steps from `start` and then bisection. 0 if `least` fails."""
    low = high = None
    steps, stride = 0, 4
    while low is None or high is None or high - low > 1:
        if is_sustained(start * RATE_STEP**steps):
            low = steps
        elif start * RATE_STEP**steps <= least:
            return 0.0
        else:
            high = steps
        if low is None or high is None:
            steps, stride = steps + (stride if high is None else -stride), stride * 2
        else:
            steps = (low + high) // 2
    return start * RATE_STEP**low


def goodput(make_policy, fleet, case, seed, start, least=None):
    def is_sustained(rate):
        return sustains(make_policy(), fleet, case, rate, seed)

    return highest_rate(is_sustained, start, least or case.first_rate / 50)


def best_rival(fleet, case, seed, start, leader):
    """Only the leader is searched in full. Each other rival must first sustain a step above the best rate."""
    best = goodput(RIVALS[leader], fleet, case, seed, start)
    for name in [name for name in RIVALS if name != leader]:
        above = best * RATE_STEP
        rate = goodput(RIVALS[name], fleet, case, seed, above or start, least=above)
        if rate > best:
            best, leader = rate, name
    return best, leader


def compare(fleet, case, seeds):
    """For each seed: our goodput, the best rival's, and its name. The first seed guides the rest."""
    rows = []
    for seed in seeds:
        ours, theirs, leader = rows[0] if rows else (0, 0, "Min TTFT")
        start = theirs or case.first_rate * (0.55 if fleet.unsplit else 1)
        theirs, leader = best_rival(fleet, case, seed, start, leader)
        start = ours or case.first_ratios[bool(fleet.unsplit)] * (theirs or start)
        ours = goodput(lambda: "kv_aware", fleet, case, seed, start)
        rows.append((ours, theirs, leader))
    return rows


def overloaded(fleet, case, seed, capacity):
    """Requests in target per second at OVERLOAD times the capacity with shedding, and their peak."""

    def served(load, shed=True):
        outcomes = run("kv_aware", fleet, case.stages(load * capacity), case.ttft_target_s, seed, shed)
        return case.summary(outcomes).goodput

    shedding = [served(load) for load in ((1 + OVERLOAD) / 2, OVERLOAD)]
    return shedding[-1], max(served(1, shed=False), *shedding)


def ratios(rows, aim):
    values = [row[0] / row[1] if row[1] else float("inf") for row in rows]
    return f"ratio {spread(values)}, aim {aim}: {'met' if statistics.median(values) >= aim else 'MISSED'}"


def setting_of(name, shape, profile):
    fleets = SMALL_FLEETS if name in SMALL_WORKLOADS else FLEETS
    return replace(fleets[shape], profile=profile), case_of(name).on(profile)


def report(name, shape, profile, seeds):
    fleet, case = setting_of(name, shape, profile)
    label = f"{profile.name:10}{name:11}"
    rows = compare(fleet, case, seeds)
    ours, theirs, leaders = zip(*rows, strict=True)
    rival = f"{' or '.join(dict.fromkeys(leaders))} {spread(theirs)}"
    print(f"{label}{shape:8} ours {spread(ours)}, {rival}; {ratios(rows, AIMS[shape])}", flush=True)
    if shape == "pd":
        rows = [overloaded(fleet, case, seed, capacity) for seed, capacity in zip(seeds, ours, strict=True)]
        shedding, peak = map(spread, zip(*rows, strict=True))
        figures = f"at {OVERLOAD}x {shedding}, peak {peak}"
        print(f"{label}{'shed':8} {figures}; {ratios(rows, AIMS['shed'])}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS + SMALL_WORKLOADS, default=WORKLOADS)
    parser.add_argument("--fleets", nargs="+", choices=FLEETS, default=list(FLEETS))
    parser.add_argument("--profiles", nargs="+", choices=PROFILES, default=[DEFAULT_PROFILE.name])
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    options = parser.parse_args()
    gc.set_threshold(200_000)
    print(f"Simulated goodput in requests per second: median (range) of {len(options.seeds)} seeds")
    for name in options.workloads:
        if name.startswith("Conv") and not os.environ.get("TRACE"):
            print(f"{name} skipped: set TRACE to a copy of {TRACE_SOURCE}", flush=True)
            continue
        try:
            for profile, shape in product(options.profiles, options.fleets):
                report(name, shape, PROFILES[profile], options.seeds)
        except WorkloadError as error:
            parser.error(str(error))


if __name__ == "__main__":
    main()
