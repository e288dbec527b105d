"""Time to first token over sockets, against vllm-router: python -m benchmarks.ttft"""

import argparse
import os
import re
import statistics
from contextlib import AsyncExitStack, closing
from dataclasses import dataclass, replace

import uvloop

from benchmarks.contenders import NO_PEER, start_ours, start_peer
from benchmarks.figures import spread
from benchmarks.goodput import TRACE_SOURCE, case_of
from benchmarks.peers import VLLM_ROUTER
from benchmarks.processes import spawn
from kvrouter.router.cli.bench_runs import client_for
from kvrouter.router.http.pool import ConnectionPool
from kvrouter.simulator.loadgen.client import ClientOptions
from kvrouter.simulator.loadgen.load import LoadGenerator
from kvrouter.simulator.loadgen.summary import WARM_UP_SHARE, hit_rate, split_warm_up
from kvrouter.simulator.profiles import DEFAULT_PROFILE
from kvrouter.simulator.workloads.parameters import NO_LIMIT
from kvrouter.simulator.workloads.stage import Stage
from tests.support.process import KVROUTER
from tests.support.rig import http_client

PREFILL, DECODE = 4, 2
BUSY = 0.85
_BUSY_WITHIN = 0.04
_CALIBRATIONS = 3
# The study's 1,536 blocks of 512 tokens, in the only block size and topic that the peer takes.
_ENGINE = ("--block-size", 16, "--num-blocks", 49_152, "--max-model-len", 131_072, "--port", 0, "--topic=")
# Long replies would cost this machine more than everything else, and do not bear on the first token.
REPLY_TOKENS = 4
_SHORT_REPLIES = ClientOptions(extra_body={"max_tokens": REPLY_TOKENS})


@dataclass(frozen=True)
class Setting:
    requests: int
    time_scale: float
    rate: float
    """Requests per simulated second at which the search for the peer's load begins."""


# Each is paced at some 230,000 prompt tokens a second, which the simulator handles without falling behind.
SETTINGS = {
    "Conv": Setting(900, 0.2, 2.8),
    "RAG-10": Setting(280, 0.2, 0.72),
    "RAG-20": Setting(220, 0.13, 0.48),
    "Zipf": Setting(1400, 0.4, 12.14),
}


@dataclass(frozen=True)
class Result:
    """In simulated seconds."""

    mean_ttft_s: float
    in_target: float
    hit_rate: float
    busy: float
    failed: int
    """These count as missing the target, and are left out of the mean."""


def prefill_seconds(outcome):
    return DEFAULT_PROFILE.prefill_seconds(outcome.prompt_tokens, outcome.cached_tokens or 0)


def result_of(outcomes, time_scale, target_s):
    sent = split_warm_up(outcomes, WARM_UP_SHARE)[1]
    served = [each for each in sent if each.completed]
    waits = [each.ttft_s / time_scale for each in served]
    span_s = (max(each.sent_s for each in sent) - min(each.sent_s for each in sent)) / time_scale
    return Result(
        statistics.mean(waits),
        sum(wait <= target_s for wait in waits) / len(sent),
        hit_rate(served),
        sum(map(prefill_seconds, served)) / PREFILL / span_s,
        sum(not each.completed for each in outcomes),
    )


async def start_fleet(stack, time_scale, seed):
    """The roles have a process each, so that one's bookkeeping does not delay the other's steps."""
    common = (KVROUTER, "simulate", *_ENGINE, "--time-scale", time_scale, "--seed", seed)
    sides = [("--prefill", PREFILL), ("--decode", DECODE, "--events=off")]
    command = ""
    for process in [await spawn(stack, *common, *side) for side in sides]:
        await process.stdout.readline()
        command += (await process.stdout.readline()).decode()
    prefill = {}
    for url in re.findall(r"--prefill (\S+)", command):
        async with http_client(url) as client:
            source = (await client.get("/kv_event_sources")).json()["0"]
        prefill[url] = source["endpoint"].replace("*", "127.0.0.1")
    return prefill, re.findall(r"--decode (\S+)", command)


def workload_at(name, rate):
    workload = replace(case_of(name).workload, request_rate=rate)
    if getattr(workload, "ramp_requests", 0):
        return replace(workload, ramp_requests=int(SETTINGS[name].requests * WARM_UP_SHARE))
    return workload


async def run(is_ours, name, rate, seed):
    """Each run has a fleet of its own, with cold caches."""
    case, setting = case_of(name), SETTINGS[name]
    workload = workload_at(name, rate / setting.time_scale)
    async with AsyncExitStack() as stack:
        prefill, decode = await start_fleet(stack, setting.time_scale, seed)
        if is_ours:
            target = f"--ttft-target={case.ttft_target_s * setting.time_scale}"
            router = await start_ours(stack, prefill, decode, target)
        else:
            router = await start_peer(stack, prefill, decode, "sim")
        client = client_for(stack.enter_context(closing(ConnectionPool())), router.address, _SHORT_REPLIES)
        await client.discover_model()
        load = LoadGenerator(
            client, [Stage(workload, setting.requests, max_concurrent_requests=NO_LIMIT)], seed
        )
        await load.run()
    return result_of(load.outcomes, setting.time_scale, case.ttft_target_s)


async def compare(name, seeds):
    rate = SETTINGS[name].rate
    theirs = [await run(False, name, rate, seed) for seed in range(seeds)]
    for _ in range(_CALIBRATIONS):
        if abs((busy := statistics.mean(each.busy for each in theirs)) - BUSY) > _BUSY_WITHIN:
            rate *= BUSY / busy
            theirs = [await run(False, name, rate, seed) for seed in range(seeds)]
    ours = [await run(True, name, rate, seed) for seed in range(seeds)]

    def both(field, form):
        return " / ".join(
            format(statistics.mean(getattr(r, field) for r in each), form) for each in (ours, theirs)
        )

    ratios = [mine.mean_ttft_s / peer.mean_ttft_s for mine, peer in zip(ours, theirs, strict=True)]
    cells = (
        " / ".join(str(sum(r.failed for r in each)) for each in (ours, theirs)),
        both("busy", ".0%"),
        both("hit_rate", ".0%"),
        both("in_target", ".1%"),
        both("mean_ttft_s", ".2f"),
    )
    print(f"| {name} | {rate:.2f} | {' | '.join(cells)} | {spread(ratios, 2)} |", flush=True)


async def main(options):
    print("Each pair is ours / vllm-router's. Times are simulated seconds.\n")
    print(
        "| Workload | Requests/s | Failed | Busy | Hit rate | In target | Mean TTFT | Ratio (target 0.85) |"
    )
    print("|---|---|---|---|---|---|---|---|", flush=True)
    for name in options.workloads:
        if name == "Conv" and not os.environ.get("TRACE"):
            print(f"| Conv | Skipped: set TRACE to {TRACE_SOURCE} |")
        else:
            await compare(name, options.seeds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--seeds", type=int, default=3)
    if VLLM_ROUTER.exists():
        uvloop.run(main(parser.parse_args()))
    else:
        print(NO_PEER)
