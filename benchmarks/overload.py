"""Memory, stalls and descriptors under more load than the router should take: python -m benchmarks.overload

Name cases as arguments to run only those. It reads /proc, so it needs Linux.
"""

import asyncio
import base64
import os
import random
import re
import resource
import socket
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path

import uvloop

from benchmarks.busy_router import Stream
from benchmarks.figures import show
from benchmarks.paced_engine import allow_many_sockets
from benchmarks.processes import resident_bytes, spawn
from tests.support.bodies import body_for
from tests.support.raw_client import RawClient, head, request
from tests.support.rig import Rig, words
from tests.support.waiting import eventually

_REPEATS = 3
_TIMEOUT_S = 20.0
_DESCRIPTORS = 1024
_BYSTANDER_PACE_S = 0.005
_CHAT = "/v1/chat/completions"
_HEALTH = head("/health", method="GET")
_TOKENIZER = Path(__file__).parents[1] / "tests/data/smollm2-tokenizer"


def chat(size, seed=0, **fields):
    text = words(min(size, 500_000) // 4, seed)
    return request(_CHAT, body_for(_CHAT, (text * (size // len(text) + 1))[:size], stream=True, **fields))


def images(size):
    url = "data:image/png;base64," + base64.b64encode(random.Random(0).randbytes(size // 4 * 3 // 4)).decode()
    parts = [{"type": "text", "text": "Compare."}, *[{"type": "image_url", "image_url": {"url": url}}] * 4]
    return request(_CHAT, body_for(_CHAT, parts, stream=True))


async def sink_engine(stack, model, pace_s):
    engine = await spawn(stack, sys.executable, "-m", "benchmarks.sink_engine", model, pace_s)
    return (await engine.stdout.readline()).decode().strip()


class Target:
    """A router process in front of one sink engine."""

    @classmethod
    async def start(cls, stack, *flags):
        self = cls()
        url = await sink_engine(stack, "sim", 1.0)
        self.rig = Rig(stack, None)
        self.gateway = await self.rig.router_process("--worker", url, "--tokenizer", str(_TOKENIZER), *flags)
        self.pid = self.gateway.command.process.pid
        self.address = "127.0.0.1", self.gateway.http.base_url.port
        # Senders have threads, so that this loop stays free to time the router.
        self._threads = stack.enter_context(ThreadPoolExecutor(600))
        return self

    async def start_senders(self, count):
        """Ahead of time, and with the lowest priority, since real clients take none of the router's CPU."""
        all_started, loop = threading.Barrier(count), asyncio.get_running_loop()

        def start():
            os.nice(19)  # On Linux, of this thread alone.
            all_started.wait()

        await asyncio.gather(*(loop.run_in_executor(self._threads, start) for _ in range(count)))

    async def send(self, data, stays=True):
        return await asyncio.get_running_loop().run_in_executor(self._threads, self._send, data, stays)

    def _send(self, data, stays):
        link = socket.create_connection(self.address, timeout=120)
        self.rig.stack.callback(link.close)
        link.sendall(data)
        status = int(link.recv(4096).split()[1])
        if not stays:
            link.close()
        return status

    async def ask(self, data):
        """The status, or None if there was no answer, and the seconds that it took."""
        began_at, status = time.perf_counter(), None
        with suppress(TimeoutError, OSError, asyncio.IncompleteReadError):
            client = await RawClient.open(self.rig, self.gateway, data)
            status = (await client.reply(_TIMEOUT_S)).status_code
        return status, time.perf_counter() - began_at

    def loop_cpu_s(self):
        return int(Path(f"/proc/{self.pid}/schedstat").read_text().split()[0]) / 1e9

    def peak_mb(self):
        return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{self.pid}/status").read_text())[1]) * 1024 / 1e6


async def one_at_a_time(stack, model):
    target, data, sizes = await Target.start(stack), chat(10**7, model=model), []
    for _ in range(50):
        await target.send(data, stays=False)
        sizes.append(resident_bytes(target.pid))
    return {"growth for each of the last 40, MB": (sizes[-1] - sizes[9]) / 40e6, "peak, MB": target.peak_mb()}


async def streams(stack, count, size, at_once, flags=()):
    target, data, statuses = await Target.start(stack, *flags), chat(size), Counter()
    for _ in range(count // at_once):
        statuses.update(await asyncio.gather(*(target.send(data) for _ in range(at_once))))
    return {"served": statuses[200], "refused with 503": statuses[503], "peak, MB": target.peak_mb()}


async def stall(stack, make_bodies):
    """The bystander's stream has an engine of its own, so that only the router can hold it up."""
    bystanders_engine = await sink_engine(stack, "bystander", _BYSTANDER_PACE_S)
    target, waits = await Target.start(stack, "--worker", bystanders_engine), []
    await target.gateway.until("state", ["ready"] * 2)
    transport, bystander = await asyncio.get_running_loop().create_connection(Stream, *target.address)
    stack.callback(transport.abort)
    prober = await RawClient.open(target.rig, target.gateway)
    bodies = make_bodies()
    await target.start_senders(len(bodies))
    transport.write(chat(100, model="bystander"))
    await eventually(lambda: bystander.chunks)
    began_at, sending = time.perf_counter(), asyncio.gather(*map(target.send, bodies))
    while not sending.done():
        asked_at, cpu_s = time.perf_counter(), target.loop_cpu_s()
        await prober.send(_HEALTH)
        await prober.reply()
        waits.append((time.perf_counter() - asked_at, target.loop_cpu_s() - cpu_s))
        await asyncio.sleep(0.002)
    return {
        "served": sending.result().count(200),
        "lasts, s": time.perf_counter() - began_at,
        "longest gap in a stream, ms": bystander.longest_gap_s * 1000,
        "slowest /health, ms": max(wall_s for wall_s, _ in waits) * 1000,
        "most CPU that the loop used during one, ms": max(cpu_s for _, cpu_s in waits) * 1000,
        "peak, MB": target.peak_mb(),
    }


async def few_descriptors(stack, idle, requests):
    target, data = await Target.start(stack), chat(100)
    resource.prlimit(target.pid, resource.RLIMIT_NOFILE, (_DESCRIPTORS, _DESCRIPTORS))
    await asyncio.sleep(0.2)
    for _ in range(idle):
        await RawClient.open(target.rig, target.gateway)
    answers = await asyncio.gather(*(target.ask(data) for _ in range(requests)))
    statuses, (health, health_s) = Counter(status for status, _ in answers), await target.ask(_HEALTH)
    return {
        "served": statuses[200],
        "refused with 503": statuses[503],
        "unanswered": statuses[None],
        "slowest answer, s": max(seconds for _, seconds in answers),
        "/health answers": health == 200,
        "/health, ms": health_s * 1000,
        "warnings that a probe had no socket": target.gateway.command.output.count(
            "cannot open a connection"
        ),
    }


CASES = {
    "left": ("10 MB chats, one at a time, each left at its first token", partial(one_at_a_time, model="sim")),
    "refused": ("10 MB chats, one at a time, each refused", partial(one_at_a_time, model="unknown")),
    "steady": ("300 streams of 10 MB, ten at a time", partial(streams, count=300, size=10**7, at_once=10)),
    "burst": ("300 streams of 10 MB at once", partial(streams, count=300, size=10**7, at_once=300)),
    "limit": (
        "600 streams of 1 MB at once, under a max_open_bytes of 100 MiB",
        partial(streams, count=600, size=10**6, at_once=600, flags=("--max-open-bytes", str(100 * 2**20))),
    ),
    "chats": (
        "50 chats of 400 KB at once",
        partial(stall, make_bodies=lambda: [chat(400_000, seed) for seed in range(50)]),
    ),
    "images": (
        "50 chats with 20 MB of images at once",
        partial(stall, make_bodies=lambda: [images(2 * 10**7)] * 50),
    ),
    "streams": ("3,000 streams, with 1,024 descriptors", partial(few_descriptors, idle=0, requests=3000)),
    "idle": (
        "1,000 idle connections and then 100 streams, with 1,024 descriptors",
        partial(few_descriptors, idle=1000, requests=100),
    ),
}


async def main(names):
    for name in names:
        title, measure = CASES[name]
        runs = []
        for _ in range(_REPEATS):
            async with AsyncExitStack() as stack:
                runs.append(await measure(stack))
        print(title)
        show(runs)


if __name__ == "__main__":
    allow_many_sockets()
    uvloop.run(main(sys.argv[1:] or CASES))
