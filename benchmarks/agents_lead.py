"""Our lead on agent traffic in virtual time, on every profile. docs/performance.md has the method."""

import argparse
import gc
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import fmean

import msgspec

from benchmarks.agent_rivals import RIVALS, rivals_for
from benchmarks.agents import FLEETS, OURS, Trial, add_workload_flags, workload_of
from kvrouter.simulator.loadgen.agent_summary import AgentSummary
from kvrouter.simulator.profiles import PROFILES
from kvrouter.simulator.workloads.coding import coding_conversations

# A rank cannot be filled with whole conversations, and they grow.
FITTING_SHARE = 0.8
LOADS = (0.5, 1, 1.5, 2.5)
# Our peak is the best of the loads that are shown and of these.
PEAK_LOADS = (1, 1.25)
LIGHT_CHAT = 0.3
# It needs clients that report the end of a session, so it is shown beside the rivals.
EXPERIMENTAL = "ThunderAgent"


def agents_that_fit(workload, fleet):
    """So many mean prompts fill FITTING_SHARE of the caches of the ranks that decode."""
    conversations = workload.recorded or coding_conversations(1, workload.trace_block_size)
    mean_prompt = fmean(turn.input_length for turns in conversations for turn in turns)
    capacity = (fleet.unsplit + fleet.decode) * fleet.blocks * fleet.block_size
    return int(FITTING_SHARE * capacity / mean_prompt)


class Results:
    """Each run is made once. With a folder, later commands reuse it too."""

    def __init__(self, folder):
        self._folder, self._known = folder, {}

    def of(self, trial, contender):
        workload, fleet = trial.workload, trial.fleet
        parts = (
            contender,
            Path(workload.trace).name,
            workload.conversations,
            workload.agents,
            workload.chat_rate,
        )
        name = "-".join(
            map(str, (*parts, fleet.profile.name, fleet.unsplit, fleet.blocks, trial.duration_s, trial.seed))
        )
        path = self._folder and self._folder / f"{name}.json"
        if path and path.exists():
            return msgspec.json.decode(path.read_bytes(), type=AgentSummary)
        if name not in self._known:
            self._known[name] = trial.measure(contender)
            if path:
                path.write_bytes(msgspec.json.encode(self._known[name]))
        return self._known[name]


def with_ample_caches(trial):
    """The same GPUs, all unsplit, with caches so large that only the GPUs' time limits the turns."""
    fleet = trial.fleet
    engines = fleet.unsplit + fleet.prefill + fleet.decode
    return replace(trial, fleet=replace(fleet, unsplit=engines, prefill=0, decode=0, blocks=8 * fleet.blocks))


def rows(results, trial, rivals, loads):
    fit = agents_that_fit(trial.workload, trial.fleet)
    trials = {load: trial.with_agents(round(load * fit)) for load in (*loads, *PEAK_LOADS)}
    peak = max(results.of(each, OURS).turns_per_s for each in trials.values())
    for load in loads:
        at, is_over = trials[load], load > 1
        ours = results.of(at, OURS)
        found = {name: results.of(at, name) for name in rivals if name != EXPERIMENTAL}
        best, theirs = max(found.items(), key=lambda each: each[1].turns_per_s)
        fair = max((each.turns_per_s for each in found.values() if each.least_served), default=0)
        to_fair = f" ({ours.turns_per_s / fair:.2f})" if fair and not theirs.least_served else ""
        chat = is_over and results.of(replace(at, workload=replace(at.workload, chat_rate=LIGHT_CHAT)), OURS)
        ceiling = is_over and results.of(with_ample_caches(at), OURS).turns_per_s
        beside = is_over and EXPERIMENTAL in rivals and results.of(at, EXPERIMENTAL)
        yield (
            at.workload.agents,
            f"{ours.turns_per_s:.2f} / {theirs.turns_per_s:.2f}",
            f"{ours.turns_per_s / theirs.turns_per_s:.2f}{to_fair}",
            f"{ceiling / theirs.turns_per_s:.2f}" if is_over else "",
            f"{ours.turns_per_s / peak:.0%}" if is_over else "",
            f"{ours.mean_turn_s:.0f} / {theirs.mean_turn_s:.0f}",
            f"{ours.worst_wait_s:.0f} / {theirs.worst_wait_s:.0f}",
            f"{ours.least_served:.2f} / {theirs.least_served:.2f}",
            f"{chat.chat_in_target:.0%}" if chat else "",
            best,
            f"{beside.turns_per_s:.2f}, {beside.worst_wait_s:.0f} s, {beside.least_served:.2f}"
            if beside
            else "",
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_workload_flags(parser)
    parser.set_defaults(conversations="odd")
    parser.add_argument("--profiles", nargs="+", choices=PROFILES, default=list(PROFILES))
    parser.add_argument("--fleets", nargs="+", choices=FLEETS, default=list(FLEETS))
    parser.add_argument("--rivals", nargs="+", choices=RIVALS, default=list(RIVALS))
    parser.add_argument("--loads", nargs="+", type=float, default=LOADS, help="times the agents that fit")
    parser.add_argument("--duration", type=float, default=3600.0)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--keep", type=Path, help="a folder of runs to reuse; delete those of changed code")
    options = parser.parse_args()
    workload, results = workload_of(parser, options), Results(options.keep)
    if options.keep:
        options.keep.mkdir(exist_ok=True)
    gc.set_threshold(200_000)
    print("Simulated. Each pair is ours / the best rival's.")
    print("If that gave some agent no turn, the ratio to the best that served all follows in brackets.\n")
    print(
        "| Profile | Fleet | Agents | Turns/s | Ratio | Ceiling | Of our peak | Mean turn, s | "
        "Worst wait, s | Least served | Chat in target | Best rival | "
        f"{EXPERIMENTAL}: turns/s, worst wait, least served |"
    )
    print("|---" * 13 + "|")
    for profile, shape in product(options.profiles, options.fleets):
        fleet = replace(FLEETS[shape], profile=PROFILES[profile])
        rivals = [name for name in rivals_for(fleet) if name in options.rivals]
        for cells in rows(
            results, Trial(workload, fleet, options.duration, options.seed), rivals, options.loads
        ):
            print(f"| {profile} | {shape} | {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
