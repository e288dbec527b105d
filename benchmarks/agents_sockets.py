"""Agents over sockets: kvrouter and vllm-router, each in front of a simulated fleet of its own.

The virtual-time benchmark is scaled down so that two cores suffice: every length is divided by 32 and every
time by the speedup, and the engines are slowed per token to match. The figures are scaled back.
"""

import argparse
import json
import os
import re
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import AsyncExitStack, closing
from dataclasses import dataclass, replace
from itertools import cycle, product
from multiprocessing import Manager
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import uvloop

from benchmarks.agents import FLEETS, HEADINGS, TTFT_TARGET_S, add_workload_flags, figures, workload_of
from benchmarks.contenders import NO_PEER, start_router, start_vllm_router
from benchmarks.peers import VLLM_ROUTER
from benchmarks.processes import spawn
from kvrouter.router.cli.bench_runs import client_for
from kvrouter.router.http.errors import UpstreamError
from kvrouter.router.http.pool import ConnectionPool
from kvrouter.simulator.loadgen.agent_summary import summarize_agents
from kvrouter.simulator.loadgen.client import Client, ClientOptions, Http
from kvrouter.simulator.loadgen.load import LoadGenerator
from kvrouter.simulator.loadgen.summary import WARM_UP_SHARE
from kvrouter.simulator.profiles import DEFAULT_PROFILE, PROFILES
from kvrouter.simulator.workloads.stage import Stage
from tests.support.process import KVROUTER
from tests.support.rig import Rig, http_client

SHRINK = 32
BLOCK_SIZE, BLOCKS = 512 // SHRINK, 1536
OURS = {"ours": 1, "ours, 2 replicas": 2}
PEERS = ("kv_aware", "kv_aware, affinity", "sticky_least_loaded", "program scheduling")
_START_TIMEOUT_S = 300


@dataclass(frozen=True)
class Engines:
    urls: dict[str, list[str]]
    """By role."""
    events: dict[str, str]
    """By URL."""


def shrunk(profile):
    """As a profile file. One token stands for SHRINK, and so one step for SHRINK steps."""
    return {
        "prefill_step_ms": profile.prefill_step_s * SHRINK * 1e3,
        "prefill_token_us": profile.prefill_token_s * SHRINK * 1e6,
        "attention_pair_ns": profile.attention_pair_s * SHRINK**2 * 1e9,
        "decode_step_ms": profile.decode_step_s * SHRINK * 1e3,
        "decode_request_us": profile.decode_request_s * SHRINK * 1e6,
        "context_token_ns": profile.context_token_s * SHRINK**2 * 1e9,
        "transfer_ms": profile.transfer_s * 1e3,
        "transfer_token_us": profile.transfer_token_s * SHRINK * 1e6,
    }


async def start_engines(stack, fleet, speedup):
    file = Path(stack.enter_context(TemporaryDirectory())) / "profile.json"
    file.write_text(json.dumps(shrunk(fleet.profile)))
    counts = ("--prefill", fleet.prefill, "--decode", fleet.decode, "--workers", fleet.unsplit)
    sizes = ("--block-size", BLOCK_SIZE, "--num-blocks", BLOCKS)
    timing = ("--profile", file, "--time-scale", 1 / speedup)
    process = await spawn(stack, KVROUTER, "simulate", *counts, *sizes, *timing, "--port", 0, "--topic=")
    await process.stdout.readline()
    engines = Engines({}, {})
    for role, url in re.findall(r"--(\w+) (http\S+)", (await process.stdout.readline()).decode()):
        engines.urls.setdefault(role, []).append(url)
        async with http_client(url) as client:
            source = (await client.get("/kv_event_sources")).json()["0"]
        engines.events[url] = source["endpoint"].replace("*", "127.0.0.1")
    return engines


def program_scheduling(profile, speedup, is_split):
    """Its recommended settings, with the engines' true capacity and costs, and its default times sped up."""
    terms = shrunk(profile)
    times = {
        "metrics_interval_seconds": 1,
        "queue_timeout_seconds": 600,
        "force_resume_timeout_seconds": 300,
        "paused_retention_ttl_seconds": 1800,
        "shared_prefix_freshness_warmup_seconds": 100,
        "max_acting_ttl_seconds": 10,
    }
    return {name: seconds / speedup for name, seconds in times.items()} | {
        "program_scheduling_enable_key": "auto",
        "global_queue": True,
        "token_capacity_per_dp_rank": BLOCK_SIZE * (BLOCKS - 1),
        "decode_buffer_tokens": 100 // SHRINK,
        "enable_batch_gain_admission": not is_split,
        "prefill_cost_model": {
            "intercept_seconds": terms["prefill_step_ms"] / 1e3 / speedup,
            "linear_seconds_per_1k_tokens": terms["prefill_token_us"] / 1e3 / speedup,
            "quadratic_seconds_per_1k_tokens_squared": terms["attention_pair_ns"] / 2e3 / speedup,
            "decode_throughput_alpha": 0.15,
        },
        "decode_throughput_model": {
            "fixed_step_seconds": terms["decode_step_ms"] / 1e3 / speedup,
            "batch_step_seconds_per_request": terms["decode_request_us"] / 1e6 / speedup,
            "context_step_seconds_per_token": terms["context_token_ns"] / 1e9 / speedup,
        },
    }


