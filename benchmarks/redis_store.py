"""What keeping a large index in Redis costs: python -m benchmarks.redis_store [--ranks 16] [--rate N]"""

import argparse
import asyncio
import json
import random
import re
import sys
import time
from collections import deque
from contextlib import AsyncExitStack

import uvloop

from benchmarks.figures import show
from benchmarks.processes import kill, spawn
from tests.support.publisher import payload
from tests.support.rig import Rig
from tests.support.stub import reply

BLOCK_SIZE = 16
GENERATED_BLOCKS = 16


def make_batches(capacity, total, seed):
    """One rank's events as vLLM sends them, with the blocks that each batch stores.

    A prompt of 32 to 512 blocks comes in one event, and each generated block in a batch of its own.
    Once the cache is full, the oldest request's blocks are evicted, last first, one to an event.
    """
    chance, cached, size, made = random.Random(seed), deque(), 0, 0
    text = chance.choices(range(150_000), k=100_000)
    common = {"block_size": BLOCK_SIZE, "lora_id": None, "medium": "GPU", "lora_name": None, "group_idx": 0}
    while made < total:
        chain = []
        for count in [chance.randint(32, 512), *[1] * GENERATED_BLOCKS]:
            events = []
            for _ in range(size + count - capacity):
                evicted = [cached[0].pop()]
                events.append(
                    {"type": "BlockRemoved", "block_hashes": evicted, "medium": "GPU", "group_idx": 0}
                )
                if not cached[0]:
                    cached.popleft()
            size, made = min(capacity, size + count), made + count
            hashes, start = [chance.getrandbits(64) for _ in range(count)], chance.randrange(90_000)
            token_ids = [chance.randrange(150_000), *text[start : start + count * BLOCK_SIZE - 1]]
            stored = {
                "block_hashes": hashes,
                "parent_block_hash": chain[-1] if chain else None,
                "token_ids": token_ids,
            }
            events.append({"type": "BlockStored", **stored, **common, "extra_keys": [None] * count})
            chain += hashes
            yield count, payload(*events)
        cached.append(chain)


class MeasuredRouter:
    @classmethod
    async def start(cls, rig, flags, watch_stalls):
        self, pipe = cls(), asyncio.subprocess.PIPE
        arguments = [json.dumps({"port": "0", **flags}), *["--watch-stalls"] * watch_stalls]
        command = [sys.executable, "-m", "benchmarks.measured_router", *arguments]
        self.process = await spawn(rig.stack, *command, stdin=pipe, stderr=pipe)
        self.at_start = json.loads(await self.process.stdout.readline())
        self.gateway = await rig.gateway(self.at_start["url"])
        return self

    async def report(self):
        self.process.stdin.write(b"\n")
        return json.loads(await self.process.stdout.readline())

    async def until_done(self, batches):
        while True:
            [worker] = await self.gateway.workers()
            positions = [
                (rank["stored"] or {"stored_seq": rank["events"]["last_seq"]})["stored_seq"]
                for rank in worker["ranks"]
            ]
            if positions == [len(each) - 1 for each in batches]:
                assert not any(rank["events"]["resets"] for rank in worker["ranks"])
                return worker
            await asyncio.sleep(0.2)


async def publish(publishers, batches, rate):
    """The ranks take turns. `rate` is in blocks a second, or 0 for as fast as possible."""
    began_at, sent = time.monotonic(), 0
    for position in range(max(map(len, batches))):
        for publisher, own in zip(publishers, batches, strict=True):
            if position < len(own):
                sent += own[position][0]
                publisher.send_payload(own[position][1])
                await asyncio.sleep(max(0, began_at + sent / rate - time.monotonic()) if rate else 0)


async def used_memory(redis):
    return int(re.search(rb"used_memory:(\d+)", await redis.call("INFO", "memory"))[1])


