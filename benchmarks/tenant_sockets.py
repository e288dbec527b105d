"""Tenants' shares and limits through real routers and simulated engines: python -m benchmarks.tenant_sockets

The engines run 8 requests at once and are slowed down, so that the machine has little to do.
"""

import argparse
import asyncio
import time
from collections import Counter
from contextlib import AsyncExitStack, closing
from itertools import count, product
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import msgspec
import uvloop

from benchmarks.paced_engine import allow_many_sockets
from kvrouter.router.http.address import Address
from kvrouter.router.http.pool import ConnectionPool
from tests.support.rig import Rig, tokens, until_acquainted
from tests.support.tenants import write_tenants

_ENGINE = {"time_scale": 3, "max_running": 8, "keep_requests": 0}
_FLOODS = {"long prompts": (3000, 4), "long replies": (100, 40)}
_LIGHT = 200, 1  # One token, so that a whole reply shows the time to its first.
_LIGHT_RATE = 1.0
_OVERLOAD = 5
_ROW = "{:10.2f}{:7.2f}{:8.2f}{:9.2f}{:8.2f}"
_seeds = count()


class Clients:
    def __init__(self, stack, gateways, engines, stream):
        self._pool = stack.enter_context(closing(ConnectionPool()))
        self._addresses = [Address("http", "127.0.0.1", each.http.base_url.port) for each in gateways]
        self._engines = engines
        self._stream = stream
        self.most_in_engines = 0
        self._random = Random(1)
        self.served = []
        """The tenant, start, first byte and end of each request that got a 200."""

    async def ask(self, tenant, size):
        body = {"prompt": tokens(size[0], next(_seeds)), "max_tokens": size[1], "stream": self._stream}
        headers = [(b"authorization", f"Bearer key-of-{tenant}".encode())]
        began_at, address = time.monotonic(), self._random.choice(self._addresses)
        response = await self._pool.request(
            address, "POST", "/v1/completions", headers, msgspec.json.encode(body)
        )
        with closing(response):
            await response.read()
            first_at = time.monotonic()
            await response.read_all(2**20)
        if response.status == 200:
            self.served.append((tenant, began_at, first_at, time.monotonic()))

    async def send(self, duration_s, *flows):
        """Each flow is a tenant, a size and a rate. Requests that are open at the end are cancelled."""

        async def flow(tenant, size, rate):
            while True:
                tasks.append(asyncio.create_task(self.ask(tenant, size)))
                self.sent[tenant] += 1
                self.most_in_engines = max(
                    self.most_in_engines, sum(each.open_requests for each in self._engines)
                )
                await asyncio.sleep(self._random.expovariate(rate))

        self.served, self.sent, self.began_at = [], Counter(), time.monotonic()
        tasks = [asyncio.create_task(flow(*each)) for each in flows]
        await asyncio.sleep(duration_s)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def rate(self, tenant):
        """Over the last two thirds of the run."""
        span_s = (time.monotonic() - self.began_at) * 2 / 3
        return sum(each[0] == tenant and each[3] > time.monotonic() - span_s for each in self.served) / span_s

    def p90_first_byte_s(self, tenant):
        """A request that was never served counts as the slowest."""
        waits = sorted(each[2] - each[1] for each in self.served if each[0] == tenant)
        place = int(0.9 * self.sent[tenant])
        return waits[place] if place < len(waits) else float("inf")


async def start(stack, is_split, replicas, stream, **tenants):
    rig = Rig(stack, None)
    engines = await (rig.pair(**_ENGINE) if is_split else rig.engines(2, **_ENGINE))
    flags = [f"--{each.config.role}={each.spec}" for each in engines]
    flags += ["--probe-interval=1", "--bypass=auto", "--log-level=info", "--access-log=false"]
    if tenants:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        flags.append(f"--config={write_tenants(folder / 'router.yaml', **tenants)}")
    if replicas > 1:
        flags.append(f"--redis={(await rig.redis()).url}")
    gateways = [await rig.router_process(*flags) for _ in range(replicas)]
    if replicas > 1:
        await until_acquainted(*gateways)
    return Clients(stack, gateways, engines, stream)


async def share_row(is_split, flood, stream, replicas, duration_s):
    size, light = _FLOODS[flood], ("light", _LIGHT, _LIGHT_RATE)
    async with AsyncExitStack() as stack:
        clients = await start(stack, is_split, replicas, stream)
        await clients.send(duration_s / 4, light)
        alone_s = sorted(each[2] - each[1] for each in clients.served)[int(0.9 * len(clients.served))]
        await clients.send(duration_s / 2, ("a", size, 12))
        capacity = clients.rate("a")
    async with AsyncExitStack() as stack:
        clients = await start(stack, is_split, replicas, stream, light={}, a={"share": 3}, b={})
        await clients.send(duration_s, light, ("b", size, _OVERLOAD * capacity))
        flooded_s = clients.p90_first_byte_s("light")
        await clients.send(2 * duration_s, *((name, size, _OVERLOAD * capacity / 2) for name in "ab"))
        rates = clients.rate("a"), clients.rate("b")
    return _ROW.format(capacity, sum(rates) / capacity, alone_s, flooded_s, rates[0] / rates[1])


async def limit_row(limit, allowed, size):
    """The most that any minute, or any moment, saw over two replicas, as a multiple of the limit."""
    async with AsyncExitStack() as stack:
        clients = await start(stack, False, 2, False, a={limit: allowed}, b={})
        await clients.send(20 if limit == "max_concurrent" else 75, ("a", size, 50))
    if limit == "max_concurrent":
        most = clients.most_in_engines
    else:
        most = max(sum(at <= each[1] < at + 60 for each in clients.served) for _, at, *_ in clients.served)
    return (
        f"{limit} of {allowed}, two replicas: {most * (sum(size) if 'tokens' in limit else 1) / allowed:.2f}"
    )


async def main(options):
    print(f"{'Simulated engines':48}Light's p90 first byte, s")
    print(f"{'':32}Requests/s   Kept   Alone  Flooded  3 to 1")
    for shape, flood, mode in product(options.fleets, options.floods, options.modes):
        row = await share_row(shape == "split", flood, mode == "streamed", options.replicas, options.duration)
        print(f"{shape:9}{flood:14}{mode:9}{row}", flush=True)
    if options.limits:
        print(await limit_row("max_concurrent", 10, (100, 20)))
        print(await limit_row("requests_per_minute", 100, _LIGHT))
        print(await limit_row("tokens_per_minute", 20_000, _LIGHT))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fleets", nargs="*", choices=("unsplit", "split"), default=["unsplit", "split"])
    parser.add_argument("--floods", nargs="+", choices=_FLOODS, default=[*_FLOODS])
    parser.add_argument("--modes", nargs="+", choices=("streamed", "whole"), default=["streamed", "whole"])
    parser.add_argument("--replicas", type=int, default=1)
    parser.add_argument("--duration", type=float, default=60.0)
    parser.add_argument("--limits", action=argparse.BooleanOptionalAction, default=True)
    allow_many_sockets()
    uvloop.run(main(parser.parse_args()))
