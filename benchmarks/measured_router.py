"""A router that reports its own CPU time and longest event-loop stall, once for each line on stdin."""

import asyncio
import gc
import json
import sys
import time

import uvloop

from router.api.server import run_router
from router.config.load import load_settings

_TICK_S = 0.001


class StallWatch:
    def __init__(self):
        self.longest_s = 0.0

    async def run(self):
        while True:
            before = time.perf_counter()
            await asyncio.sleep(_TICK_S)
            self.longest_s = max(self.longest_s, time.perf_counter() - before - _TICK_S)


async def main(flags):
    gc.freeze()  # As `kvrouter serve` does.
    began_at, watch = time.perf_counter(), StallWatch()
    async with run_router(load_settings(flags, {})) as running:
        await asyncio.sleep(0.05)  # The web server's own start-up is not what we measure.
        watching = asyncio.create_task(watch.run()) if "--watch-stalls" in sys.argv else None
        while running.router.why_not_ready():  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        facts = {"url": running.url, "ready_s": time.perf_counter() - began_at}
        while True:
            print(json.dumps({**facts, "cpu_s": time.process_time(), "stall_s": watch.longest_s}), flush=True)
            watch.longest_s = 0.0
            if not await asyncio.to_thread(sys.stdin.readline):
                break
        if watching:
            watching.cancel()


if __name__ == "__main__":
    uvloop.run(main(json.loads(sys.argv[1])))
