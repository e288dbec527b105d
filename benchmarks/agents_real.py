"""Agents on real vLLM engines on the CPU: kvrouter and vllm-router, each in front of one engine.

Every length is divided by 128, and pauses are shortened to suit the engines' speed. Run it where loopback is
the only network, as tests/engines/run.sh runs the tests.
"""

import argparse
import asyncio
import os
from contextlib import AsyncExitStack, closing
from dataclasses import replace
from statistics import fmean

import uvloop

from benchmarks.agents import HEADINGS, TTFT_TARGET_S, add_workload_flags, workload_of
from benchmarks.agents_sockets import measure
from benchmarks.contenders import NO_PEER, start_router, start_vllm_router
from benchmarks.peers import VLLM_ROUTER
from kvrouter.router.cli.bench_runs import client_for
from kvrouter.router.http.address import Address
from kvrouter.router.http.pool import ConnectionPool
from kvrouter.simulator.loadgen.client import ClientOptions
from kvrouter.simulator.loadgen.load import LoadGenerator
from kvrouter.simulator.profiles import DEFAULT_PROFILE
from kvrouter.simulator.workloads.stage import Stage
from kvrouter.simulator.workloads.zipf import ZipfWorkload
from tests.engines import launch
from tests.support.process import KVROUTER

SHRINK = 128
USUAL_PROMPT = 78_000


async def cold_prefill_s(client):
    size = USUAL_PROMPT // SHRINK
    lengths = {
        "min_question_size": size,
        "max_question_size": size,
        "min_output_tokens": 1,
        "max_output_tokens": 1,
    }
    stage = Stage(
        ZipfWorkload(system_prompt_size=0, request_rate=100, **lengths), 4, max_concurrent_requests=1
    )
    _, *warmed_up = await LoadGenerator(client, [stage], seed=0).run()
    return fmean(each.ttft_s for each in warmed_up)


async def main(options, workload):
    async with AsyncExitStack() as stack:
        pool = stack.enter_context(closing(ConnectionPool()))

        def client(address):
            return client_for(pool, address, ClientOptions(launch.MODEL))

        engines = [launch.vllm(stack, f"agents-{number}") for number in range(2)]
        for engine in engines:
            await engine.healthy()
        cold_s = fmean(
            await asyncio.gather(*(cold_prefill_s(client(Address.parse(each.url))) for each in engines))
        )
        speedup = DEFAULT_PROFILE.prefill_seconds(USUAL_PROMPT) / cold_s
        print(
            f"An uncached prompt takes {cold_s:.1f} s, so times are divided by {speedup:.1f} and scaled back."
        )
        target = f"--ttft-target={TTFT_TARGET_S / speedup:.3f}"
        routers = {
            "ours": await start_router(
                stack, "/ready", KVROUTER, "serve", "--worker", engines[0].url, target
            ),
            "vllm-router": await start_vllm_router(
                stack, "--policy", "round_robin", "--worker-urls", engines[1].url
            ),
        }
        print(f"{'Real engines':25}{HEADINGS}  sent late, s", flush=True)
        for agents in options.agents:
            scaled = replace(workload, agents=agents, speedup=speedup)
            # Both at once, so that other work on the machine disturbs them alike.
            runs = (
                measure(client(each.address), scaled, options.seconds * speedup, 1)
                for each in routers.values()
            )
            for name, row in zip(routers, await asyncio.gather(*runs), strict=True):
                print(f"{agents:4} agents  {name:12}{row}")
            print(f"The machine's load was {os.getloadavg()[0]:.1f}.", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_workload_flags(parser)
    parser.add_argument("--agents", nargs="+", type=int, default=[15], help="10 fit in an engine's cache")
    parser.add_argument("--seconds", type=float, default=300, help="for each number of agents, on the clock")
    given = parser.parse_args()
    if VLLM_ROUTER.exists():
        uvloop.run(main(given, workload_of(parser, given, shrink=SHRINK)))
    else:
        print(NO_PEER)
