"""Starts engines and routers on loopback for one test, and stops them after it."""

import asyncio
import random
import re
import socket
import ssl
from contextlib import AsyncExitStack, ExitStack, suppress
from tempfile import TemporaryDirectory

import httpx
from prometheus_client.parser import text_string_to_metric_families

from kvrouter.router.app.run import run_router
from kvrouter.router.config.load import load_settings
from kvrouter.simulator.config import EngineConfig
from kvrouter.simulator.engine import Engine
from kvrouter.simulator.sampler import sample_word
from kvrouter.simulator.words import COMMON_WORDS
from tests.support.process import Command
from tests.support.publisher import Publisher, Relay
from tests.support.redis_server import RedisServer
from tests.support.stub import Stub
from tests.support.waiting import eventually

_TLS = ssl.create_default_context()  # Shared, since making one per client takes longer than most tests.
_PORT_BLOCK = 250


def tokens(count, seed):
    return random.Random(seed).choices(range(10, 30_000), k=count)


def words(count, seed):
    return " ".join(random.Random(seed).choices(sorted(COMMON_WORDS), k=count))


def _own_ports():
    """Below the simulator's and the kernel's. A block belongs to the process that holds its first port."""
    with ExitStack() as claims:
        for first in range(10_000, 20_000, _PORT_BLOCK):
            with suppress(OSError):
                claims.enter_context(socket.socket()).bind(("127.0.0.1", first))
                yield from range(first + 1, first + _PORT_BLOCK)


_PORTS = _own_ports()


def free_port():
    for port in _PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no free port is left")


def http_client(url, **options):
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=8)
    return httpx.AsyncClient(base_url=url, timeout=60, trust_env=False, verify=_TLS, limits=limits, **options)


def prefill_of(reply):
    return reply.headers["x-kvrouter-prefill"]


async def until_acquainted(*gateways):
    names = sorted([(await gateway.store())["replica"] for gateway in gateways])
    for gateway in gateways:
        await gateway.until_store("replicas", names)


async def until_only_stored(redis, worker_id):
    async def no_other_has_keys():
        return {key.split("{")[1].split("/")[0] for key in await redis.keys("*{*")} == {worker_id}

    await eventually(no_other_has_keys)


async def warm(engine, path="/v1/completions", headers=None, **body):
    """Fill an engine's cache behind the router's back, so that only events can tell it."""
    async with http_client(engine.url) as client:
        reply = await client.post(
            path, json={"model": engine.config.model, "max_tokens": 1, **body}, headers=headers
        )
        assert reply.status_code == 200, reply.text


class Gateway:
    """A router, seen through its HTTP routes."""

    def __init__(self, url, http, admin):
        self.url, self.http, self.admin = url, http, admin
        self._background = []

    async def ready(self):
        async def is_ready():
            try:
                return (await self.http.get("/ready")).status_code == 200
            except httpx.TransportError:
                return False

        await eventually(is_ready)

    async def post(self, path="/v1/completions", headers=None, **body):
        return await self.http.post(path, json={"model": "sim", "max_tokens": 2, **body}, headers=headers)

    async def complete(self, prompt, **body):
        reply = await self.post(prompt=prompt, **body)
        assert reply.status_code == 200, reply.text
        return reply

    async def chat(self, messages, **body):
        reply = await self.post("/v1/chat/completions", messages=messages, **body)
        assert reply.status_code == 200, reply.text
        return reply

    def begin(self, prompt, **body):
        """Send a request without waiting. Cancelling the task makes its client leave."""
        self._background.append(asyncio.create_task(self.post(prompt=prompt, **body)))
        return self._background[-1]

    async def leave(self):
        for task in self._background:
            task.cancel()
        await asyncio.gather(*self._background, return_exceptions=True)

    async def explain(self, prompt=None, **body):
        reply = await self.admin.post(
            "/admin/explain", json={"model": "sim", **({"prompt": prompt} if prompt else {}), **body}
        )
        assert reply.status_code == 200, reply.text
        return reply.json()

    async def cached(self, prompt=None, **body):
        """The predicted cached tokens of each candidate, in the order that the workers were given."""
        return [
            candidate["cached_tokens"] for candidate in (await self.explain(prompt, **body))["candidates"]
        ]

    async def until_cached(self, expected, prompt=None, **body):
        async def matches():
            return await self.cached(prompt, **body) == expected

        await eventually(matches)

    async def workers(self):
        reply = await self.admin.get("/admin/workers")
        assert reply.status_code == 200, reply.text
        return reply.json()["workers"]

    async def each(self, field):
        return [worker[field] for worker in await self.workers()]

    async def until(self, field, expected):
        async def matches():
            return await self.each(field) == expected

        await eventually(matches)

    async def rank(self, worker=0, rank=0):
        return (await self.workers())[worker]["ranks"][rank]

    async def store(self):
        return (await self.admin.get("/admin/store")).json()

    async def until_store(self, field, expected):
        async def matches():
            return (await self.store())[field] == expected

        await eventually(matches)

    async def until_states(self, expected):
        """By id, since discovered workers join in no fixed order."""

        async def matches():
            return {worker["id"]: worker["state"] for worker in await self.workers()} == expected

        await eventually(matches)

    async def worker(self, worker_id):
        return (await self.admin.get(f"/admin/workers/{worker_id}")).json()

    async def discovery(self):
        return (await self.admin.get("/admin/discovery")).json()

    async def until_source(self, state, error="", position=0):
        """Wait until a selector or the config file is in this state, with these words in its last error."""

        async def source():
            found = (await self.discovery())["sources"][position]
            return found["state"] == state and error in (found["last_error"] or "") and found

        return await eventually(source)

    async def until_skipped(self, expected):
        async def matches():
            return {
                each["pod"]: each["reason"] for each in (await self.discovery())["skipped_pods"]
            } == expected

        await eventually(matches)

    async def until_stored(self, worker=0):
        """Wait until Redis has all that this router has applied of a worker's first rank."""

        async def is_stored():
            rank = await self.rank(worker)
            return (
                rank["stored"]["lease_holder"] and rank["stored"]["stored_seq"] == rank["events"]["last_seq"]
            )

        await eventually(is_stored)

    async def holds_lease(self, worker=0):
        return (await self.rank(worker))["stored"]["lease_holder"] == (await self.store())["replica"]

    async def blocks(self, worker=0):
        path = f"/admin/workers/{(await self.each('id'))[worker]}/blocks?limit=10000"
        return (await self.admin.get(path)).json()["blocks"]

    async def hashes(self, worker=0):
        return {int(block["hash"], 16) for block in await self.blocks(worker)}

    async def until_applied(self, seq, worker=0):
        async def applied():
            return (await self.rank(worker))["events"]["last_seq"] == seq

        await eventually(applied)

    async def until_mirrors(self, engines):
        await self.until(
            "cached_blocks", [sum(len(rank.cached_hashes) for rank in each.ranks) for each in engines]
        )

    async def until_warned(self, reason, worker=0):
        async def warning():
            return next(
                (each for each in (await self.each("warnings"))[worker] if each.startswith(f"{reason}:")),
                None,
            )

        text = await eventually(warning)
        assert await self.metric("worker_warning", reason=reason) >= 1
        return text

    async def metric(self, name, **labels):
        """The sum of a series over every label set that has these labels."""
        lines = (await self.admin.get("/metrics")).text.split("\n")
        family = re.sub(r"_(bucket|count|sum)$", "", name)
        assert any(line.startswith(f"# TYPE kvrouter_{family} ") for line in lines), f"no series {name}"
        # Parsing them all would take most of a poll.
        wanted = [line for line in lines if line.startswith((f"kvrouter_{name}{{", f"kvrouter_{name} "))]
        return sum(
            sample.value
            for family in text_string_to_metric_families("\n".join(wanted))
            for sample in family.samples
            if labels.items() <= sample.labels.items()
        )