class Bench:
    """One worker whose ranks publish the batches, and a Redis."""

    @classmethod
    async def start(cls, stack, batches, rate):
        self = cls()
        self.rig, self._batches, self._rate = Rig(stack, None), batches, rate
        self._publishers = [self.rig.publisher() for _ in batches]
        sources = {rank: {"endpoint": each.endpoint} for rank, each in enumerate(self._publishers)}
        routes = {"/kv_event_sources": reply(sources), "/metrics": reply("process_start_time_seconds 1\n")}
        self._worker = await self.rig.stub(routes=routes)
        self.redis = await self.rig.redis()
        return self

    async def router(self, with_redis, watch_stalls):
        flags = {"worker": [self._worker.url], "redis": self.redis.url if with_redis else None}
        return await MeasuredRouter.start(self.rig, flags, watch_stalls)

    async def ingest(self, *routers):
        """Returns each router's CPU seconds, and its report."""
        for publisher in self._publishers:
            await publisher.subscribed(len(routers))
        before = [await router.report() for router in routers]
        await publish(self._publishers, self._batches, self._rate)

        async def finish(router, earlier):
            await router.until_done(self._batches)
            report = await router.report()
            return report["cpu_s"] - earlier["cpu_s"], report

        return await asyncio.gather(*map(finish, routers, before))


async def measure_cpu(batches, rate):
    """Both routers follow the same events at the same time, so the machine's moods touch both alike."""
    async with AsyncExitStack() as stack:
        bench = await Bench.start(stack, batches, rate)
        routers = [await bench.router(with_redis, watch_stalls=False) for with_redis in (False, True)]
        (without, _), (with_redis, _) = await bench.ingest(*routers)
        stored = sum(count for own in batches for count, _ in own)
        return {
            "Ingest CPU per stored block without Redis, µs": without / stored * 1e6,
            "Ingest CPU with Redis over that without": with_redis / without,
        }


async def measure_storing(batches, rate):
    """Watching for stalls takes CPU itself, so this is a run of its own."""
    async with AsyncExitStack() as stack:
        bench = await Bench.start(stack, batches, rate)
        router = await bench.router(with_redis=True, watch_stalls=True)
        empty, samples = await used_memory(bench.redis), []
        ingesting = asyncio.create_task(bench.ingest(router))
        while not (await asyncio.wait([ingesting], timeout=0.1))[0]:
            samples.append(await used_memory(bench.redis) - empty)
        [(_, report)], [blocks] = ingesting.result(), await router.gateway.each("cached_blocks")
        figures = {
            "Checkpoints written": await router.gateway.metric("checkpoints_total"),
            "Longest stall during a checkpoint, ms": report["checkpoint_stall_s"] * 1000,
            "Longest stall at any time of the ingest, ms": report["stall_s"] * 1000,
            "Redis memory per block at the end, bytes": (await used_memory(bench.redis) - empty) / blocks,
            "Redis memory per block, highest sample, bytes": max(samples) / blocks,
        }
        await kill(router.process)
        restored = await bench.router(with_redis=True, watch_stalls=True)
        assert await restored.gateway.each("cached_blocks") == [blocks]
        return figures | {
            "A new router is ready, with every block, after s": restored.at_start["ready_s"],
            "Longest stall while restoring, ms": restored.at_start["stall_s"] * 1000,
        }


async def main(options):
    capacity = options.blocks // options.ranks
    batches = [
        list(make_batches(capacity, int(capacity * options.turnover), rank)) for rank in range(options.ranks)
    ]
    stored = sum(count for own in batches for count, _ in own)
    pace = f"{options.rate:,} blocks a second" if options.rate else "full speed"
    print(f"{capacity * options.ranks:,} blocks over {options.ranks} ranks; {stored:,} stored at {pace}")
    for measure in (measure_cpu, measure_storing):
        show([await measure(batches, options.rate) for _ in range(options.repeats)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=1_000_000)
    parser.add_argument("--ranks", type=int, default=16)
    parser.add_argument(
        "--turnover", type=float, default=2.5, help="blocks stored, as a multiple of --blocks"
    )
    parser.add_argument(
        "--rate", type=int, default=50_000, help="blocks stored a second; 0 is as fast as possible"
    )
    parser.add_argument("--repeats", type=int, default=3)
    uvloop.run(main(parser.parse_args()))
