"""Whether a router levels off under ever-new prompts, clients that leave and worker churn.

python -m benchmarks.soak [--minutes 10] [--rate 15]
It reads the router's process metrics, so it needs Linux.
"""

import argparse
import asyncio
import itertools
import random
import statistics
import sys
import time
from collections import Counter
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import uvloop
from prometheus_client.parser import text_string_to_metric_families

from kvrouter.router.protocol.apis import APIS
from kvrouter.simulator.config import CONNECTORS
from kvrouter.simulator.tokenizer import write_tokenizer
from tests.support.bodies import body_for
from tests.support.process import Command
from tests.support.rig import Rig, free_port, words
from tests.support.waiting import eventually

_MODELS = (*CONNECTORS, "unsplit")
_PERIODS = 10
_SAMPLES_PER_PERIOD = 20
_CHURN_S = 3.0
_KILL_EVERY = 5
_LEAVING_SHARE = 0.2
# How far the last three periods may lie above the three before them.
_ALLOWED_GROWTH = {"RSS, MiB": 0.02, "Sockets and files": 0.1, "Redis keys": 0.1, "Metric series": 0.1}
_LOAD = ("open_requests", "inflight_requests", "pending_prefill_tokens", "active_blocks")


class Fleet:
    """One process of two engines for each model. A worker never has the same name twice."""

    def __init__(self, rig, gateway, notify):
        self.changes = Counter()
        self._rig, self._admin, self._notify = rig, gateway.admin, notify
        self._folder = rig.stack.enter_context(TemporaryDirectory())  # A killed process cannot tidy up.
        self._numbers = itertools.count()
        self._processes, self._workers = {}, {model: {} for model in _MODELS}

    async def start(self, model):
        shape = ["--workers", "2"]
        if model in CONNECTORS:
            shape = ["--prefill", "1", "--decode", "1", "--connector", model]
        # Small caches are full within the first period, so what grows after that is a leak.
        flags = ["--port", "0", "--num-blocks", "256", "--lmcache-notify", self._notify, "--model", model]
        process = await Command.start(self._rig.stack, "simulate", *shape, *flags, TMPDIR=self._folder)
        printed = (await process.line_with("kvrouter serve")).split()[2:6]
        self._processes[model] = process
        for flag, spec in zip(printed[::2], printed[1::2], strict=True):
            url, *keys = spec.split(",")
            await self._add(model, {"url": url, "role": flag[2:], **dict(key.split("=") for key in keys)})

    async def _add(self, model, keys):
        name = f"{model}-{next(self._numbers)}"
        (await self._admin.post("/admin/workers", json={**keys, "name": name})).raise_for_status()
        self._workers[model][name] = keys
        self.changes["added"] += 1

    async def _remove(self, model, name):
        (await self._admin.delete(f"/admin/workers/{name}")).raise_for_status()
        self.changes["removed"] += 1
        return self._workers[model].pop(name)

    async def churn(self, until):
        chance = random.Random(0)
        for turn in itertools.count(1):
            await asyncio.sleep(_CHURN_S)
            if time.monotonic() > until:
                return
            model = chance.choice(_MODELS)
            if turn % _KILL_EVERY:
                await self._add(model, await self._remove(model, chance.choice(list(self._workers[model]))))
                continue
            dead = list(self._workers[model])
            await self._processes[model].kill()
            self.changes["killed"] += len(dead)
            # The model stays, as in a rollout. Loading its tokenizer anew could fill another malloc arena.
            await self.start(model)
            for name in dead:
                await self._remove(model, name)


class Traffic:
    def __init__(self, gateway):
        self.outcomes = Counter()
        self._http = gateway.http
        self._chance = random.Random(1)

    async def run(self, rate, until):
        async with asyncio.TaskGroup() as requests:
            for number in itertools.count():
                if time.monotonic() > until:
                    return
                requests.create_task(self._request(number))
                await asyncio.sleep(self._chance.expovariate(rate))

    async def _request(self, number):
        chance = self._chance
        path, model = chance.choice(list(APIS)), chance.choice(_MODELS)
        prompt = f"{words(40, chance.randrange(4))} {words(chance.randint(20, 200), number)}"
        body = body_for(path, prompt, 8, model=model, stream=chance.random() < 0.5)
        if chance.random() < 0.1:
            body["cache_salt"] = f"salt-{number}"
        if chance.random() < 0.02:
            body["model"] = f"unknown-{number}"
        leaves_after_s = chance.uniform(0.005, 0.1) if chance.random() < _LEAVING_SHARE else None
        try:
            async with asyncio.timeout(leaves_after_s):
                reply = await self._http.post(path, json=body, headers={"x-request-id": f"soak-{number}"})
            self.outcomes[reply.status_code] += 1
        except TimeoutError:
            self.outcomes["left"] += 1
        except httpx.TransportError as error:
            self.outcomes[type(error).__name__] += 1