class Rig:
    def __init__(self, stack, tokenizer_dir):
        self.stack = stack
        # Whether a bypass pays depends on learnt times, so only the tests that ask for it get it.
        self.default_flags = {"port": "0", "probe_interval": "0.1", "bypass": "never"}
        self._tokenizer_dir = tokenizer_dir

    async def engine(self, sampler=sample_word, **config):
        config = {"time_scale": 0, "tokenizer_dir": self._tokenizer_dir, **config}
        return await self.stack.enter_async_context(Engine(EngineConfig(**config), sampler))

    async def engines(self, count, **config):
        return [await self.engine(**config) for _ in range(count)]

    async def pair(self, **config):
        return [await self.engine(role="prefill", **config), await self.engine(role="decode", **config)]

    async def stub(self, kind="vllm", host="127.0.0.1", ssl=None, routes=()):
        stub = Stub(kind, **dict(routes))
        await stub.start(host, ssl)
        self.stack.push_async_callback(stub.stop)
        return stub

    def publisher(self, **options):
        publisher = Publisher(**options)
        self.stack.push_async_callback(publisher.stop)
        return publisher

    async def router(self, *workers, ready=True, **flags):
        """Each worker is a simulated engine, or the SPEC of an unsplit one. Flags are those of `serve`."""
        flags = self.default_flags | flags
        for worker in workers:
            role, spec = ("worker", worker) if isinstance(worker, str) else (worker.config.role, worker.spec)
            flags[role] = [*flags.get(role, ()), spec]
        life = await self.stack.enter_async_context(AsyncExitStack())
        running = await life.enter_async_context(run_router(load_settings(flags, {})))
        gateway = await self.gateway(running.url, running.admin_url, flags.get("admin_key"))
        gateway.stop, gateway.router = life.aclose, running.router
        if ready:
            await gateway.ready()
        return gateway

    async def router_process(self, *flags):
        """A router that can be killed or paused, through the gateway's `command`."""
        defaults = "--port", "0", "--probe-interval", "0.1", "--bypass", "never"
        command = await Command.start(self.stack, "serve", *defaults, *flags)
        gateway = await self.gateway(await command.url())
        gateway.command = command
        await gateway.ready()
        return gateway

    async def redis(self, *settings, **options):
        server = RedisServer(free_port(), self.stack.enter_context(TemporaryDirectory()), settings, **options)
        self.stack.push_async_callback(server.kill)
        await server.start()
        return server

    def relay(self, engine):
        relay = Relay(engine)
        self.stack.push_async_callback(relay.stop)
        return relay

    async def gateway(self, url, admin_url=None, admin_key=None):
        headers = {"authorization": f"Bearer {admin_key}"} if admin_key else {}
        http = await self.stack.enter_async_context(http_client(url))
        admin = await self.stack.enter_async_context(http_client(admin_url or url, headers=headers))
        gateway = Gateway(url, http, admin)
        self.stack.push_async_callback(gateway.leave)
        return gateway

    async def scripted(self, kind="vllm", replay=True, **flags):
        """A router with one worker, whose events the test publishes."""
        stub, publisher = await self.stub(kind), self.publisher(replay=replay)
        gateway = await self.router(f"{stub.url},{publisher.spec}", **flags)
        await publisher.subscribed()
        return gateway, publisher
