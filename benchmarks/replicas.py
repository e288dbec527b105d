"""How soon replicas see each other's work, and recover from a death: python -m benchmarks.replicas"""

import asyncio
import statistics
import time
from contextlib import AsyncExitStack

import uvloop

from benchmarks.figures import show
from tests.support.rig import Rig, tokens, warm
from tests.support.waiting import eventually

_REPEATS = 5
_REQUESTS = 100


async def seconds_until(condition):
    began_at = time.perf_counter()
    await eventually(condition, within=60)
    return time.perf_counter() - began_at


async def sight_delays_ms(sender, watcher, engine):
    """From the engine having a request to the other replica's admin API showing it: an upper bound."""
    delays = []
    for seed in range(_REQUESTS):
        request = sender.begin(tokens(2000, seed), stream=True)
        while len(engine.requests) <= seed:  # noqa: ASYNC110
            await asyncio.sleep(0)
        arrived_at = time.perf_counter()
        while await watcher.each("inflight_requests") != [1]:
            pass
        delays.append((time.perf_counter() - arrived_at) * 1000)
        request.cancel()
        await watcher.until("inflight_requests", [0])
    return delays


async def measure():
    async with AsyncExitStack() as stack:
        rig = Rig(stack, None)
        redis, engine = await rig.redis(), await rig.engine(replay=False, usage_gauge=False)
        flags = ("--redis", redis.url, "--worker", engine.url, "--probe-interval", "1")
        first = await rig.router_process(*flags)
        await eventually(first.holds_lease)
        second = await rig.router_process(*flags)
        engine.pause()
        delays = await sight_delays_ms(first, second, engine)

        first.begin(tokens(2000, 0), stream=True)
        await second.until("inflight_requests", [1])
        await first.command.kill()

        async def is_unbooked():
            return await second.each("inflight_requests") == [0]

        unbooked_s, takeover_s = await asyncio.gather(
            seconds_until(is_unbooked), seconds_until(second.holds_lease)
        )
        engine.resume()
        for seed in range(10):
            await warm(engine, prompt=tokens(6000, seed))
        await second.until_stored()
        await redis.kill()
        await second.until_store("state", "down")
        await redis.start()
        return {
            "A request shows on the other replica, median, ms": statistics.median(delays),
            f"The same, highest of {_REQUESTS}, ms": max(delays),
            "A killed replica's bookings are gone after s": unbooked_s,
            "Its lease is taken over, on an idle engine, after s": takeover_s,
            "A Redis that returns empty is refilled after s": await seconds_until(
                lambda: redis.keys("*:head")
            ),
        }


async def main():
    print("Two router processes and a simulated engine")
    show([await measure() for _ in range(_REPEATS)])


if __name__ == "__main__":
    uvloop.run(main())
