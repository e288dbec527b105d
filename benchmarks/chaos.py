"""Requests lost while an engine is killed every few seconds, against a peer: python -m benchmarks.chaos

Two replicas with Redis, and vllm-router, stand in front of one split fleet of simulated engines, each a
process. Each reply is compared with what an engine that nobody kills gives for the same request.
"""

import argparse
import asyncio
import itertools
import random
import statistics
import sys
import time
from collections import Counter, defaultdict
from contextlib import AsyncExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
import uvloop

from benchmarks.contenders import NO_PEER, start_router
from benchmarks.peers import VLLM_ROUTER
from kvrouter.router.http.address import Address
from kvrouter.router.http.errors import UpstreamError
from kvrouter.router.http.pool import ConnectionPool
from kvrouter.simulator.tokenizer import write_tokenizer
from tests.support.bodies import body_for
from tests.support.process import Command
from tests.support.rig import Rig, free_port, until_acquainted, words

_ROLES = ("prefill", "prefill", "decode", "decode", "decode")
_PEERS_ROUTES = ("/v1/chat/completions", "/v1/completions")
_ROUTES = (*_PEERS_ROUTES, "/v1/messages", "/v1/responses")
_JSON = [(b"content-type", b"application/json")]
_STREAMED_SHARE = 0.8
_TIME_SCALE = 2.5  # About 25 ms a token.
_STUCK_AFTER_S = 60
_TEXT_KEYS = ("text", "content", "delta")
_TEXT_EVENTS = ("content_block_delta", "text_delta", ".delta")
# Each must come as often as in the right reply, with the same value. Cached tokens depend on the placement.
_FACT_KEYS = (
    *("role", "finish_reason", "stop_reason", "status", "token_ids", "prompt_token_ids"),
    *("prompt_tokens", "completion_tokens", "output_tokens", "total_tokens"),
)


@dataclass
class Answer:
    status: int = 0
    body: bytes = b""
    failure: str | None = None
    decode_worker: str = ""
    read_at: list[float] = field(default_factory=list)

    @property
    def longest_gap_s(self):
        return max((later - earlier for earlier, later in itertools.pairwise(self.read_at)), default=0)


def draw_request(number, routes):
    chance = random.Random(number)
    path, is_streamed = chance.choice(routes), chance.random() < _STREAMED_SHARE
    prompt = f"{words(200, chance.randrange(8))} {words(chance.randint(20, 200), number)}"
    body = body_for(path, prompt, chance.randint(10, 60), stream=is_streamed, temperature=0)
    if is_streamed and path in _PEERS_ROUTES:
        body["stream_options"] = {"include_usage": True}
    return path, body


async def ask(pool, address, path, body):
    answer, response = Answer(), None
    try:
        async with asyncio.timeout(_STUCK_AFTER_S):
            response = await pool.request(address, "POST", path, _JSON, msgspec.json.encode(body))
            answer.status = response.status
            answer.decode_worker = response.header(b"x-kvrouter-decode").decode()
            while data := await response.read():
                answer.body += data
                answer.read_at.append(time.monotonic())
    except (TimeoutError, UpstreamError) as error:
        answer.failure = "stuck" if isinstance(error, TimeoutError) else "cut off"
    finally:
        if response:
            response.close()
    return answer


def fields_of(value, key=""):
    if isinstance(value, dict):
        for name, each in value.items():
            yield from fields_of(each, name)
    elif isinstance(value, list):
        for each in value:
            yield from fields_of(each, key)
    elif value is not None:
        yield key, value


def content_of(answer, is_streamed):
    """What a client makes of a reply, whichever way its text was cut into events."""
    payloads = [answer.body]
    if is_streamed:
        payloads = [line[5:].strip() for line in answer.body.split(b"\n") if line.startswith(b"data:")]
    fields = list(fields_of([msgspec.json.decode(each) for each in payloads if each != b"[DONE]"]))
    return {
        "text": "".join(value for key, value in fields if key in _TEXT_KEYS),
        "facts": [each for each in fields if each[0] in _FACT_KEYS],
        "events": [value for key, value in fields if key == "type" and not value.endswith(_TEXT_EVENTS)],
        "ids": len({value for key, value in fields if key == "id"}),
        "endings": payloads.count(b"[DONE]"),
    }


