"""What the index costs, against vllm-router and Dynamo: python -m benchmarks.index_cost"""

import argparse
import asyncio
import subprocess
import sys
import time
from contextlib import AsyncExitStack, suppress
from statistics import median

import httpx
import uvloop

from benchmarks import match_timing
from benchmarks.event_stream import EventStream
from benchmarks.peers import DYNAMO_PYTHON, VLLM_ROUTER
from benchmarks.processes import cpu_seconds, resident_bytes, until_quiet
from tests.support.process import KVROUTER
from tests.support.rig import Rig, free_port
from tests.support.stub import reply
from tests.support.waiting import eventually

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
        self.process = await asyncio.create_subprocess_exec(*command, stdout=subprocess.DEVNULL)
        rig.stack.push_async_callback(self._kill)
        self.gateway = await rig.gateway(f"http://127.0.0.1:{self.port}")
        for publisher in self.publishers:
            await publisher.subscribed()
        await eventually(self._serves)
        await until_quiet(self.process.pid)
        self._empty_bytes = resident_bytes(self.process.pid)

    async def _serves(self):
        with suppress(httpx.TransportError):
            return (await self.gateway.post(prompt=[1, 2, 3])).status_code == 200

    async def _kill(self):
        with suppress(ProcessLookupError):
            self.process.kill()
        await self.process.wait()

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
        for worker, stream in zip(self.workers, streams, strict=True):
            for request in (stream.finished[-1], stream.finished[len(stream.finished) // 2]):
                calls = len(worker.calls_to("/v1/completions"))
                await self.gateway.complete(request.prompt)
                if len(worker.calls_to("/v1/completions")) == calls:
                    sys.exit(f"{self.name} did not send a prompt to the worker that had announced it.")


class Ours(Contender):
    name = "kvrouter"

    def command(self):
        yield from (KVROUTER, "serve")
        for worker, publisher in zip(self.workers, self.publishers, strict=True):
            yield from ("--prefill" if self.is_split else "--worker", f"{worker.url},{publisher.spec}")
        if self.is_split:
            yield from ("--decode", self.decode.url)

    async def check(self, streams):
        indexed = (await self.gateway.each("cached_blocks"))[: len(streams)]
        if indexed != (cached := [stream.cached_blocks for stream in streams]):
            sys.exit(f"{self.name} has indexed {indexed} blocks, but the workers hold {cached}.")
        await super().check(streams)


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


def interleaved(streams, blocks):
    """So many more blocks of every rank, as (rank, blocks, payload), with the ranks keeping level."""
    placed = []
    for rank, stream in enumerate(streams):
        sent = 0
        for count, payload in stream.batches(blocks):
            placed.append((sent, rank, count, payload))
            sent += count
    return [batch[1:] for batch in sorted(placed)]


async def ingest_once(streams, filling, turns, is_split, rate):
    """Returns µs per stored block and bytes per indexed block, each as [ours, the peer's]."""
    async with AsyncExitStack() as stack:
        routers, rig = [Ours(is_split), VllmRouter(is_split)], Rig(stack, None)
        await asyncio.gather(*(router.start(rig, len(streams)) for router in routers))
        await asyncio.gather(*(router.ingest(filling, 2 * rate) for router in routers))
        spent_s = dict.fromkeys(routers, 0.0)
        for batches in turns:
            for router in routers:
                spent_s[router] += await router.ingest(batches, rate)
        stored = sum(blocks for batches in turns for _, blocks, _ in batches)
        cached = sum(stream.cached_blocks for stream in streams)
        memory = [router.grown_bytes() / cached for router in routers]
        for router in routers:
            await router.check(streams)
        return [spent_s[router] / stored * 1e6 for router in routers], memory


async def compare_ingest(options, is_split):
    capacity = options.blocks // options.ranks
    streams = [EventStream(capacity, rank, decodes=not is_split) for rank in range(options.ranks)]
    filling = interleaved(streams, capacity)
    turns = [interleaved(streams, capacity // options.turns) for _ in range(options.turns)]
    runs = [
        await ingest_once(streams, filling, turns, is_split, options.rate) for _ in range(options.repeats)
    ]
    fleet = "prefill workers" if is_split else "unsplit workers"
    print_row(f"CPU per ingested block, {fleet}, µs", "vllm-router", [cpu for cpu, _ in runs], 0.33)
    print_row(f"Memory per indexed block, {fleet}, bytes", "vllm-router", [size for _, size in runs], 0.4)


def print_row(label, peer, pairs, target):
    """Each pair is our figure and the peer's, from one run."""
    ours, theirs = map(median, zip(*pairs, strict=True))
    ratios = [mine / other for mine, other in pairs]
    spread = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}, {len(pairs)} runs)"
    print(f"| {label} | {ours:.4g} | {theirs:.4g} ({peer}) | {spread} | {target} or less |", flush=True)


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
    parser.add_argument("--turns", type=int, default=5, help="turns that each router takes in a run")
    parser.add_argument("--repeats", type=int, default=3)
    main(parser.parse_args())
