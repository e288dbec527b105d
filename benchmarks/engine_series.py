"""What `/metrics/engines` and `/metrics` cost for a large fleet, whose workers have recorded scrapes."""

import argparse
import asyncio
import gc
import logging
import random
import re
import time
from itertools import cycle
from types import SimpleNamespace

import uvloop

from benchmarks.stalls import longest_turn
from kvrouter.router.api.metrics import render_engines
from kvrouter.router.app.router import Router
from kvrouter.router.config.load import load_settings
from kvrouter.router.engines.scrapes import Scrape
from kvrouter.router.exporters.engine_series import unified_parts
from kvrouter.router.exporters.exposition import as_text
from kvrouter.router.workers.worker import Rank
from tests.support.publisher import removed, stored
from tests.support.ranks import feed, new_rank, prompt
from tests.support.scrapes import kind_of, recorded_scrape, scraped

_RECORDINGS = ("nixl-decode", "sglang-decode")
_VALUE = re.compile(r"(?m)(?<=[0-9])\.0$")


async def show(label, job):
    """The CPU time is the whole process's, so it includes the thread that compresses."""
    began = time.process_time()
    parts, turn_s = await longest_turn(job)
    size = f", {sum(map(len, parts)) / 1e6:.1f} MB" if parts else ""
    print(f"  {label}: {time.process_time() - began:.2f} s of CPU, longest turn {turn_s * 1000:.0f} ms{size}")


def scrape_again(workers, bodies, chance, has_own_lines):
    """Gives the workers new values and, if `has_own_lines`, a label that no other worker has."""
    versions = {
        name: _VALUE.sub(lambda _: f"{chance.randrange(100)}.0", body) for name, body in bodies.items()
    }
    for worker, name in zip(workers, cycle(_RECORDINGS)):
        own = f'host_info{{id="{worker.id}"}} 1.0\n' if has_own_lines else ""
        worker.scrapes.last = Scrape((versions[name] + own).encode())


async def as_samples(workers):
    async for _ in unified_parts(workers):
        pass


def used_rank(worker):
    """It has had a hit and an eviction, so that it has the series of the cache ages."""
    state, asked = new_rank(block_size=4), prompt(range(9))
    feed(state, stored([1, 2], range(8)))
    entry = state.book(asked, 1, (1, 0.1), state.ages.hit_depths(asked))
    state.load.prefilled(entry, 1)
    feed(state, removed(2, 1), now=2)
    return Rank(worker, 0, state)


async def own_series(workers):
    for worker in workers:
        worker.ranks = [used_rank(worker)]
    router = Router(load_settings({}, {}))
    router.fleet.monitors = {each.id: SimpleNamespace(worker=each) for each in workers}
    assert router.fleet.catalog.base_models
    gc.freeze()  # As a router does when many ranks have joined.

    async def read():
        return await as_text(await router.own_metrics.families())

    await asyncio.sleep(0.2)  # Its housekeeping meets the workers.
    await show("/metrics", read())
    router.fleet.monitors = {}
    await router.close()


async def main(options):
    bodies, chance = {name: recorded_scrape(name) for name in _RECORDINGS}, random.Random(0)
    for size in options.workers:
        print(f"{size:,} workers")
        names = zip(range(size), cycle(_RECORDINGS))
        workers = [scraped("", f"10.0.{number}.1-8000", kind_of(name)) for number, name in names]
        for has_own_lines in (False, True) if options.slow else (False,):
            layouts, whose = {}, ", each with a line of its own" if has_own_lines else ""
            for label, compress in (("first reading", False), ("later", False), ("later, gzipped", True)):
                scrape_again(workers, bodies, chance, has_own_lines)
                await show(f"/metrics/engines{whose}, {label}", render_engines(workers, layouts, compress))
        if options.slow:
            await show("the same series for OTLP", as_samples(workers))
        await own_series(workers)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[16, 128, 1024])
    parser.add_argument("--slow", action="store_true", help="add the cases in which every scrape is parsed")
    logging.disable()
    gc.freeze()  # As `kvrouter serve` does.
    gc.set_threshold(10_000)
    uvloop.run(main(parser.parse_args()))
