"""Whether streams and /health go on while the router reads a huge request: python -m benchmarks.busy_router

It reads the router's process metrics, so it needs Linux.
"""

import asyncio
import json
import re
import statistics
import sys
import time
from contextlib import AsyncExitStack
from pathlib import Path
from urllib.parse import urlsplit

import uvloop

from benchmarks.figures import show
from benchmarks.paced_engine import PACE_S, allow_many_sockets
from benchmarks.processes import spawn
from tests.support.raw_client import RawClient, head, request
from tests.support.rig import Rig, words
from tests.support.waiting import eventually

_REPEATS = 3
_STREAMS = 1000
_QUIET_S = 4.0
_LONG_PROMPT_WORDS = 500_000
_HUGE_BODY_BYTES = 60_000_000
_TOKENIZER = Path(__file__).parents[1] / "tests/data/smollm2-tokenizer"


class Stream(asyncio.Protocol):
    chunks = 0
    longest_gap_s = 0.0
    heard_at = 0.0
    opening = b""

    def data_received(self, data):
        now = time.perf_counter()
        if self.chunks:
            self.longest_gap_s = max(self.longest_gap_s, now - self.heard_at)
        else:
            self.opening += data
        self.heard_at = now
        self.chunks += data.count(b"data: ")


async def paced_engine(stack, model):
    process = await spawn(stack, sys.executable, "-m", "benchmarks.paced_engine", model)
    return (await process.stdout.readline()).decode().strip()


async def open_streams(rig, gateway):
    address, loop = urlsplit(gateway.url), asyncio.get_running_loop()
    links = [await loop.create_connection(Stream, address.hostname, address.port) for _ in range(_STREAMS)]
    await (await RawClient.open(rig, gateway, head("/health", method="GET"))).reply()
    streams = [stream for _, stream in links]
    for seed, (transport, _) in enumerate(links):
        rig.stack.callback(transport.abort)
        body = {"model": "streams", "stream": True, "prompt": words(20, seed)}
        transport.write(request("/v1/completions", body))
        await asyncio.sleep(0.002)  # Spreads their chunks over time.
    await eventually(lambda: all(s.chunks or b'"error"' in s.opening for s in streams), within=60)
    assert all(s.chunks for s in streams), next(s.opening for s in streams if not s.chunks)
    return streams


async def while_running(job, prober, streams):
    """What other clients see from the job's start until each stream has had time for another chunk."""
    for stream in streams:
        stream.longest_gap_s = 0.0
    began_at, running, delays = time.perf_counter(), asyncio.create_task(job), []
    while not running.done():
        asked_at = time.perf_counter()
        await prober.send(head("/health", method="GET"))
        assert (await prober.reply()).status_code == 200
        delays.append(time.perf_counter() - asked_at)
        await asyncio.sleep(0.01)
    await running
    took_s = time.perf_counter() - began_at
    await asyncio.sleep(2 * PACE_S)
    now = time.perf_counter()
    return {
        "lasts s": took_s,
        "/health, median, ms": statistics.median(delays) * 1000,
        "/health, highest, ms": max(delays) * 1000,
        "longest gap in a stream, ms": max(max(s.longest_gap_s, now - s.heard_at) for s in streams) * 1000,
    }


async def cpu_per_chunk_us(gateway, streams):
    async def totals():
        text = (await gateway.admin.get("/metrics")).text
        return float(re.search(r"\nprocess_cpu_seconds_total (.+)", text)[1]), sum(s.chunks for s in streams)

    cpu_before_s, chunks_before = await totals()
    await asyncio.sleep(_QUIET_S)
    cpu_s, chunks = await totals()
    return (cpu_s - cpu_before_s) / (chunks - chunks_before) * 1e6


async def measure(long_prompt, huge_body):
    async with AsyncExitStack() as stack:
        rig = Rig(stack, None)
        flags = ["--redis", (await rig.redis()).url, "--tokenizer", str(_TOKENIZER), "--probe-interval", "1"]
        # The huge requests have an engine of their own, so that only the router can hold up the streams.
        for model in ("streams", "huge"):
            flags += ["--worker", await paced_engine(stack, model)]
        gateway = await rig.router_process(*flags)
        await gateway.until("state", ["ready"] * 2)
        streams = await open_streams(rig, gateway)
        prober, sender = await RawClient.open(rig, gateway), await RawClient.open(rig, gateway)

        async def post(data):
            await sender.send(data)
            assert (await sender.reply(within=120)).json()["received_bytes"] > len(data) - 200

        figures = {"Router's CPU per chunk, µs": await cpu_per_chunk_us(gateway, streams)}
        for name, job in [
            ("Streams alone", lambda: asyncio.sleep(_QUIET_S)),
            ("Long prompt", lambda: post(long_prompt)),
            ("Huge body", lambda: post(huge_body)),
        ]:
            seen = await while_running(job(), prober, streams)
            figures |= {f"{name}: {label}": value for label, value in seen.items()}
        assert await gateway.metric("open_requests") == _STREAMS
        tokenized = await gateway.metric("tokenized_total", source="local")
        assert tokenized == _STREAMS + 1, "the router did not tokenize the long prompt"
        return figures


async def main():
    text = words(_LONG_PROMPT_WORDS, 0)
    # With quotes, brackets and other scripts, so that every check has to read it.
    line = 'say("déjà vu", [1, {"a": 2}]) and some more words of plain text\n'
    lines = _HUGE_BODY_BYTES // (len(json.dumps(line, ensure_ascii=False).encode()) - 2)
    bodies = [
        json.dumps({"model": "huge", "prompt": prompt}, ensure_ascii=False).encode()
        for prompt in (text, line * lines)
    ]
    print(f"{_STREAMS} streams with a chunk every {PACE_S * 1000:g} ms, from a stand-in engine")
    print(f"The long prompt has {_LONG_PROMPT_WORDS} words, and the huge body {len(bodies[1]) / 1e6:.0f} MB")
    requests = [request("/v1/completions", body) for body in bodies]
    show([await measure(*requests) for _ in range(_REPEATS)])


if __name__ == "__main__":
    allow_many_sockets()
    uvloop.run(main())
