"""What a worker costs while it gets no request: python -m benchmarks.idle_workers

The workers are stubs that serve a recorded vLLM scrape. They are named so that one replica probes them all.
"""

import argparse
import asyncio
import os
import subprocess
import sys
from collections import Counter
from contextlib import AsyncExitStack, suppress
from itertools import count
from pathlib import Path

import httpx
import uvloop

from benchmarks.processes import cpu_seconds, spawn
from kvrouter.router.health.sharing import place_of
from tests.support.process import KVROUTER
from tests.support.rig import Rig, free_port, until_acquainted
from tests.support.scrapes import recorded_scrape
from tests.support.stub import reply
from tests.support.waiting import eventually

_EMPTY_S = 3.0
_SETTLE_S = 6.0


async def start_router(rig, source, redis, key):
    port = free_port()
    flags = ["--host=127.0.0.1", f"--port={port}", "--log-level=error", f"--worker-key={key}"]
    flags += [f"--redis={redis.url}"] if redis else []
    environ = os.environ | {"PYTHONPATH": str(source)}
    process = await spawn(
        rig.stack, sys.executable, KVROUTER, "serve", *flags, stdout=subprocess.DEVNULL, env=environ
    )
    gateway = await rig.gateway(f"http://127.0.0.1:{port}")
    gateway.pid = process.pid

    async def listens():
        with suppress(httpx.TransportError):
            return await gateway.store()

    await eventually(listens)
    return gateway


async def add_workers(routers, workers):
    first, *others = [(await each.store())["replica"] for each in routers]
    names = (f"w{number}" for number in count())
    led_by_first = (name for name in names if all(place_of(first, name) < place_of(o, name) for o in others))
    for (stub, publisher), name in zip(workers, led_by_first, strict=False):
        spec = {"url": stub.url, "role": "worker", "name": name, "events": publisher.endpoint}
        (await routers[0].admin.post("/admin/workers", json=spec)).raise_for_status()
    for router in routers:
        while await router.each("state") != ["ready"] * len(workers):  # noqa: ASYNC110
            await asyncio.sleep(1)


async def cores_of(pids, seconds):
    before = {pid: cpu_seconds(pid) for pid in pids}
    await asyncio.sleep(seconds)
    return {pid: (cpu_seconds(pid) - before[pid]) / seconds for pid in pids}


async def measure(rig, sources, replicas, workers, seconds):
    """The releases run at once, so that other work disturbs them alike. The stubs tell them apart by key."""
    fleets = {}
    for label, source in sources.items():
        redis = await rig.redis() if replicas else None
        routers = [await start_router(rig, source, redis, label) for _ in range(replicas or 1)]
        if redis:
            await until_acquainted(*routers)
        fleets[label] = routers, redis
    pids = [each.pid for routers, redis in fleets.values() for each in (*routers, redis) if each]
    empty = await cores_of(pids, _EMPTY_S)
    for routers, _ in fleets.values():
        await add_workers(routers, workers)

    async def print_rows(case):
        await asyncio.sleep(_SETTLE_S)
        for stub, _ in workers:
            stub.calls.clear()
        cores = await cores_of(pids, seconds)
        costs = {pid: f"{max(0, cores[pid] - empty[pid]) / len(workers) * 1000:.2f}" for pid in pids}
        calls = [(call.headers["authorization"], call.path) for stub, _ in workers for call in stub.calls]
        for label, ((first, *others), redis) in fleets.items():
            paths = Counter(path for key, path in calls if key == f"Bearer {label}")
            cells = [costs[first.pid], " and ".join(costs[each.pid] for each in others)]
            cells.append(costs[redis.pid] if redis else "")
            cells += [f"{each / len(workers) / seconds:.2f}" for each in (paths.total(), paths["/metrics"])]
            print(f"| {case} | {label} | {' | '.join(cells)} |", flush=True)

    await print_rows(f"{replicas} replicas" if replicas else "No Redis")
    if replicas:
        for _, redis in fleets.values():
            redis.freeze()
        await print_rows("Redis frozen")


async def main(options):
    sources = {"this": Path(__file__).parents[1]}
    sources |= {"baseline": options.baseline} if options.baseline else {}
    routes = {"/metrics": reply(recorded_scrape("nixl-decode").replace("nixl", "other"))}
    print(
        f"For each of {options.workers} workers. CPU is in ms a second, beyond that of a fleet without any."
    )
    print("| Case | Release | First replica | Others | Redis | Requests a second | Of those, /metrics |")
    print("|---|---|---|---|---|---|---|")
    async with AsyncExitStack() as stack:
        rig = Rig(stack, None)
        workers = [(await rig.stub(routes=routes), rig.publisher()) for _ in range(options.workers)]
        for replicas in options.replicas:
            async with AsyncExitStack() as inner:
                await measure(Rig(inner, None), sources, replicas, workers, options.seconds)
    print(f"The machine's load was {os.getloadavg()[0]:.1f}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=128)
    parser.add_argument("--replicas", nargs="+", type=int, default=[0, 3], help="0 is one without Redis")
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--baseline", type=Path, help="a checkout of another release, to measure too")
    uvloop.run(main(parser.parse_args()))
