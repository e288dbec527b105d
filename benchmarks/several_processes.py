"""A router of two processes against one of one: python -m benchmarks.several_processes"""

import argparse
import asyncio
import json
import os
import re
import sys
import time
from contextlib import AsyncExitStack, closing
from dataclasses import dataclass
from functools import partial

import msgspec
import uvloop

from benchmarks.agents import FLEETS
from benchmarks.agents_sockets import SHRINK, start_engines
from benchmarks.contenders import start_ours
from benchmarks.figures import spread
from benchmarks.processes import children, cpu_seconds, spawn
from benchmarks.request_cost import HAND_OFF_ALL, chat_body, send_all
from kvrouter.router.cli.bench_runs import client_for
from kvrouter.router.http.address import Address
from kvrouter.router.http.pool import ConnectionPool
from kvrouter.simulator.loadgen.client import ClientOptions
from kvrouter.simulator.loadgen.load import LoadGenerator
from kvrouter.simulator.loadgen.summary import summarize
from kvrouter.simulator.workloads.parameters import NO_LIMIT
from kvrouter.simulator.workloads.stage import Stage
from kvrouter.simulator.workloads.zipf import ZipfWorkload
from kvrouter.state.load.backlog import PrefillEnd
from kvrouter.state.load.waiting_list import WaitingList
from kvrouter.state.redis.bookings import Bookings, BusMessage
from kvrouter.state.redis.records import decode_record, encode_record
from kvrouter.state.store import RankId
from tests.support.publisher import stored
from tests.support.ranks import feed, new_rank, prompt
from tests.support.rig import Rig, tokens

_LONE = "1 process, no Redis"
_APART = "2 separate routers, no Redis"
_TTFT_TARGET_S = 5.0
_SIZES = (
    "system_prompt_size",
    "min_question_size",
    "max_question_size",
    "min_output_tokens",
    "max_output_tokens",
)
_GROWTH_UPDATES = 6
"""One a second, as from a busy process, for a reply of 300 tokens at 50 a second."""


@dataclass
class Setup:
    addresses: list[Address]
    pids: list[int]
    redis: object


async def start(stack, prefill, decode, processes, with_redis, *flags):
    redis = await Rig(stack, None).redis() if with_redis else None
    flags += (f"--redis={redis.url}",) if redis else ()
    router = await start_ours(stack, prefill, decode, f"--processes={processes}", *flags)
    return Setup([router.address], [router.pid, *children(router.pid)], redis)


def shapes_of(options):
    """Each router's processes, and whether it has a Redis."""
    several = {f"{count} processes": (count, True) for count in options.processes}
    return {_LONE: (1, False), "1 process": (1, True), **several}


async def use_of(setup):
    """So far: the router's µs, with its supervisor's, Redis's µs, and messages."""
    router_us = sum(map(cpu_seconds, setup.pids)) * 1e6
    if setup.redis is None:
        return router_us, 0.0, 0
    found = re.search(rb"cmdstat_xadd:calls=(\d+)", await setup.redis.call("INFO", "commandstats"))
    return router_us, cpu_seconds(setup.redis.pid) * 1e6, int(found[1])


async def cost_each(pool, setup, requests, in_flight):
    bodies, before = [chat_body([], 940) for _ in range(requests)], await use_of(setup)
    await send_all(pool, setup.addresses, bodies, in_flight)
    return [(after - earlier) / requests for after, earlier in zip(await use_of(setup), before, strict=True)]


async def compare_cpu(stack, options):
    pool = stack.enter_context(closing(ConnectionPool()))
    fleet = await spawn(stack, sys.executable, "-m", "benchmarks.instant_fleet", options.tokenizer)
    workers = json.loads(await fleet.stdout.readline())
    roles = dict(workers[:2]), dict(workers[2:])
    shapes = shapes_of(options)
    setups = {name: await start(stack, *roles, *shape, HAND_OFF_ALL) for name, shape in shapes.items()}
    # These share nothing but the machine, so they show what comes only from keeping two cores busy.
    apart = [await start(stack, *roles, 1, False, HAND_OFF_ALL) for _ in range(2)]
    setups[_APART] = Setup([each.addresses[0] for each in apart], [each.pids[0] for each in apart], None)
    shapes[_APART] = 2, False
    runs = {name: [] for name in setups}
    # Many short turns, so that a change in the machine's speed meets them all. The first only warms up.
    for _ in range(1 + options.turns):
        for name, setup in setups.items():
            in_flight = options.in_flight * shapes[name][0]
            runs[name].append(await cost_each(pool, setup, options.requests, in_flight))
    print("| Router | CPU per request, µs | Over the first row's | Redis's CPU, µs | Messages | Counted |")
    print("|---|---|---|---|---|---|")
    for name, setup in setups.items():
        router_us, redis_us, messages = zip(*runs[name][1:], strict=True)
        ratios = [ours / lone[0] for ours, lone in zip(router_us, runs[_LONE][1:], strict=True)]
        gateways = [await Rig(stack, None).gateway(each.url) for each in setup.addresses]
        counted = sum([await each.metric("requests_total") for each in gateways])
        cells = spread(router_us, 0), spread(ratios), spread(redis_us, 0), spread(messages)
        print(f"| {name} | {' | '.join(cells)} | {counted:,.0f} of {len(runs[name]) * options.requests:,} |")


