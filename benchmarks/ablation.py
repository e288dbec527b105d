"""What each part of the default policy earns in virtual time: the loss when it alone is taken out."""

import argparse
import gc
import math
import os
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from unittest.mock import patch

from benchmarks.agents import OURS, Trial
from benchmarks.goodput import FLEETS, SMALL_FLEETS, Case, case_of
from kvrouter.router.scheduling import free_ranks, load, queue
from kvrouter.router.scheduling.policies import kv_aware
from kvrouter.router.virtual.fleet import VirtualFleet
from kvrouter.router.virtual.runner import run
from kvrouter.simulator.profiles import PROFILES
from kvrouter.simulator.workloads.agents import AgentWorkload
from kvrouter.simulator.workloads.chat import ChatWorkload
from kvrouter.simulator.workloads.rag import RAGWorkload
from kvrouter.simulator.workloads.zipf import ZipfWorkload

SPLIT, UNSPLIT = SMALL_FLEETS["pd"], SMALL_FLEETS["unsplit"]
MORE_LOAD = 0.08


def without_term(name):
    price = kv_aware._set_prefill_cost

    def price_without(candidate, *rest):
        price(candidate, *rest)
        candidate.cost -= candidate.terms[name]

    return patch.object(kv_aware, "_set_prefill_cost", price_without)


def with_constant(module, name, value):
    return partial(patch.object, module, name, value)


TERMS = ("wait", "held_ahead", "missed_target", "prefix_in_flight", "decoding")
PARTS = {
    **{name: partial(without_term, name) for name in TERMS},
    "work_price": with_constant(kv_aware, "_WORK_PRICE_AT_FULL_LOAD", 0),
    "replies_ahead": with_constant(load, "MAX_DECODE_SLOWDOWN", math.inf),
    "shared_prefix": with_constant(kv_aware, "_MAX_UTILISATION_TO_COPY", 0),
    "small_copy": with_constant(kv_aware, "_SMALL_COPY_TOKENS", math.inf),
    "batching": with_constant(free_ranks, "_SHORT_PROMPT_TOKENS", -1),
    "short_first": with_constant(queue, "_DELAY_PER_PREFILL_S", 0),
    "late_last": with_constant(queue, "_LATE_DELAY_TARGETS", 0),
}


@dataclass(frozen=True)
class LightLoad:
    """The figure is the mean TTFT."""

    case: Case
    fleet: VirtualFleet
    rate: float

    def summary(self, seed):
        outcomes = run("kv_aware", self.fleet, self.case.stages(self.rate), self.case.ttft_target_s, seed)
        gc.collect()
        return self.case.summary(outcomes)

    def figure(self, seeds):
        return fmean(self.summary(seed).ttft_s.mean for seed in seeds)

    def change_for_full_loss(self, figure, seeds):
        return figure


class PrefillTime(LightLoad):
    """The figure is the share of prompt tokens that were computed."""

    def figure(self, seeds):
        return 1 - fmean(self.summary(seed).hit_rate for seed in seeds)


class AtGoodput(LightLoad):
    """The figure is the share in target. A fall in it counts as the added load that would cause it."""

    def figure(self, seeds):
        return fmean(self.summary(seed).in_target for seed in seeds)

    def change_for_full_loss(self, figure, seeds):
        return (replace(self, rate=self.rate * (1 + MORE_LOAD)).figure(seeds) - figure) / MORE_LOAD


@dataclass(frozen=True)
class Agents:
    """The figure is turns a second."""

    fleet: VirtualFleet
    agents: int

    def figure(self, seeds):
        trials = (Trial(AgentWorkload(agents=self.agents), self.fleet, 1500, seed) for seed in seeds)
        return fmean(each.measure(OURS).turns_per_s for each in trials)

    def change_for_full_loss(self, figure, seeds):
        return -figure


@dataclass(frozen=True, kw_only=True)
class FanOut(RAGWorkload):
    """Each prompt is sent several times at once, as by a client that wants several samples."""

    def requests(self, seed, stage=0):
        return (request for request in super().requests(seed, stage) for _ in range(4))


def poisson(workload, requests, ttft_target_s):
    return Case(replace(workload, arrivals="poisson"), requests, ttft_target_s)


def rows():
    rag, zipf = case_of("RAG-small"), case_of("Zipf-small")
    chat = poisson(ChatWorkload(num_system_prompts=1, system_prompt_size=4096), 600, 5)
    tiny = poisson(
        ZipfWorkload(
            system_prompt_size=0,
            min_question_size=100,
            max_question_size=600,
            max_output_tokens=8,
            min_output_tokens=8,
        ),
        1500,
        1,
    )
    documents = poisson(RAGWorkload(num_documents=6, docs_per_request=2), 150, 15)
    fan_out = poisson(FanOut(num_documents=10_000, docs_per_request=1), 300, 5)
    found = {
        "RAG-split": AtGoodput(rag, SPLIT, 0.78),
        "RAG-unsplit": AtGoodput(rag, UNSPLIT, 0.42),
        "RAG-10-unsplit": AtGoodput(case_of("RAG-10"), FLEETS["unsplit"], 9),
        "Zipf-split": AtGoodput(zipf, SPLIT, 22),
        "Zipf-unsplit": AtGoodput(zipf, UNSPLIT, 12.5),
        "Chat-split": LightLoad(chat, SPLIT, 6),
        "Chat-unsplit": LightLoad(chat, UNSPLIT, 4),
        "Tiny-split": LightLoad(tiny, replace(SPLIT, profile=PROFILES["large-moe"]), 60),
        "Fan-out-split": PrefillTime(fan_out, SPLIT, 0.1),
        "Documents-split": LightLoad(documents, SPLIT, 2),
        "Agents-split": Agents(VirtualFleet(prefill=2, decode=2), 20),
        "Agents-unsplit": Agents(UNSPLIT, 32),
    }
    if os.environ.get("TRACE"):
        conv = case_of("Conv-small")
        found |= {"Conv-split": AtGoodput(conv, SPLIT, 3.2), "Conv-unsplit": AtGoodput(conv, UNSPLIT, 1.6)}
    return found


def main():
    every = rows()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=every, default=list(every))
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2])
    options = parser.parse_args()
    gc.set_threshold(200_000)
    for name in options.rows:
        row = every[name]
        whole = row.figure(options.seeds)
        print(f"{name}: simulated, {whole:.3f} with every part", flush=True)
        unit = options.parts and row.change_for_full_loss(whole, options.seeds)
        for part in options.parts:
            with PARTS[part]():
                print(f"  {part:18}{(row.figure(options.seeds) - whole) / unit:+7.1%}", flush=True)


if __name__ == "__main__":
    main()
