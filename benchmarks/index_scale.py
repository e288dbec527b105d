"""How ingest and decisions grow with the fleet and its caches: python -m benchmarks.index_scale

Each row is a process of its own. It runs the router's streams, index and scheduler, without sockets.
"""

import argparse
import gc
import os
import random
import sys
import time
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from itertools import count
from statistics import median, quantiles

import msgspec
import uvloop

from benchmarks.event_stream import BLOCK_SIZE, EventStream
from benchmarks.processes import resident_bytes
from benchmarks.stalls import longest_turn
from kvrouter.events.sockets import DEFAULT_FRAME_BYTES
from kvrouter.events.stream import OrderedStream
from kvrouter.events.time_slicer import TimeSlicer
from kvrouter.events.types import pack_tokens
from kvrouter.router.config.worker_spec import Role, WorkerSpec
from kvrouter.router.engines.connector_traits import connectors_for
from kvrouter.router.engines.facts import EngineFacts
from kvrouter.router.handoff.connector import all_connectors
from kvrouter.router.http.address import Address
from kvrouter.router.scheduling.booking import RequestShape
from kvrouter.router.scheduling.scheduler import Scheduler
from kvrouter.router.workers.catalog import Catalog
from kvrouter.router.workers.worker import Rank, Worker
from kvrouter.state.index.keys import Prompt
from kvrouter.state.index.limits import UNSIZED_BLOCKS
from kvrouter.state.redis.checkpoint import dump
from kvrouter.state.redis.records import encode_record
from tests.support.publisher import stored
from tests.support.ranks import feed, new_rank

_MODEL = "model"
_TURNOVER_BLOCKS = 1_000_000
_SYSTEM_BLOCKS, _HISTORY_BLOCKS, _NEW_BLOCKS = 64, 384, 64
_REQUESTS = 400
_IN_FLIGHT = 64
_REQUEST_GAP_S = 0.25
_RANK_TOKEN = 0x7FF00000

_HEADINGS = (
    "Ranks",
    "Blocks",
    "Filling, µs a block",
    "Evicting and storing, µs a block",
    "Bytes a block",
    "Longest stall, ms: ingest",
    "Checkpoint",
    "Full collection",
    "Decision, µs: median",
    "99th percentile",
    "Booking and release, µs",
)


def new_fleet(size):
    """Workers of one rank each, prefill and decode in turn."""
    for number in range(size):
        role = Role.WORKER if size == 1 else Role.DECODE if number % 2 else Role.PREFILL
        spec = WorkerSpec(Address("http", "127.0.0.1", number + 1), role, f"worker-{number}")
        worker = Worker(
            spec,
            EngineFacts("vllm", (_MODEL,), supported_connectors=connectors_for("vllm", all_connectors())),
            healthy=True,
        )
        worker.ranks.append(Rank(worker, 0, new_rank()))
        yield worker.ranks[0]


class Ingest:
    """Every rank gets the same batches, but for one token of each prompt. That only saves making them."""

    def __init__(self, ranks, capacity):
        self._slicer, self._numbers = TimeSlicer(), count()
        self._ranks, self._source = (
            ranks,
            EventStream(capacity, seed=0, decodes=False, second_token=_RANK_TOKEN),
        )
        self._streams = [
            OrderedStream("", rank.state, None, self._slicer, DEFAULT_FRAME_BYTES) for rank in ranks
        ]

    def prepare(self, blocks):
        return [(next(self._numbers), *batch) for batch in self._source.batches(blocks)]

    async def run(self, batches):
        """Returns the CPU µs for each block stored."""
        tokens = [msgspec.msgpack.encode(_RANK_TOKEN + number) for number in range(len(self._ranks))]
        before = time.process_time()
        for seq, _, payload in batches:
            pieces = payload.split(tokens[0])
            for stream, token in zip(self._streams, tokens, strict=True):
                await stream.receive([(seq, token.join(pieces))])
                await self._slicer.pause()
        return (
            (time.process_time() - before) / sum(blocks for _, blocks, _ in batches) / len(self._ranks) * 1e6
        )

    async def checkpoint(self):
        """Packs one rank, as the holder of its lease would."""
        for part in dump(self._ranks[0].state, None, []):
            encode_record(part, "")
            await self._slicer.pause()

    def check(self):
        if any(rank.state.index.cached_blocks() != self._source.cached_blocks for rank in self._ranks):
            sys.exit("A rank has not indexed the blocks that it was sent.")