async def sample(gateway, redis):
    families = text_string_to_metric_families((await gateway.admin.get("/metrics")).text)
    series = [each for family in families for each in family.samples]
    values = {each.name: each.value for each in series}
    return {
        "RSS, MiB": values["process_resident_memory_bytes"] / 2**20,
        "Sockets and files": values["process_open_fds"],
        "Redis keys": await redis.call("DBSIZE"),
        "Metric series": len(series),
    }


async def watch(gateway, redis, traffic, seconds):
    """Print and return the median of each figure in each period."""
    print(f"{'Until, s':>10}{'Requests':>10}", *(f"{name:>18}" for name in _ALLOWED_GROWTH), flush=True)
    began_at, step_s, periods = time.monotonic(), seconds / _PERIODS / _SAMPLES_PER_PERIOD, []
    for period in range(_PERIODS):
        samples = []
        for step in range(period * _SAMPLES_PER_PERIOD, (period + 1) * _SAMPLES_PER_PERIOD):
            await asyncio.sleep(began_at + (step + 1) * step_s - time.monotonic())
            samples.append(await sample(gateway, redis))
        periods.append({name: statistics.median(each[name] for each in samples) for name in _ALLOWED_GROWTH})
        figures = (f"{value:18.1f}" for value in periods[-1].values())
        print(f"{time.monotonic() - began_at:10.0f}{traffic.outcomes.total():10}", *figures, flush=True)
    return periods


def growth_in(periods):
    for name, allowed in _ALLOWED_GROWTH.items():
        before, after = (
            statistics.mean(each[name] for each in run) for run in (periods[-6:-3], periods[-3:])
        )
        if after > before * (1 + allowed):
            yield f"{name} grew from {before:.1f} to {after:.1f}"


async def load_left(gateway):
    load = {}

    async def is_idle():
        load.update({name: await gateway.metric(name) for name in _LOAD})
        # These are the engines' own: Mooncake holds a stranded hand-off's blocks for 8 minutes.
        load["active_blocks"] -= await gateway.metric("unseen_blocks")
        await asyncio.sleep(0.5)
        return not any(load.values())

    with suppress(AssertionError):
        await eventually(is_idle, within=60)
    print(
        "Load at the end:", load, "\nBlocks that engines still hold:", await gateway.metric("unseen_blocks")
    )
    return [f"{name} ended at {value:g}" for name, value in load.items() if value]


async def main(seconds, rate):
    async with AsyncExitStack() as stack:
        rig, notify = Rig(stack, None), f"tcp://127.0.0.1:{free_port()}"
        redis = await rig.redis()
        tokenizer = write_tokenizer(Path(stack.enter_context(TemporaryDirectory())))
        flags = ("--redis", redis.url, "--lmcache-notify", notify, "--tokenizer", str(tokenizer))
        router = await Command.start(stack, "serve", "--port", "0", "--bypass", "never", *flags)
        gateway = await rig.gateway(await router.url())
        fleet, traffic = Fleet(rig, gateway, notify), Traffic(gateway)
        for model in _MODELS:
            await fleet.start(model)
        await gateway.ready()

        print(f"A router, Redis and {2 * len(_MODELS)} simulated engines; medians of each period")
        until = time.monotonic() + seconds
        periods, *_ = await asyncio.gather(
            watch(gateway, redis, traffic, seconds), traffic.run(rate, until), fleet.churn(until)
        )
        print("Requests:", dict(traffic.outcomes), "\nWorkers:", dict(fleet.changes))
        faults = [*growth_in(periods), *await load_left(gateway)]
        if traffic.outcomes[200] < traffic.outcomes.total() / 2:
            faults.append("most requests failed, so the run shows nothing")
        faults += [f"the router logged {line}" for line in router.lines if '"level": "error"' in line][:3]
    print(*(f"FAILED: {fault}" for fault in faults) if faults else ["Everything levelled off."], sep="\n")
    return bool(faults)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--rate", type=float, default=15, help="Requests a second.")
    options = parser.parse_args()
    sys.exit(uvloop.run(main(options.minutes * 60, options.rate)))
