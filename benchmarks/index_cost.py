"""What the index costs, against vllm-router and Dynamo: python -m benchmarks.index_cost"""

import argparse
import asyncio
import subprocess
import sys
import time
from collections import Counter
from contextlib import AsyncExitStack, suppress
from statistics import median

import httpx
import uvloop

from benchmarks import match_timing
from benchmarks.event_stream import BLOCK_SIZE, EventStream
from benchmarks.peers import DYNAMO_PYTHON, VLLM_ROUTER
from benchmarks.processes import cpu_seconds, resident_bytes, spawn, until_quiet
from tests.support.process import KVROUTER
from tests.support.rig import Rig, free_port
from tests.support.stub import reply
from tests.support.waiting import eventually

_TURNS = 5
_LEAST_CAPACITY = 16_000  # The running requests alone hold about 10,000.
_COMPLETION = {"choices": [{"text": "", "index": 0}], "kv_transfer_params": {"do_remote_prefill": True}}


class Contender:
    """A router's process, with mock workers and publishers of its own. Each worker has one rank."""

    def __init__(self, is_split):
        self.is_split = is_split
        self.port = free_port()

    async def start(self, rig, ranks):
        routes = {"/v1/completions": reply(_COMPLETION)}
        self.workers = [await rig.stub(routes=routes) for _ in range(ranks)]
        self.decode = await rig.stub(routes=routes)
        self.publishers = [rig.publisher(replay=False) for _ in range(ranks)]
        command = [*self.command(), "--host", "127.0.0.1", "--port", str(self.port), "--log-level", "error"]
        self.process = await spawn(rig.stack, *command, stdout=subprocess.DEVNULL)
        self.gateway = await rig.gateway(f"http://127.0.0.1:{self.port}")
        for publisher in self.publishers:
            await publisher.subscribed()
        await eventually(self._serves)
        await until_quiet(self.process.pid)
        self._empty_bytes = resident_bytes(self.process.pid)

    async def _serves(self):
        with suppress(httpx.TransportError):
            return (await self.gateway.post(prompt=[1, 2, 3])).status_code == 200

    async def ingest(self, batches, rate):
        """Returns the CPU seconds that it took."""
        before = cpu_seconds(self.process.pid)
        began_at, sent = time.monotonic(), 0
        for rank, blocks, payload in batches:
            if (early_s := began_at + sent / rate - time.monotonic()) > 0:
                await asyncio.sleep(early_s)
            publisher = self.publishers[rank]
            # vllm-router silently ignores a batch under any topic but the engines' default, the empty one.
            publisher.send_frames([b"", publisher.next_seq.to_bytes(8), payload])
            publisher.next_seq += 1
            sent += blocks
        await until_quiet(self.process.pid)
        return cpu_seconds(self.process.pid) - before

    def grown_bytes(self):
        return resident_bytes(self.process.pid) - self._empty_bytes

    async def check(self, streams):
        """Only the events can tell a router which worker holds a prompt that it has never seen."""
        for place, stream in enumerate(streams):
            for request in (stream.finished[-1], stream.finished[len(stream.finished) // 2]):
                if not await self.finds(place, request):
                    sys.exit(f"{self.name} did not find a prompt on the worker that had announced it.")
        # Some go there by chance, so there are several for each worker, and the order differs from its turn.
        evicted = [(place, request) for place, stream in enumerate(streams) for request in stream.evicted]
        if all([await self.finds(*each) for each in evicted[::-1]]):
            sys.exit(f"{self.name} still finds each evicted prompt on the worker that had held it.")


class Ours(Contender):
    name = "kvrouter"

    def command(self):
        yield from (KVROUTER, "serve")
        for worker, publisher in zip(self.workers, self.publishers, strict=True):
            yield from ("--prefill" if self.is_split else "--worker", f"{worker.url},{publisher.spec}")
        if self.is_split:
            yield from ("--decode", self.decode.url)

    async def check(self, streams):
        async def has_every_block():
            indexed = (await self.gateway.each("cached_blocks"))[: len(streams)]
            return indexed == [stream.cached_blocks for stream in streams]

        await eventually(has_every_block)
        await super().check(streams)

    async def finds(self, place, request):
        """Not by its choice: these workers answer at once, so it may learn that a hit saves nothing."""
        candidates = (await self.gateway.explain(request.prompt))["candidates"]
        return candidates[place]["cached_tokens"] >= len(request.prompt) - BLOCK_SIZE


class VllmRouter(Contender):
    name = "vllm-router"

    def command(self):
        yield from (VLLM_ROUTER, "--kv-event-model", "sim", "--worker-startup-check-interval", "1")
        yield from ("--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port()))
        for worker, publisher in zip(self.workers, self.publishers, strict=True):
            yield "--pd-kv-events" if self.is_split else "--kv-event-source"
            yield f"{worker.url}={publisher.endpoint}"
        if self.is_split:
            yield from ("--vllm-pd-disaggregation", "--decode", self.decode.url)
            yield from ("--policy", "kv_aware", "--decode-policy", "round_robin")
            yield from (word for worker in self.workers for word in ("--prefill", worker.url))
        else:
            yield from ("--policy", "kv_aware", "--worker-urls", *(worker.url for worker in self.workers))

    async def finds(self, place, request):
        calls = len(self.workers[place].calls_to("/v1/completions"))
        await self.gateway.complete(request.prompt)
        return len(self.workers[place].calls_to("/v1/completions")) > calls


def interleaved(streams, blocks):
    """So many more blocks of every rank, as (rank, blocks, payload), with the ranks keeping level."""
    placed = []
    for rank, stream in enumerate(streams):
        sent = 0
        for count, payload in stream.batches(blocks):
            placed.append((sent, rank, count, payload))
            sent += count
    return [batch[1:] for batch in sorted(placed)]


def bytes_per_block(routers, streams):
    return [router.grown_bytes() / sum(stream.cached_blocks for stream in streams) for router in routers]


async def compare_ingest(options, is_split):
    """Both routers are filled. In each run they then take turns until every block has been replaced."""
    capacity, cpu_us, block_bytes = options.blocks // options.ranks, [], []
    streams = [EventStream(capacity, rank, decodes=not is_split) for rank in range(options.ranks)]
    async with AsyncExitStack() as stack:
        routers, rig = [Ours(is_split), VllmRouter(is_split)], Rig(stack, None)
        await asyncio.gather(*(router.start(rig, options.ranks) for router in routers))
        filling = interleaved(streams, capacity)
        await asyncio.gather(*(router.ingest(filling, options.rate) for router in routers))
        filled_bytes = bytes_per_block(routers, streams)
        for _ in range(options.repeats):
            spent_s, stored = Counter(), 0
            for _ in range(_TURNS):
                batches = interleaved(streams, capacity // _TURNS)
                stored += sum(blocks for _, blocks, _ in batches)
                for router in routers:
                    spent_s[router] += await router.ingest(batches, options.rate)
            cpu_us.append([spent_s[router] / stored * 1e6 for router in routers])
            block_bytes.append(bytes_per_block(routers, streams))
        for router in routers:
            await router.check(streams)
    fleet = "prefill workers" if is_split else "unsplit workers"
    print_row(f"CPU per ingested block, {fleet}, µs", "vllm-router", cpu_us, 0.33)
    print_row(f"Memory per indexed block when first full, {fleet}, bytes", "vllm-router", [filled_bytes], 0.4)
    print_row(f"Memory per indexed block after evictions, {fleet}, bytes", "vllm-router", block_bytes, 0.4)


def print_row(label, peer, pairs, target):
    """Each pair is our figure and the peer's, from one run."""
    ours, theirs = map(median, zip(*pairs, strict=True))
    ratios = [mine / other for mine, other in pairs]
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}, {len(pairs)} runs" if len(pairs) > 1 else "1 run"
    ratio = f"{median(ratios):.2f} ({spread})"
    print(f"| {label} | {ours:.4g} | {theirs:.4g} ({peer}) | {ratio} | {target} or less |", flush=True)


def main(options):
    print("| Cost | Ours | Peer | Ratio | Target |\n|---|---|---|---|---|", flush=True)
    if VLLM_ROUTER.exists():
        for is_split in (True, False):
            uvloop.run(compare_ingest(options, is_split))
    if DYNAMO_PYTHON.exists():
        for label, pairs in match_timing.compare():
            print_row(label, "Dynamo", pairs, 2)
    for name, path in {"vllm-router": VLLM_ROUTER, "Dynamo": DYNAMO_PYTHON}.items():
        if not path.exists():
            print(f"\nSkipped the rows against {name}: benchmarks/install-peers.sh installs it.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=240_000, help="blocks that the ranks hold together")
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--rate", type=int, default=50_000, help="blocks stored a second")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if options.ranks < 4 or options.blocks < _LEAST_CAPACITY * options.ranks:
        parser.error(f"it takes 4 ranks or more, with at least {_LEAST_CAPACITY:,} blocks for each")
    if min(options.rate, options.repeats) < 1:
        parser.error("--rate and --repeats must be positive")
    main(options)