def peer_flags(name, engines, profile, speedup):
    policy = name if name == "sticky_least_loaded" else "kv_aware"
    flags = ["--policy", policy]
    if is_split := "prefill" in engines.urls:
        flags += ["--vllm-pd-disaggregation"]
        flags += [word for role, urls in engines.urls.items() for url in urls for word in (f"--{role}", url)]
    else:
        flags += ["--worker-urls", *engines.urls["worker"]]
    if policy == "kv_aware":
        flags += ["--kv-event-model", "sim"]
        for url in engines.urls["prefill" if is_split else "worker"]:
            flags += ["--pd-kv-events" if is_split else "--kv-event-source", f"{url}={engines.events[url]}"]
    if name == "kv_aware, affinity":
        flags += ["--kv-aware-session-affinity-ttl-secs", 3600]
    if name == "program scheduling":
        settings = json.dumps(program_scheduling(profile, speedup, is_split))
        flags += ["--enable-program-scheduling", "--program-scheduling-config-json", settings]
    return flags


async def start_ours(stack, engines, replicas, speedup):
    """Returns a client that sends no session ids, and sends each request to the next replica."""
    flags = [f"--{role}={url}" for role, urls in engines.urls.items() for url in urls]
    flags.append(f"--ttft-target={TTFT_TARGET_S / speedup}")
    if replicas > 1:
        flags.append(f"--redis={(await Rig(stack, None).redis()).url}")
    routers = cycle([await start_router(stack, "/ready", KVROUTER, "serve", *flags) for _ in range(replicas)])
    pool = stack.enter_context(closing(ConnectionPool()))
    return Client(
        Http(lambda *request: pool.request(next(routers).address, *request), UpstreamError),
        ClientOptions("sim"),
    )


async def start(stack, name, fleet, speedup):
    engines = await start_engines(stack, fleet, speedup)
    if name in OURS:
        return await start_ours(stack, engines, OURS[name], speedup)
    router = await start_vllm_router(stack, *peer_flags(name, engines, fleet.profile, speedup))
    pool = stack.enter_context(closing(ConnectionPool()))
    return client_for(pool, router.address, ClientOptions("sim", session_header="x-session-id"))


async def measure(client, workload, duration_s, seed):
    speedup = workload.speedup
    load = LoadGenerator(client, [Stage(workload, time_duration_sec=duration_s / speedup)], seed)
    await load.run()
    found = summarize_agents(load.outcomes, TTFT_TARGET_S / speedup, WARM_UP_SHARE, duration_s / speedup)
    summary = replace(
        found,
        turns_per_s=found.turns_per_s / speedup,
        output_tokens_per_s=found.output_tokens_per_s * workload.shrink / speedup,
        mean_turn_s=(found.mean_turn_s or 0) * speedup,
        worst_wait_s=found.worst_wait_s * speedup,
    )
    errors = Counter(each.error or "shed" for each in load.outcomes if not each.completed)
    late_s = fmean(load.lateness_s) * speedup
    return f"{figures(summary)}{late_s:14.1f}" + "".join(
        f"  {count} x {cause}" for cause, count in errors.most_common(1)
    )


async def contend(name, fleet, workload, options, all_ready):
    async with AsyncExitStack() as stack:
        client = await start(stack, name, fleet, options.speedup)
        all_ready.wait(_START_TIMEOUT_S)
        return await measure(client, workload, options.duration, options.seed)


def contend_in_process(*arguments):
    return uvloop.run(contend(*arguments))


def main(options, workload):
    names = [name for name in options.contenders if name in OURS or VLLM_ROUTER.exists()]
    if names != options.contenders:
        print(NO_PEER)
    print(f"{'Simulated engines':41}{HEADINGS}  sent late, s")
    for shape, agents in product(options.fleets, options.agents):
        fleet = replace(FLEETS[shape], profile=PROFILES[options.profile])
        # All at once, so that other work on the machine disturbs them alike.
        with Manager() as manager, ProcessPoolExecutor(len(names)) as processes:
            shared = fleet, replace(workload, agents=agents), options, manager.Barrier(len(names))
            runs = {name: processes.submit(contend_in_process, name, *shared) for name in names}
            for name, run in runs.items():
                print(f"{shape:8}{agents:4} agents  {name:20}{run.result()}")
        print(f"The machine's load was {os.getloadavg()[0]:.1f}.", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_workload_flags(parser)
    parser.add_argument("--profile", choices=PROFILES, default=DEFAULT_PROFILE.name)
    parser.add_argument("--fleets", nargs="+", choices=FLEETS, default=["unsplit"])
    parser.add_argument("--agents", nargs="+", type=int, default=[48, 80])
    parser.add_argument("--contenders", nargs="+", choices=[*OURS, *PEERS], default=[*OURS, *PEERS])
    parser.add_argument("--duration", type=float, default=3000, help="in simulated seconds")
    parser.add_argument("--speedup", type=float, default=20)
    parser.add_argument("--seed", type=int, default=1)
    given = parser.parse_args()
    main(given, workload_of(parser, given, shrink=SHRINK, speedup=given.speedup))
