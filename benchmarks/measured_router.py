"""A router that reports its own CPU time and longest event-loop stall, once for each line on stdin."""

import asyncio
import gc
import json
import sys
import time

import uvloop

from kvrouter.router.app.run import run_router
from kvrouter.router.config.load import load_settings

_TICK_S = 0.001


class StallWatch:
    def __init__(self):
        self.longest_s = self.longest_in_checkpoint_s = 0.0

    async def run(self, store):
        while True:
            before, was_checkpointing = time.perf_counter(), store.is_checkpointing
            await asyncio.sleep(_TICK_S)
            stall_s = time.perf_counter() - before - _TICK_S
            self.longest_s = max(self.longest_s, stall_s)
            if was_checkpointing or store.is_checkpointing:
                self.longest_in_checkpoint_s = max(self.longest_in_checkpoint_s, stall_s)

    def take(self):
        figures = {"stall_s": self.longest_s, "checkpoint_stall_s": self.longest_in_checkpoint_s}
        self.longest_s = self.longest_in_checkpoint_s = 0.0
        return figures


async def main(flags):
    gc.freeze()  # As `kvrouter serve` does.
    began_at, watch = time.perf_counter(), StallWatch()
    async with run_router(load_settings(flags, {})) as running:
        await asyncio.sleep(0.05)  # A stall while the parts start is not what we measure.
        watching = (
            asyncio.create_task(watch.run(running.router.store)) if "--watch-stalls" in sys.argv else None
        )
        while running.router.why_not_ready():  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        facts = {"url": running.url, "ready_s": time.perf_counter() - began_at}
        while True:
            print(json.dumps({**facts, "cpu_s": time.process_time(), **watch.take()}), flush=True)
            if not await asyncio.to_thread(sys.stdin.readline):
                break
        if watching:
            watching.cancel()


if __name__ == "__main__":
    uvloop.run(main(json.loads(sys.argv[1])))