def cache_conversations(ranks):
    """Returns prompts whose system prompt is on every rank, and whose history is on one pair."""
    chance, prompts = random.Random(0), []

    def blocks(size):
        hashes = [chance.getrandbits(64) for _ in range(size)]
        return hashes, chance.choices(range(150_000), k=size * BLOCK_SIZE)

    system_hashes, system = blocks(_SYSTEM_BLOCKS)
    for rank in ranks:
        feed(rank.state, stored(system_hashes, system, block_size=BLOCK_SIZE))
    for _ in range(_REQUESTS):
        hashes, history = blocks(_HISTORY_BLOCKS)
        for rank in (chance.choice(side) for side in (ranks[::2], ranks[1::2]) if side):
            feed(rank.state, stored(hashes, history, system_hashes[-1], BLOCK_SIZE))
        prompts.append(pack_tokens(system + history + blocks(_NEW_BLOCKS)[1]))
    return prompts


def time_decisions(ranks, scheduler, pool):
    """CPU µs of each choice of a pair, hashing included, and of each booking with its release."""
    deciding, booking, in_flight, found = [], [], deque(), 0
    for number, tokens in enumerate(cache_conversations(ranks)):
        now, began_at = number * _REQUEST_GAP_S, time.process_time()
        job = RequestShape({"vllm": Prompt(tokens)})
        context = scheduler.context(job, pool, now)
        prefill = scheduler.choose(scheduler.candidates(job, pool, context), context)
        decision = scheduler.pair(job, pool, prefill, context)
        decided_at = time.process_time()
        if in_flight:
            in_flight[-1].streamed(1, now)
        in_flight.append(scheduler.commit(job, pool, decision, context))
        if len(in_flight) > _IN_FLIGHT:
            ended = in_flight.popleft()
            ended.release(now)
            ended.prefill.rank.state.tick(now)
            ended.decode.rank.state.tick(now)
        booking.append((time.process_time() - decided_at) * 1e6)
        deciding.append((decided_at - began_at) * 1e6)
        found += prefill.match.device == (_SYSTEM_BLOCKS + _HISTORY_BLOCKS) * BLOCK_SIZE
    if found < _REQUESTS / 2:
        sys.exit(f"Only {found} of {_REQUESTS} requests went to the rank that held their history.")
    return deciding[_IN_FLIGHT:], booking[_IN_FLIGHT:]


async def measure(size, blocks):
    ranks = list(new_fleet(size))
    ingest = Ingest(ranks, blocks // size)
    filling, turning_over = (
        ingest.prepare(blocks // size),
        ingest.prepare(min(blocks, _TURNOVER_BLOCKS) // size + 1),
    )
    scheduler, pool = Scheduler("kv_aware", 5.0), Catalog(rank.worker for rank in ranks).pool(_MODEL)
    # From its first request on, a large fleet lists each prefix's holders, which adds to the cost of ingest.
    scheduler.book(RequestShape({"vllm": Prompt(b"")}), pool, 0).release(0)
    gc.freeze()  # As `kvrouter serve` does, at its start and as a large fleet joins.
    gc.set_threshold(10_000)
    empty_bytes = resident_bytes(os.getpid())
    filling_us, filling_stall_s = await longest_turn(ingest.run(filling))
    turnover_us, turnover_stall_s = await longest_turn(ingest.run(turning_over))
    block_bytes = (resident_bytes(os.getpid()) - empty_bytes) / blocks
    ingest.check()
    _, checkpoint_stall_s = await longest_turn(ingest.checkpoint())
    before = time.thread_time()
    gc.collect()
    stalls_s = [max(filling_stall_s, turnover_stall_s), checkpoint_stall_s, time.thread_time() - before]
    deciding, booking = time_decisions(ranks, scheduler, pool)
    return [
        *(f"{size:,}", f"{blocks:,}", f"{filling_us:.1f}", f"{turnover_us:.1f}", f"{block_bytes:.0f}"),
        *(f"{1000 * each:.1f}" for each in stalls_s),
        *(f"{each:,.0f}" for each in (median(deciding), quantiles(deciding, n=100)[-1], median(booking))),
    ]


def row(size, blocks):
    return uvloop.run(measure(size, blocks))


def main(options):
    print(f"| {' | '.join(_HEADINGS)} |\n{'|---' * len(_HEADINGS)}|", flush=True)
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for blocks in options.blocks:
            for size in (each for each in options.ranks if blocks // each <= UNSIZED_BLOCKS):
                print(f"| {' | '.join(pool.submit(row, size, blocks).result())} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 16, 128, 1024])
    parser.add_argument("--blocks", type=int, nargs="+", default=[1_000_000, 10_000_000], help="of all ranks")
    main(parser.parse_args())
