"""The runs of `ttft` in virtual time, on every profile, against other routers' rules."""

import argparse
import gc
import os
from dataclasses import dataclass, replace
from itertools import product
from statistics import fmean

from benchmarks.goodput import TRACE_SOURCE, case_of, prefill_slowness
from benchmarks.rivals import RIVALS
from benchmarks.ttft import DECODE, PREFILL, REPLY_TOKENS, SETTINGS, workload_at
from kvrouter.router.virtual.fleet import VirtualFleet
from kvrouter.router.virtual.runner import run
from kvrouter.simulator.profiles import PROFILES
from kvrouter.simulator.workloads.parameters import NO_LIMIT
from kvrouter.simulator.workloads.stage import Stage


@dataclass(frozen=True)
class ShortReplies(Stage):
    def requests(self, *arguments):
        return (replace(each, output_tokens=REPLY_TOKENS) for each in super().requests(*arguments))


def mean_ttft_s(make_policy, name, profile, seeds):
    case, setting = case_of(name).on(profile), SETTINGS[name]
    workload = workload_at(name, setting.rate / prefill_slowness(profile))
    stages = [ShortReplies(workload, setting.requests, max_concurrent_requests=NO_LIMIT)]
    fleet = VirtualFleet(prefill=PREFILL, decode=DECODE, profile=profile)
    runs = (run(make_policy(), fleet, stages, case.ttft_target_s, seed) for seed in range(seeds))
    return fmean(case.summary(outcomes).ttft_s.mean for outcomes in runs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--profiles", nargs="+", choices=PROFILES, default=list(PROFILES))
    parser.add_argument("--rivals", nargs="+", choices=RIVALS, default=list(RIVALS))
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    gc.set_threshold(200_000)
    print("Simulated mean TTFT in seconds: ours / the best rival's, and their ratio")
    for name, profile in product(options.workloads, map(PROFILES.get, options.profiles)):
        if name == "Conv" and not os.environ.get("TRACE"):
            print(f"{profile.name:10}{name:8}skipped: set TRACE to a copy of {TRACE_SOURCE}")
            continue
        ours = mean_ttft_s(lambda: "kv_aware", name, profile, options.seeds)
        theirs, best = min(
            (mean_ttft_s(RIVALS[rival], name, profile, options.seeds), rival) for rival in options.rivals
        )
        print(f"{profile.name:10}{name:8}{ours:.2f} / {theirs:.2f}, {ours / theirs:.2f}  {best}", flush=True)


if __name__ == "__main__":
    main()
