"""The advised size of a fleet, and the split that `kvrouter plan` picks, against those found by trying.

docs/sizing.md has the method. The model's constants were tuned on the profiles `slow-gpu` and `large-moe`,
with generated agents and the conversation trace's lines after the first 3,000.
"""

import argparse
import gc
import os
import time
from dataclasses import replace
from functools import cache, partial
from itertools import count, product
from random import Random

import msgspec

from benchmarks.autoscaled import Autoscaled
from kvrouter.router.scheduling.booking import RequestShape
from kvrouter.router.scheduling.scheduler import Scheduler
from kvrouter.router.scheduling.sizing.queueing import Targets
from kvrouter.router.scheduling.sizing.traffic import Traffic
from kvrouter.router.virtual.clock import VirtualClock
from kvrouter.router.virtual.fleet import VirtualFleet
from kvrouter.router.virtual.planning.search import Search
from kvrouter.router.virtual.planning.trial import Setting, Split, requests_to_measure, sustained
from kvrouter.router.virtual.replica import VirtualReplica
from kvrouter.simulator.profiles import PROFILES
from kvrouter.simulator.workloads.agents import AgentWorkload
from kvrouter.simulator.workloads.chat import ChatWorkload
from kvrouter.simulator.workloads.parameters import NO_LIMIT
from kvrouter.simulator.workloads.rag import RAGWorkload
from kvrouter.simulator.workloads.stage import Stage
from kvrouter.simulator.workloads.trace import TraceWorkload
from kvrouter.state.index.keys import Prompt

# By workload and profile: the load, the two targets, and each engine's blocks of 512 tokens.
CASES = {
    ("Conv", "dense-32b"): (3, 5, 0.05, 1536),
    ("Conv", "h200-8b"): (5, 1.5, 0.012, 1024),
    ("RAG", "dense-32b"): (2.5, 6, 0.05, 768),
    ("RAG", "h200-8b"): (4, 1.5, 0.012, 512),
    ("Agents", "dense-32b"): (40, 5, 0.05, 1024),
    ("Agents", "h200-8b"): (32, 2, 0.02, 768),
    ("Chat", "dense-32b"): (8, 3, 0.03, 1536),
    ("Chat", "h200-8b"): (12, 1, 0.012, 1536),
}
ADVISED = ("Conv", "RAG", "Agents")
PLANNED = ("Conv", "RAG", "Chat")
TRACES = {"Conv": "TRACE", "Agents": "AGENT_TRACE"}
STARTS = {"small": (Split(0, 2), Split(1, 1)), "large": (Split(0, 20), Split(12, 12))}
"""The unsplit and the split fleet to start from."""
RUN_S = 1800
PARTS = ("cost", "unsplit", "split", "plan")
JUDGED_REQUESTS = 2000
_UNTUNED_LINES = 3000
_PLANNED_LINES = 2000


@cache
def workload_of(name):
    if name == "Conv":
        return TraceWorkload(trace=os.environ["TRACE"])
    if name == "Agents":
        return AgentWorkload(trace=os.environ["AGENT_TRACE"])
    if name == "RAG":
        return RAGWorkload(num_documents=20, docs_per_request=3, document_size=8192, arrivals="poisson")
    return ChatWorkload(
        max_question_size=6000, max_output_tokens=1000, turn_interval_sec=12, arrivals="poisson"
    )


def setting_of(name, profile, seed):
    load, ttft_s, gap_s, blocks = CASES[name, profile]
    engine = VirtualFleet(unsplit=1, blocks=blocks, profile=PROFILES[profile])
    return Setting(workload_of(name), engine, ttft_s, gap_s, seed), load


def endless(workload, load, trace_lines=_UNTUNED_LINES):
    """At that load. A trace's first lines are played again and again, as new conversations."""
    if isinstance(workload, AgentWorkload):
        return replace(workload, agents=load)
    if isinstance(workload, TraceWorkload):
        lines = workload.lines[:trace_lines]
        span = lines[-1].timestamp - lines[0].timestamp
        ids = 1 + max(max(line.hash_ids) for line in lines)
        lines = tuple(
            msgspec.structs.replace(
                line,
                timestamp=line.timestamp + playing * span,
                hash_ids=tuple(each and each + playing * ids for each in line.hash_ids),
            )
            for playing, line in product(range(4), lines)
        )
        workload = replace(workload, lines=lines)
    return replace(workload, request_rate=load)


def advised(setting, load, start):
    """The fleet that an autoscaler ends with, and how often it was resized in the last five minutes."""
    stage = Stage(endless(setting.workload, load), max_concurrent_requests=NO_LIMIT)
    targets = Targets(setting.ttft_target_s, setting.gap_target_s)
    run = Autoscaled(setting.fleet(start), [stage], targets, setting.seed, RUN_S)
    run.clock.run()
    *prefill, others = run.sizes[-1][1].values()
    return Split(sum(prefill), others), sum(at > RUN_S - 300 for at, _ in run.sizes)


def smallest_below(passes, fleet):
    """Tries every split of one worker fewer, the most alike first, until none passes."""
    while not passes(fleet):
        fleet = Split(fleet.prefill + bool(fleet.prefill), fleet.others + 1)
    while (total := sum(fleet) - 1) > bool(fleet.prefill):
        prefills = (
            sorted(range(1, total), key=lambda each: abs(each - fleet.prefill + 0.4))
            if fleet.prefill
            else [0]
        )
        if not (smaller := next(filter(passes, (Split(each, total - each) for each in prefills)), None)):
            break
        fleet = smaller
    return fleet