async def start_with_engines(stack, processes, options):
    engines = await start_engines(stack, FLEETS[options.fleet], options.speedup)
    flags = [f"--worker={url}" for url in engines.urls.get("worker", ())]
    flags.append(f"--ttft-target={_TTFT_TARGET_S / options.speedup}")
    roles = engines.urls.get("prefill", ()), engines.urls.get("decode", ())
    return await start(stack, *roles, processes, processes > 1, *flags)


async def route(pool, setup, options, seed):
    sizes = {name: getattr(ZipfWorkload, name) // SHRINK for name in _SIZES}
    workload = ZipfWorkload(request_rate=options.rate * options.speedup, arrivals="poisson", **sizes)
    stage = Stage(workload, total_requests=options.routed, max_concurrent_requests=NO_LIMIT)
    load = LoadGenerator(client_for(pool, setup.addresses[0], ClientOptions("sim")), [stage], seed)
    await load.run()
    found = summarize(load.outcomes, _TTFT_TARGET_S / options.speedup)
    if found.completed != found.requests:
        raise RuntimeError(f"requests failed: {found.errors}")
    return found.hit_rate * 100, found.ttft_s.mean * options.speedup, found.ttft_s.p90 * options.speedup


async def compare_routing(stack, options):
    """Each has simulated engines of its own. They run at once, so that other work disturbs them alike."""
    pool = stack.enter_context(closing(ConnectionPool()))
    setups = [await start_with_engines(stack, count, options) for count in (1, *options.processes)]
    runs = [
        await asyncio.gather(*(route(pool, each, options, seed) for each in setups))
        for seed in range(1, 1 + options.repeats)
    ]
    print("| Processes | Hit rate, % | Ratio | Mean TTFT, s | Ratio | 90th percentile, s | Ratio |")
    print("|---|---|---|---|---|---|---|")
    for position, count in enumerate((1, *options.processes)):
        cells = []
        for figure, digits in enumerate((1, 3, 3)):
            ours, lone = ([run[each][figure] for run in runs] for each in (position, 0))
            cells += spread(ours, digits), spread([a / b for a, b in zip(ours, lone, strict=True)], 3)
        print(f"| {count} | {' | '.join(cells)} |")


def following_cost(prompt_tokens, requests=400, per_message=10):
    """The µs for another process to apply one request's messages, and their bytes. It has no sockets."""
    rank_ids = RankId("prefill", 0), RankId("decode", 0)
    sending, following = ({each: new_rank() for each in rank_ids} for _ in range(2))
    for rank in (*sending.values(), *following.values()):
        feed(rank, stored([1], range(16), block_size=16))
    sender, follower = Bookings("a", sending, WaitingList()), Bookings("b", following, WaitingList())
    sender.receive(follower.next_message(0), 0)
    for rank_id, rank in sending.items():
        rank.load.on_entry_change = partial(sender.entry_changed, rank_id, rank)
    records, (prefill, decode) = [], sending.values()

    def tell():
        sender.note_progress()
        while sender.has_news:
            records.append(encode_record(sender.next_message(0), "bookings"))

    for first in range(0, requests, per_message):
        prompts = [prompt(tokens(prompt_tokens, first + each)) for each in range(per_message)]
        pairs = [
            (prefill.book(each, 0, (prompt_tokens, 0.1)), decode.book(each, 0, None)) for each in prompts
        ]
        tell()
        for on_prefill, on_decode in pairs:
            prefill.load.end_prefill(on_prefill, PrefillEnd.SEEN, 0)
            prefill.load.release(on_prefill, 0)
            decode.load.prefilled(on_decode, 0)
        for _ in range(_GROWTH_UPDATES):
            for _, entry in pairs:
                decode.load.ledger.grow(entry, 50)
            tell()
        for _, entry in pairs:
            decode.load.release(entry, 0)
        tell()
    decoder, before = msgspec.msgpack.Decoder(BusMessage), time.process_time()
    for record in records:
        follower.receive(decode_record(record, "bookings", decoder), 0)
    return (time.process_time() - before) / requests * 1e6, sum(map(len, records)) / requests


async def measure_following(_, options):
    print("| Prompt's tokens | CPU in each other process for a split request, µs | Bytes through Redis |")
    print("|---|---|---|")
    for prompt_tokens in (256, 4096, 16_384):
        costs, sizes = zip(*(following_cost(prompt_tokens) for _ in range(options.repeats)), strict=True)
        print(f"| {prompt_tokens:,} | {spread(costs, 0)} | {sizes[0]:,.0f} |")


PARTS = {
    "cpu": compare_cpu,
    "routing": compare_routing,
    "following": measure_following,
}


async def main(options):
    for part in options.only:
        async with AsyncExitStack() as stack:
            await PARTS[part](stack, options)
        print(f"The machine's load was {os.getloadavg()[0]:.1f}.\n", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or folder")
    parser.add_argument("--processes", nargs="+", type=int, default=[2])
    parser.add_argument("--in-flight", type=int, default=16, help="for each process")
    parser.add_argument("--requests", type=int, default=500, help="in each turn")
    parser.add_argument("--turns", type=int, default=21, help="of each router, for its CPU")
    parser.add_argument("--fleet", choices=FLEETS, default="unsplit", help="for the routing")
    parser.add_argument("--rate", type=float, default=10, help="of routed requests, a simulated second")
    parser.add_argument("--routed", type=int, default=700, help="requests in each run of the routing")
    parser.add_argument("--speedup", type=float, default=2)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=[*PARTS])
    parser.add_argument("--repeats", type=int, default=3)
    uvloop.run(main(parser.parse_args()))
