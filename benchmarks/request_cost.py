"""CPU per request and per streamed chunk, against a peer: python -m benchmarks.request_cost"""

import argparse
import asyncio
import json
import sys
import time
from contextlib import AsyncExitStack, closing
from itertools import count

import msgspec
import uvloop

from benchmarks.contenders import NO_PEER, start_ours, start_peer, start_router
from benchmarks.figures import spread
from benchmarks.instant_fleet import LONG_SYSTEM_PROMPT, MODEL, SENT_IDS
from benchmarks.peers import VLLM_ROUTER
from benchmarks.processes import cpu_seconds, spawn
from kvrouter.router.http.pool import ConnectionPool
from tests.support.rig import Rig, until_acquainted, words

_CHAT = "/v1/chat/completions"
_JSON = [(b"content-type", b"application/json")]
HAND_OFF_ALL = "--bypass=never"  # As vllm-router does.
_SMALL = "1 KB chat request, 16 in flight"
_STREAMS = 200
_CHUNKS = 120
_seeds = count(1)


def chat_body(system, question_bytes, **more):
    question = {"role": "user", "content": words(question_bytes // 3, next(_seeds))[:question_bytes]}
    return msgspec.json.encode({"model": MODEL, "messages": [*system, question], "max_tokens": 16, **more})


async def post(pool, address, body):
    response = await pool.request(address, "POST", _CHAT, _JSON, body)
    try:
        answer = await response.read_all(2**24)
    finally:
        response.close()
    if response.status != 200:
        raise RuntimeError(f"{address.url} answered {response.status}: {answer[:200]}")
    return answer


async def send_all(pool, addresses, bodies, in_flight):
    async def client(address):
        for body in unsent:
            await post(pool, address, body)

    unsent = iter(bodies)
    await asyncio.gather(*(client(addresses[seat % len(addresses)]) for seat in range(in_flight)))


def requests(number, system, in_flight, **more):
    async def microseconds_each(pool, router):
        bodies = [chat_body(system, 940, **more) for _ in range(number)]
        before = cpu_seconds(router.pid)
        await send_all(pool, [router.address], bodies, in_flight)
        return (cpu_seconds(router.pid) - before) / number * 1e6

    return microseconds_each


async def microseconds_a_chunk(pool, router):
    """The cost of the requests and their connections is included, and is about a fifth of the figure."""

    async def stream(seat):
        await asyncio.sleep(seat * 0.001)
        answer = await post(pool, router.address, chat_body([], 40, stream=True, max_tokens=_CHUNKS))
        return answer.count(b" word")

    before = cpu_seconds(router.pid)
    chunks = sum(await asyncio.gather(*map(stream, range(_STREAMS))))
    if chunks != _STREAMS * _CHUNKS:
        raise RuntimeError(f"only {chunks} chunks arrived")
    return (cpu_seconds(router.pid) - before) / chunks * 1e6


ROWS = {
    _SMALL: requests(2000, [], 16),
    "1 KB chat request, one at a time": requests(1000, [], 1),
    "64 KB chat request with a recurring system prompt": requests(200, [LONG_SYSTEM_PROMPT], 16),
    "64 KB chat request, streamed, of two tokens": requests(
        200, [LONG_SYSTEM_PROMPT], 16, stream=True, max_tokens=2
    ),
    f"Streamed chunk, {_STREAMS} paced streams": microseconds_a_chunk,
}


async def compare(pool, name, ours, rivals, only, repeats):
    """The routers take turns at each row, so that a change in the machine's speed meets them all."""
    print(f"\n| CPU per | {name}, µs |", *(f"{rival}, µs | Ratio |" for rival in rivals))
    print("|---|---|" + "---|---|" * len(rivals), flush=True)
    for label, measure in ROWS.items():
        if only in label:
            routers = ours, *rivals.values()
            turns = [[await measure(pool, each) for each in routers] for _ in range(1 + repeats)]
            mine, *others = zip(*turns[1:], strict=True)  # The first turn only warms up.
            cells = [spread(mine, 0)]
            for theirs in others:
                cells += spread(theirs, 0), spread([a / b for a, b in zip(mine, theirs, strict=True)], 2)
            print(f"| {label} | {' | '.join(cells)} |", flush=True)


async def replica_rates(stack, pool, prefill, decode, repeats):
    rig = Rig(stack, None)
    redis, replicas = await rig.redis(), []
    print("\n| Replicas with Redis | 1 KB requests a second | Cores that they used |\n|---|---|---|")
    for _ in range(2):
        replicas.append(await start_ours(stack, prefill, decode, HAND_OFF_ALL, "--redis", redis.url))
        await until_acquainted(*[await rig.gateway(each.address.url) for each in replicas])
        rates, cores = [], []
        for _ in range(1 + repeats):
            bodies = [chat_body([], 940) for _ in range(4000)]
            began_at, before = time.perf_counter(), sum(cpu_seconds(each.pid) for each in replicas)
            await send_all(pool, [each.address for each in replicas], bodies, 32)
            seconds = time.perf_counter() - began_at
            rates.append(len(bodies) / seconds)
            cores.append((sum(cpu_seconds(each.pid) for each in replicas) - before) / seconds)
        print(f"| {len(replicas)} | {spread(rates[1:], 0)} | {spread(cores[1:], 2)} |", flush=True)


async def main(options):
    async with AsyncExitStack() as stack:
        pool = stack.enter_context(closing(ConnectionPool()))
        fleet = await spawn(stack, sys.executable, "-m", "benchmarks.instant_fleet", options.tokenizer)
        workers = json.loads(await fleet.stdout.readline())
        prefill, decode = dict(workers[:2]), dict(workers[2:])
        async with AsyncExitStack() as routers:
            ours, rivals = await start_ours(routers, prefill, decode, HAND_OFF_ALL), {}
            if VLLM_ROUTER.exists():
                rivals["vllm-router"] = await start_peer(routers, prefill, decode, MODEL)
            else:
                print(NO_PEER)
            for program in options.baseline:
                rivals[program] = await start_ours(routers, prefill, decode, HAND_OFF_ALL, program=program)
            await compare(pool, "Ours", ours, rivals, options.only, options.repeats)
            if options.only in _SMALL:
                command = sys.executable, "-m", "benchmarks.bare_proxy", workers[0][0], workers[2][0]
                bare = await start_router(routers, "/ready", *command)
                await compare(pool, "A bare proxy", bare, rivals, _SMALL, options.repeats)
            gateway = await Rig(routers, None).gateway(ours.address.url)
            if await gateway.metric("tokenize_fallbacks_total") or not await gateway.metric("cached_blocks"):
                raise RuntimeError("our router did not tokenize locally and follow the events")
            if SENT_IDS.encode() not in await post(pool, ours.address, chat_body([], 40, stream=True)):
                raise RuntimeError(
                    "our router did not ask for the token ids that it needs to resume a stream"
                )
        if not options.only:
            await replica_rates(stack, pool, prefill, decode, options.repeats)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or folder")
    parser.add_argument("--baseline", nargs="+", default=(), help="other releases' commands, to compare with")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--only", default="", help="measure only the rows that have this text")
    uvloop.run(main(parser.parse_args()))
