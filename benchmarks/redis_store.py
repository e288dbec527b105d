"""What keeping a large index in Redis costs: python -m benchmarks.redis_store [--ranks 16] [--rate N]"""

import argparse
import asyncio
import json
import random
import re
import statistics
import sys
import time
from collections import deque
from contextlib import AsyncExitStack

import uvloop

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
        self._process = await asyncio.create_subprocess_exec(
            sys.executable,
            "-m",
            "benchmarks.measured_router",
            *arguments,
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
        )
        rig.stack.push_async_callback(self.kill)
        self.at_start = json.loads(await self._process.stdout.readline())
        self.gateway = await rig.gateway(self.at_start["url"])
        return self

    async def report(self):
        self._process.stdin.write(b"\n")
        return json.loads(await self._process.stdout.readline())

    async def kill(self):
        if self._process.returncode is None:
            self._process.kill()
            await self._process.wait()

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
    """The ranks take turns. `rate` is in blocks a second, or None for as fast as possible."""
    began_at, sent = time.monotonic(), 0
    for position in range(max(map(len, batches))):
        for publisher, own in zip(publishers, batches, strict=True):
            if position < len(own):
                sent += own[position][0]
                publisher.send_payload(own[position][1])
                await asyncio.sleep(max(0, began_at + sent / rate - time.monotonic()) if rate else 0)


async def used_memory(redis):
    return int(re.search(rb"used_memory:(\d+)", await redis.call("INFO", "memory"))[1])


async def run_once(batches, rate, with_redis, watch_stalls):
    """Watching for stalls takes CPU itself, so a run measures either those or CPU."""
    async with AsyncExitStack() as stack:
        rig = Rig(stack, None)
        publishers = [rig.publisher() for _ in batches]
        sources = {rank: {"endpoint": each.endpoint} for rank, each in enumerate(publishers)}
        routes = {"/kv_event_sources": reply(sources), "/metrics": reply("process_start_time_seconds 1\n")}
        flags = {"worker": [(await rig.stub(routes=routes)).url]}
        redis = await rig.redis()
        if with_redis:
            flags["redis"] = redis.url
        router = await MeasuredRouter.start(rig, flags, watch_stalls)
        for publisher in publishers:
            await publisher.subscribed()
        empty, before = await used_memory(redis), await router.report()

        async def ingest():
            await publish(publishers, batches, rate)
            return await router.until_done(batches)

        ingesting, samples = asyncio.create_task(ingest()), []
        while not (await asyncio.wait([ingesting], timeout=0.1))[0]:
            samples.append(await used_memory(redis) if watch_stalls else empty)
        after, blocks = await router.report(), ingesting.result()["cached_blocks"]
        figures = {"cpu_s": after["cpu_s"] - before["cpu_s"], "ingest_stall_ms": after["stall_s"] * 1000}
        if with_redis and watch_stalls:
            figures["checkpoints"] = await router.gateway.metric("checkpoints_total")
            figures["bytes_at_end"] = (await used_memory(redis) - empty) / blocks
            figures["bytes_at_peak"] = (max(samples) - empty) / blocks
            await router.kill()
            restored = await MeasuredRouter.start(rig, flags, watch_stalls)
            assert await restored.gateway.each("cached_blocks") == [blocks]
            figures["restore_s"] = restored.at_start["ready_s"]
            figures["restore_stall_ms"] = restored.at_start["stall_s"] * 1000
        return figures


def show(label, values, unit=""):
    print(
        f"{label:52} {statistics.median(values):7.2f}{unit}  ({min(values):.2f} to {max(values):.2f})",
        flush=True,
    )


async def main(options):
    capacity = options.blocks // options.ranks
    batches = [
        list(make_batches(capacity, int(capacity * options.turnover), rank)) for rank in range(options.ranks)
    ]
    stored = sum(count for own in batches for count, _ in own)
    pace = f"{options.rate:,} blocks a second" if options.rate else "full speed"
    print(f"{capacity * options.ranks:,} blocks over {options.ranks} ranks; {stored:,} stored at {pace}")
    print(f"Median of {options.repeats} runs (lowest to highest)")
    runs = [
        {
            (redis, stalls): await run_once(batches, options.rate, redis, stalls)
            for stalls in (False, True)
            for redis in (False, True)
        }
        for _ in range(options.repeats)
    ]
    show(
        "Ingest CPU per stored block, without Redis",
        [run[False, False]["cpu_s"] / stored * 1e6 for run in runs],
        " µs",
    )
    show(
        "Ingest CPU with Redis over that without",
        [run[True, False]["cpu_s"] / run[False, False]["cpu_s"] for run in runs],
    )
    show(
        "Longest stall while ingesting, without Redis",
        [run[False, True]["ingest_stall_ms"] for run in runs],
        " ms",
    )
    for label, key, unit in [
        ("Longest stall while ingesting and checkpointing", "ingest_stall_ms", " ms"),
        ("Checkpoints written", "checkpoints", ""),
        ("Redis memory per block, at the end", "bytes_at_end", " B"),
        ("Redis memory per block, highest sample", "bytes_at_peak", " B"),
        ("From a new router's start to ready, with every block", "restore_s", " s"),
        ("Longest stall while restoring", "restore_stall_ms", " ms"),
    ]:
        show(label, [run[True, True][key] for run in runs], unit)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=1_000_000)
    parser.add_argument("--ranks", type=int, default=16)
    parser.add_argument(
        "--turnover", type=float, default=2.5, help="blocks stored, as a multiple of --blocks"
    )
    parser.add_argument("--rate", type=int, help="blocks stored a second; without it, as fast as possible")
    parser.add_argument("--repeats", type=int, default=3)
    uvloop.run(main(parser.parse_args()))
