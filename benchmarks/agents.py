"""Agents in a closed loop, in virtual time, against other routers' rules."""

import argparse
import gc
import time
from dataclasses import dataclass, replace
from itertools import product

from benchmarks.agent_rivals import RIVALS, rivals_for, run_rival
from kvrouter.router.virtual.fleet import VirtualFleet
from kvrouter.router.virtual.runner import run
from kvrouter.simulator.loadgen.agent_summary import summarize_agents
from kvrouter.simulator.loadgen.summary import WARM_UP_SHARE
from kvrouter.simulator.profiles import DEFAULT_PROFILE, PROFILES
from kvrouter.simulator.workloads.agents import AgentWorkload
from kvrouter.simulator.workloads.parameters import WorkloadError
from kvrouter.simulator.workloads.stage import Stage

OURS = "ours"
FLEETS = {"unsplit": VirtualFleet(unsplit=4), "split": VirtualFleet(prefill=2, decode=2)}
DURATION_S = 4500.0
TTFT_TARGET_S = 5.0
HEADINGS = "turns/s  tokens/s  hits  turn, s  worst wait, s  least served  chat in target  failed"


@dataclass(frozen=True)
class Trial:
    workload: AgentWorkload
    fleet: VirtualFleet
    duration_s: float = DURATION_S
    seed: int = 1

    def with_agents(self, agents):
        return replace(self, workload=replace(self.workload, agents=agents))

    def outcomes(self, contender):
        stages = [Stage(self.workload, time_duration_sec=self.duration_s)]
        if contender == OURS:
            return run("kv_aware", self.fleet, stages, TTFT_TARGET_S, self.seed)
        return run_rival(contender, self.fleet, stages, TTFT_TARGET_S, self.seed)

    def measure(self, contender):
        outcomes = self.outcomes(contender)
        gc.collect()
        return summarize_agents(outcomes, TTFT_TARGET_S, WARM_UP_SHARE, self.duration_s)


def figures(summary):
    """A row under HEADINGS."""
    chat = "-" if summary.chat_in_target is None else f"{summary.chat_in_target:.0%}"
    return (
        f"{summary.turns_per_s:7.3f}{summary.output_tokens_per_s:10.0f}{summary.hit_rate or 0:6.0%}"
        f"{summary.mean_turn_s or 0:9.1f}{summary.worst_wait_s:15.0f}{summary.least_served or 0:14.2f}"
        f"{chat:>16}{summary.failed:8}"
    )


def add_workload_flags(parser):
    parser.add_argument("--trace", default="", help="without one, the conversations are generated")
    parser.add_argument("--conversations", choices=("all", "even", "odd"), default="even")
    parser.add_argument("--chat-rate", type=float, default=0.0, help="chat requests a second; 0.3 is light")


def workload_of(parser, options, **more):
    try:
        return AgentWorkload(
            trace=options.trace, conversations=options.conversations, chat_rate=options.chat_rate, **more
        )
    except WorkloadError as error:
        parser.error(str(error))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_workload_flags(parser)
    parser.add_argument("--profiles", nargs="+", choices=PROFILES, default=[DEFAULT_PROFILE.name])
    parser.add_argument("--fleets", nargs="+", choices=FLEETS, default=["unsplit"])
    parser.add_argument("--agents", nargs="+", type=int, default=[32, 48, 80])
    parser.add_argument("--contenders", nargs="+", choices=[OURS, "rivals", *RIVALS], default=[OURS])
    parser.add_argument("--duration", type=float, default=DURATION_S, help="the first fifth is warm-up")
    parser.add_argument("--replicas", type=int, default=1)
    parser.add_argument("--hints", action="store_true", help="agents send their conversations' ids")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1])
    options = parser.parse_args()
    workload = workload_of(parser, options)
    contenders = [name for each in options.contenders for name in (RIVALS if each == "rivals" else [each])]
    gc.set_threshold(200_000)
    print(f"{'Simulated':57}{HEADINGS}  CPU, s")
    for profile, shape, agents, contender, seed in product(
        options.profiles, options.fleets, options.agents, contenders, options.seeds
    ):
        fleet = replace(
            FLEETS[shape], profile=PROFILES[profile], replicas=options.replicas, session_hints=options.hints
        )
        if contender != OURS and contender not in rivals_for(fleet):
            continue
        began = time.process_time()
        summary = Trial(workload, fleet, options.duration, seed).with_agents(agents).measure(contender)
        row = f"{profile:10}{shape:8}{agents:4} agents  {contender:26}{figures(summary)}"
        print(f"{row}{time.process_time() - began:8.1f}", flush=True)


if __name__ == "__main__":
    main()
