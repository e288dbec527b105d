"""What `/metrics/engines` costs for a large fleet, each worker of which has a recorded scrape."""

import argparse
import asyncio
import gc
import gzip
import time
from itertools import cycle

import uvloop

from kvrouter.router.exporters.engine_series import unified_parts, unified_text
from tests.support.scrapes import kind_of, recorded_scrape, scraped


async def measure(read, workers):
    """The result, its CPU time, and the most CPU time between two turns of the event loop."""
    task, began, longest = asyncio.create_task(read(workers)), time.thread_time(), 0.0
    while not task.done():
        before = time.thread_time()
        await asyncio.sleep(0)
        longest = max(longest, time.thread_time() - before)
    return task.result(), f"{time.thread_time() - began:.2f} s of CPU, longest turn {longest * 1000:.0f} ms"


async def count_samples(workers):
    return sum([len(family.samples) async for part in unified_parts(workers) for family in part])


async def main(sizes):
    bodies = {name: recorded_scrape(name).encode() for name in ("nixl-decode", "sglang-decode")}
    for size in sizes:
        names = zip(range(size), cycle(bodies))
        workers = [scraped(bodies[name], f"10.0.{number}.1-8000", kind_of(name)) for number, name in names]
        parts, cost = await measure(unified_text, workers)
        text = b"".join(parts)
        print(f"{size} workers: {len(text) / 1e6:.1f} MB, {len(gzip.compress(text, 1)) / 1e6:.1f} MB gzipped")
        print(f"  as text: {cost}")
        samples, cost = await measure(count_samples, workers)
        print(f"  as {samples:,} samples for OTLP: {cost}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[16, 128, 1024])
    gc.freeze()  # As `kvrouter serve` does.
    gc.set_threshold(10_000)
    uvloop.run(main(parser.parse_args().workers))
