"""What a replica would save if only a rank's lease holder hashed its blocks.

Routers as they are, with and without Redis, are set against a bare process that only reads packed changes.
"""

import argparse
import asyncio
import gc
import subprocess
import sys
import time
from collections import Counter, defaultdict
from contextlib import AsyncExitStack
from statistics import mean

import msgspec
import uvloop
from msgspec.structs import astuple
from redis.asyncio import Redis

from benchmarks.event_stream import EventStream
from benchmarks.index_cost import Ours, interleaved
from benchmarks.processes import cpu_seconds, spawn, until_quiet
from kvrouter.events.time_slicer import TimeSlicer
from kvrouter.events.wire import decode_batch
from kvrouter.state.index.changes import Change, Extended
from kvrouter.state.index.resolver import EventResolver
from kvrouter.state.redis.records import decode_record, encode_record
from tests.support.ranks import new_rank
from tests.support.rig import Rig

_RANKS, _CAPACITY, _RATE, _TURNS = 8, 30_000, 50_000, 5
_FLUSH_S = 0.1  # As the holder of a lease writes.


class PackedExtended(Extended, array_like=True, tag=0):
    """The stored format has a change for each generated block. One made for followers would gather them."""


_DECODER = msgspec.msgpack.Decoder(list[Change | PackedExtended])


class Flagged(Ours):
    def __init__(self, *flags):
        super().__init__(is_split=False)
        self._flags = flags

    def command(self):
        return [*super().command(), *self._flags]


async def follow(url):
    """The bare follower. It has no gaps, checkpoints or outages to handle, so this is its least cost."""
    ranks, slicer = {b"%d" % number: new_rank() for number in range(_RANKS)}, TimeSlicer()
    read_to = dict.fromkeys(ranks, "0")
    gc.freeze()
    gc.set_threshold(10_000)
    async with Redis.from_url(url, protocol=2, socket_timeout=None) as redis:
        while True:
            for name, entries in await redis.xread(read_to, block=0):
                for read_to[name], fields in entries:
                    changes, now = decode_record(fields[b"changes"], "", _DECODER), time.monotonic()
                    await slicer.run(ranks[name].index.apply(changes, now, now))
            await redis.set("blocks", sum(each.index.cached_blocks() for each in ranks.values()))


def changes_of(events, index):
    for change in EventResolver(index).resolve(events):
        list(index.apply([change], 0, 0))
        yield PackedExtended(*astuple(change)) if isinstance(change, Extended) else change


class Packer:
    """Stands in for the holders: it writes each rank's changes to a Redis stream."""

    def __init__(self, redis):
        self.bytes = 0
        self._redis, self._ranks = redis, [new_rank() for _ in range(_RANKS)]

    async def send(self, batches):
        flushes, sent = defaultdict(lambda: defaultdict(list)), 0
        for number, blocks, payload in batches:
            events = decode_batch(payload, self._ranks[number].dialect, Counter())
            flushes[sent // (_RATE * _FLUSH_S)][number] += events
            sent += blocks
        for flush in flushes.values():
            for number, events in flush.items():
                flush[number] = list(changes_of(events, self._ranks[number].index))
        for flush in flushes.values():
            pipeline = self._redis.pipeline(transaction=False)
            for number, changes in flush.items():
                self.bytes += len(record := encode_record(changes, ""))
                pipeline.xadd(str(number), {"changes": record})
            await asyncio.gather(pipeline.execute(), asyncio.sleep(_FLUSH_S))


async def per_block(rig):
    streams = [EventStream(_CAPACITY, rank, decodes=True) for rank in range(_RANKS)]
    stored, packed = await rig.redis(), await rig.redis()
    routers = {"A replica that holds no lease": Flagged(), "The holder": Flagged("--redis", stored.url)}
    for router in routers.values():
        await router.start(rig, _RANKS)
    command = sys.executable, "-m", "benchmarks.followers", "--follow", packed.url
    follower = await spawn(rig.stack, *command, stdout=subprocess.DEVNULL)
    redis = await rig.stack.enter_async_context(Redis.from_url(packed.url))
    packer, costs = Packer(redis), defaultdict(list)

    async def measure(pids, job, blocks):
        before = {name: cpu_seconds(pid) for name, pid in pids.items()}
        await job
        for name, pid in pids.items():
            await until_quiet(pid)
            costs[name].append((cpu_seconds(pid) - before[name]) / blocks * 1e6)

    for turn in [_CAPACITY] + [_CAPACITY // _TURNS] * _TURNS:
        batches, packer.bytes = interleaved(streams, turn), 0
        blocks = sum(count for _, count, _ in batches)
        for name, router in routers.items():
            pids = {name: router.process.pid} | ({"Its Redis": stored.pid} if name == "The holder" else {})
            await measure(pids, router.ingest(batches, _RATE), blocks)
        pids = {"A bare follower of packed changes": follower.pid, "The Redis between": packed.pid}
        await measure(pids, packer.send(batches), blocks)
    if int(await redis.get("blocks")) != sum(each.cached_blocks for each in streams):
        sys.exit("The follower has not indexed the blocks that it was sent.")
    print("CPU for a block of an unsplit worker, µs")
    for name, runs in costs.items():
        print(f"  {name}: {mean(runs[1:]):.2f}")
    print(f"  Packed changes are {packer.bytes / blocks:.0f} bytes a block.")


async def main():
    async with AsyncExitStack() as stack:
        await per_block(Rig(stack, None))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--follow", metavar="URL", help=argparse.SUPPRESS)
    options = parser.parse_args()
    uvloop.run(follow(options.follow) if options.follow else main())