def report_advice(name, profile, is_split, seed):
    setting, load = setting_of(name, profile, seed)
    judge, requests = replace(setting, seed=seed + 100), JUDGED_REQUESTS
    if isinstance(setting.workload, TraceWorkload):
        # On the same lines that the advice was for, since one part of a trace is unlike the next.
        judge = replace(judge, workload=endless(setting.workload, load))
        requests = requests_to_measure(_UNTUNED_LINES)

    @cache
    def trial(fleet):
        gc.collect()
        return sustained(judge, fleet, load, requests)

    ends = {start: advised(setting, load, each[is_split]) for start, each in STARTS.items()}
    smallest = smallest_below(trial, min((fleet for fleet, _ in ends.values()), key=sum))
    for start, (fleet, changes) in ends.items():
        summary, excess = trial(fleet), sum(fleet) - sum(smallest)
        verdict = "met" if summary and excess <= max(1, 0.1 * sum(smallest)) else "MISSED"
        in_target = f"{summary.in_target:.1%}" if summary else "under 90%"
        print(
            f"{profile:10}{name:7}from {start}: {fleet}, {in_target} in target, {changes} late changes; "
            f"smallest {smallest}: {verdict}",
            flush=True,
        )


def capacity(passes, start, step=1.025):
    """The highest load that passes, on a grid through `start`."""
    if passes(start):
        return start * step ** next(steps - 1 for steps in count(1) if not passes(start * step**steps))
    return start / step ** next(steps for steps in count(1) if passes(start / step**steps))


def report_plan(name, profile, workers, seed):
    setting, load = setting_of(name, profile, seed)
    judge = replace(setting, seed=seed + 100, workload=endless(setting.workload, load, _PLANNED_LINES))
    if isinstance(trace := setting.workload, TraceWorkload):
        setting = replace(setting, workload=replace(trace, lines=trace.lines[:_PLANNED_LINES]))
    began_at, search = time.process_time(), Search(setting, workers)
    search.run()
    spent_s, pick = time.process_time() - began_at, search.best
    requests = round(2 * search.requests / search.setting.share)

    def passes(fleet, load):
        gc.collect()
        return sustained(judge, fleet, load, requests)

    best = pick.split
    own = highest = capacity(partial(passes, best), pick.sustains)
    for rival in search.candidates:
        # One that failed at three quarters of the pick's load is no rival.
        if (
            rival is not pick
            and rival.fails_at > 0.75 * pick.sustains
            and passes(rival.split, 1.025 * highest)
        ):
            best, highest = rival.split, capacity(partial(passes, rival.split), 1.05 * highest)
    print(
        f"{profile:10}{name:7}{pick.split} at {pick.sustains:.3g}, in {spent_s:.0f} CPU s; judged {own:.3g}, "
        f"best {best} at {highest:.3g}: {own / highest:.1%}, {'met' if own >= 0.95 * highest else 'MISSED'}",
        flush=True,
    )


def report_cost(tokens, requests=1000):
    """The CPU to record a request, beside that to book and release it, on 4 ranks with blocks of 16."""
    scheduler, traffic, random = Scheduler("kv_aware", 5.0), Traffic(0.0), Random(1)
    fleet = VirtualFleet(unsplit=4, block_size=16, blocks=50_000)
    replica = VirtualReplica("0", scheduler, False, fleet, VirtualClock())
    systems = [random.randbytes(2 * tokens) for _ in range(20)]
    scheduling_s = recording_s = 0.0
    for number in range(requests):
        now, prompt = number / 100, Prompt(random.choice(systems) + random.randbytes(2 * tokens))
        began_at = time.thread_time()
        booking = scheduler.book(RequestShape({"vllm": prompt}), replica.pool, now)
        [entry] = booking.prefill.rank.state.load.ledger.entries
        prefill = entry.prefill
        booking.streamed(1, now)
        booking.release(now)
        entry.prefill, booked_at = prefill, time.thread_time()
        for note in (traffic.opened, traffic.prefilled, traffic.closed):
            note(entry, now)
        recording_s += time.thread_time() - booked_at
        scheduling_s += booked_at - began_at
    scheduling, recording = (1e6 * each / requests for each in (scheduling_s, recording_s))
    print(f"{tokens:,} tokens: {scheduling:.0f} µs to schedule, and {recording:.0f} µs to record")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--workloads", nargs="+", choices={name for name, _ in CASES})
    parser.add_argument("--profiles", nargs="+", choices={name for _, name in CASES})
    parser.add_argument("--workers", type=int, default=6, help="for the plan")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    gc.set_threshold(200_000)
    for tokens in (256, 8192) if "cost" in options.parts else ():
        report_cost(tokens)
    for part, (name, profile) in product([each for each in options.parts if each != "cost"], CASES):
        is_wanted = name in (options.workloads or (PLANNED if part == "plan" else ADVISED))
        if not is_wanted or profile not in (options.profiles or [profile]):
            continue
        if name in TRACES and not os.environ.get(TRACES[name]):
            print(f"{name} skipped: set {TRACES[name]}, as docs/sizing.md describes", flush=True)
        elif part == "plan":
            report_plan(name, profile, options.workers, options.seed)
        else:
            report_advice(name, profile, part == "split", options.seed)


if __name__ == "__main__":
    main()
