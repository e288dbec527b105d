"""Requests lost when workers die, fail, hang or pause, at the defaults: python -m benchmarks.failover"""

import asyncio
import signal
import time
from contextlib import AsyncExitStack

import uvloop

from tests.support.fleets import CONNECTORS, split_engines
from tests.support.process import Command
from tests.support.rig import Rig, tokens
from tests.support.waiting import eventually

_STUCK_AFTER_S = 30
_PAUSE_S = 60


async def is_served(gateway, seed, stream, max_tokens=16):
    """Returns when it ended, if it was served whole."""
    body = {"model": "sim", "prompt": tokens(600, seed), "max_tokens": max_tokens, "stream": stream}
    answer = await gateway.http.post("/v1/completions", json=body, timeout=None)
    is_whole = not stream or answer.text.count('"text"') == max_tokens
    return answer.status_code == 200 and '"error"' not in answer.text and is_whole and time.perf_counter()


async def report(label, gateway, clients):
    began_at = time.perf_counter()
    ended, stuck = await asyncio.wait(clients, timeout=_STUCK_AFTER_S)
    for client in stuck:
        client.cancel()
    failed, retries = sum(not each.result() for each in ended), await gateway.metric("retries_total")
    slowest_s = max([began_at, *(each.result() for each in ended)]) - began_at
    print(
        f"| {label} | {len(clients)} | {failed} | {len(stuck)} | {retries:.0f} | {slowest_s:.1f} |",
        flush=True,
    )


def begin(gateway, seeds, stream, **options):
    return [asyncio.create_task(is_served(gateway, seed, stream, **options)) for seed in seeds]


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
    await report(
        f"`{connector}`: a dead prefill, a failing decode", gateway, begin(gateway, range(30), False)
    )


async def hung(rig, kind):
    engines = await rig.engines(4, kind=kind, time_scale=1)
    gateway = await router_for(rig, engines, {})
    engines[0].faults.hang = True
    await report(f"One of four {kind} workers hung", gateway, begin(gateway, range(48), True))


async def paused(rig, fleet):
    """The slowest is counted from the end of the pause."""
    engines = await Command.start(rig.stack, "simulate", "--port=0", *fleet.split())
    workers = (await engines.line_with("kvrouter serve")).partition("kvrouter serve")[2].split()
    gateway = await rig.router_process(*workers, "--probe-interval=1")
    await gateway.until("state", ["ready"] * 4)
    clients = begin(gateway, range(12), True, max_tokens=500)

    async def all_flow():
        return await gateway.metric("time_to_first_token_seconds_count") == len(clients)

    await eventually(all_flow)
    engines.process.send_signal(signal.SIGSTOP)
    states = set()
    for second in range(_PAUSE_S):
        if second % 3 == 0:
            clients += begin(gateway, [100 + second], stream=second % 2 == 0)
        await asyncio.sleep(1)
        states.update(await gateway.each("state"))
    engines.process.send_signal(signal.SIGCONT)
    await report(
        f"`{fleet}`, all paused for {_PAUSE_S} s; states seen: {', '.join(states)}", gateway, clients
    )


async def main():
    print("| Case | Requests | Failed | Stuck | Retries | Slowest, s |\n|---|---|---|---|---|---|")
    fleets = ("--workers 4", "--workers 4 --engine sglang", "--connector nixl", "--connector sglang")
    for case, variants in ((dead_and_failing, CONNECTORS), (hung, ("vllm", "sglang")), (paused, fleets)):
        for variant in variants:
            async with AsyncExitStack() as stack:
                await case(Rig(stack, None), variant)


if __name__ == "__main__":
    uvloop.run(main())