def verdict(answer, right, is_streamed):
    if answer.failure or answer.status != 200:
        return answer.failure or f"status {answer.status}"
    if b'"error":{' in answer.body or b"event: error" in answer.body:
        return "error event"
    try:
        got, expected = content_of(answer, is_streamed), content_of(right, is_streamed)
    except msgspec.DecodeError:
        return "wrong JSON"
    if got["text"] != expected["text"] and expected["text"].startswith(got["text"]):
        return "ended early"
    return next((f"wrong {name}" for name in expected if got[name] != expected[name]), "whole")


class Fleet:
    def __init__(self, stack, flags):
        self.urls = [f"http://127.0.0.1:{free_port()}" for _ in _ROLES]
        self.killed_at = defaultdict(list)
        """By worker id."""
        self._stack, self._flags, self._processes = stack, flags, {}
        self._folder = stack.enter_context(TemporaryDirectory())  # A killed process cannot tidy up.

    @property
    def flags(self):
        return [word for role, url in zip(_ROLES, self.urls, strict=True) for word in (f"--{role}", url)]

    async def start(self, position):
        flags = (f"--{_ROLES[position]}=1", f"--port={Address.parse(self.urls[position]).port}", *self._flags)
        process = await Command.start(self._stack, "simulate", *flags, TMPDIR=self._folder)
        self._processes[position] = process
        await process.line_with("kvrouter serve")

    async def kill_in_turns(self, every_s, until, replicas):
        """Spares the last ready engine of a role, so that the fleet can always serve."""
        chance, ids = random.Random(0), await replicas[0].each("id")
        async with asyncio.TaskGroup() as restarts:
            while time.monotonic() + every_s < until:
                await asyncio.sleep(every_s)
                states = zip(*[await each.each("state") for each in replicas], strict=True)
                ready = [position for position, seen in enumerate(states) if set(seen) == {"ready"}]
                roles = Counter(_ROLES[position] for position in ready)
                if victims := [position for position in ready if roles[_ROLES[position]] > 1]:
                    position = chance.choice(victims)
                    self.killed_at[ids[position]].append(time.monotonic())
                    await self._processes[position].kill()
                    restarts.create_task(self.start(position))


async def send_traffic(pool, targets, options, until):
    """Each router gets the same requests at the same moments, on the routes that it has."""
    chance, sent, due_at = random.Random(1), [], time.monotonic()
    for number in itertools.count():
        due_at += chance.expovariate(options.rate)
        if due_at > until:
            break
        await asyncio.sleep(due_at - time.monotonic())
        path, body = draw_request(number, options.routes)
        asked = {
            name: asyncio.create_task(ask(pool, addresses[number % len(addresses)], path, body))
            for name, (addresses, routes) in targets.items()
            if path in routes
        }
        sent.append((path, body, asked))
    return [(path, body, {name: await each for name, each in asked.items()}) for path, body, asked in sent]


async def judge(pool, reference, results):
    """Prints the table, and returns how many requests kvrouter lost."""
    counts, examples = defaultdict(Counter), {}
    for path, body, answers in results:
        right = await ask(pool, reference, path, body)
        if right.status != 200 or not content_of(right, body["stream"])["text"]:
            raise RuntimeError(f"the engine that nobody kills answered {right.body[:200]}")
        for name, answer in answers.items():
            found = verdict(answer, right, body["stream"])
            counts[name, path][found] += 1
            if name == "kvrouter" and found != "whole":
                examples[path, found] = answer.body[-400:], right.body[-400:]
    print("| Router | Route | Requests | Lost | How |\n|---|---|---|---|---|")
    for (name, path), verdicts in sorted(counts.items()):
        total, whole = verdicts.total(), verdicts.pop("whole", 0)
        print(f"| {name} | `{path}` | {total} | {total - whole} | {dict(verdicts) or ''} |")
    for case, (ending, right_ending) in examples.items():
        print(*case, "ended in", ending, "where the right reply has", right_ending)
    return sum(verdicts.total() for (name, _), verdicts in counts.items() if name == "kvrouter")


