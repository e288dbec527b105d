"""Requests lost when workers die, fail or hang, at the default settings: python -m benchmarks.failover"""

import asyncio
import time
from contextlib import AsyncExitStack

import uvloop

from tests.support.fleets import CONNECTORS, split_engines
from tests.support.rig import Rig, tokens

_STUCK_AFTER_S = 30


async def report(label, gateway, count, stream):
    began_at, ended_at = time.perf_counter(), []

    async def is_served(seed):
        answer = await gateway.post(prompt=tokens(600, seed), max_tokens=16, stream=stream)
        ended_at.append(time.perf_counter())
        return answer.status_code == 200 and '"error"' not in answer.text

    clients = [asyncio.create_task(is_served(seed)) for seed in range(count)]
    ended, stuck = await asyncio.wait(clients, timeout=_STUCK_AFTER_S)
    for client in stuck:
        client.cancel()
    failed, retries = sum(not each.result() for each in ended), await gateway.metric("retries_total")
    slowest_s = max(ended_at, default=began_at) - began_at
    print(f"| {label} | {count} | {failed} | {len(stuck)} | {retries:.0f} | {slowest_s:.1f} |", flush=True)


async def router_for(rig, engines, flags):
    arguments = [f"--{each.config.role}={each.spec}" for each in engines]
    arguments += [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    gateway = await rig.router_process(*arguments, "--probe-interval=1")
    await gateway.until("state", ["ready"] * len(engines))
    return gateway


async def dead_and_failing(rig, connector):
    prefill, decode, flags = await split_engines(rig, connector, 2, 2, time_scale=1)
    gateway = await router_for(rig, prefill + decode, flags)
    await prefill[0].stop()
    decode[0].faults.fail_status = 500
    await report(f"`{connector}`: a dead prefill, a failing decode", gateway, 30, stream=False)


async def hung(rig, kind):
    engines = await rig.engines(4, kind=kind, time_scale=1)
    gateway = await router_for(rig, engines, {})
    engines[0].faults.hang = True
    await report(f"One of four {kind} workers hung", gateway, 48, stream=True)


async def main():
    print("| Case | Requests | Failed | Stuck | Retries | Slowest, s |\n|---|---|---|---|---|---|")
    for case, variants in ((dead_and_failing, CONNECTORS), (hung, ("vllm", "sglang"))):
        for variant in variants:
            async with AsyncExitStack() as stack:
                await case(Rig(stack, None), variant)


if __name__ == "__main__":
    uvloop.run(main())