def show_pauses(results, killed_at):
    gaps_ms = {True: [], False: []}
    for _, body, answers in results:
        answer = answers["kvrouter"]
        if body["stream"] and answer.read_at:
            kills = killed_at[answer.decode_worker]
            was_broken = any(answer.read_at[0] < each < answer.read_at[-1] for each in kills)
            gaps_ms[was_broken].append(answer.longest_gap_s * 1000)
    print("\n| Longest gap in a stream of kvrouter | Streams | Median, ms | p99, ms | Highest, ms |")
    print("|---|---|---|---|---|")
    for label, gaps in (("Its worker was killed", gaps_ms[True]), ("It was not", gaps_ms[False])):
        if len(gaps) > 1:
            cuts = statistics.quantiles(gaps, n=100, method="inclusive")
            print(f"| {label} | {len(gaps)} | {cuts[49]:.0f} | {cuts[98]:.0f} | {max(gaps):.0f} |")


async def show_counters(replicas):
    totals = Counter()
    for replica in replicas:
        for line in (await replica.admin.get("/metrics")).text.splitlines():
            if line.startswith(("kvrouter_retries_total", "kvrouter_resum")):
                series, value = line.rsplit(" ", 1)
                totals[series] += int(float(value))
    print("", *(f"{series} {total}" for series, total in totals.items() if total), sep="\n")


async def start_peer(stack, fleet):
    """Its health checks are as quick as ours. It cannot follow an event address that a restart changes."""
    command = [VLLM_ROUTER, "--vllm-pd-disaggregation", *fleet.flags]
    command += ["--prefill-policy", "cache_aware", "--decode-policy", "round_robin"]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
    command += ["--worker-startup-check-interval", "1", "--health-check-interval-secs", "1"]
    command += ["--health-failure-threshold", "1", "--health-success-threshold", "1"]
    return await start_router(stack, "/readiness", *command)


async def main(options):
    async with AsyncExitStack() as stack:
        tokenizer = write_tokenizer(Path(stack.enter_context(TemporaryDirectory())))
        rig, pool = Rig(stack, tokenizer), stack.enter_context(closing(ConnectionPool()))
        fleet = Fleet(stack, [f"--connector={options.connector}", f"--time-scale={_TIME_SCALE}"])
        await asyncio.gather(*map(fleet.start, range(len(_ROLES))))
        flags = (f"--redis={(await rig.redis()).url}", f"--tokenizer={tokenizer}", "--probe-interval=1")
        flags += (f"--bypass={options.bypass}",)
        replicas = [await rig.router_process(*fleet.flags, *flags) for _ in range(2)]
        await until_acquainted(*replicas)
        targets = {"kvrouter": ([Address.parse(each.url) for each in replicas], _ROUTES)}
        if not VLLM_ROUTER.exists():
            print(NO_PEER)
        elif options.connector == "nixl":
            targets["vllm-router"] = [(await start_peer(stack, fleet)).address], _PEERS_ROUTES

        until = time.monotonic() + options.minutes * 60
        results, _ = await asyncio.gather(
            send_traffic(pool, targets, options, until), fleet.kill_in_turns(options.every, until, replicas)
        )
        print(f"{sum(map(len, fleet.killed_at.values()))} kills in {options.minutes:g} minutes\n")
        reference = await rig.engine(kind="sglang" if options.connector == "sglang" else "vllm")
        lost = await judge(pool, Address.parse(reference.url), results)
        show_pauses(results, fleet.killed_at)
        await show_counters(replicas)
        errors = [line for each in replicas for line in each.command.lines if '"level": "error"' in line]
        print(*errors[:3], sep="\n")
    return bool(lost or errors)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--rate", type=float, default=18, help="Requests a second.")
    parser.add_argument("--every", type=float, default=4, help="Seconds between kills.")
    parser.add_argument("--connector", choices=("nixl", "nixl_push", "sglang"), default="nixl")
    parser.add_argument("--bypass", choices=("never", "auto"), default="never", help="The routers' setting.")
    parser.add_argument("--routes", nargs="+", choices=_ROUTES, default=_ROUTES)
    sys.exit(uvloop.run(main(parser.parse_args())))
