"""Full queues, and IPv6."""

import asyncio
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from kvrouter.events.addresses import needs_ipv6, resolve_host
from tests.events.test_subscriber import follow, root
from tests.support.rig import free_port, tokens, warm


@pytest.mark.parametrize("ending", ["subscriber catches up", "publisher dies"])
def test_15000_batches_at_once_are_only_late(ending):
    command = [sys.executable, "-m", "tests.events.flood", ending]
    ended = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=99)
    assert ended.returncode == 0, ended.stderr


@pytest.fixture
def ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6")


@pytest.fixture
async def names(monkeypatch):
    """Stands in for DNS. ZMQ looks names up by itself, so those that it dials must be known to both."""
    table, loop = {}, asyncio.get_running_loop()

    async def getaddrinfo(host, *args, **options):
        addresses = table.get(host, [host])
        return [found for each in addresses for found in socket.getaddrinfo(each, *args, **options)]

    monkeypatch.setattr(loop, "getaddrinfo", getaddrinfo)
    return table


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_events_and_replay_work_on_ipv6(rig, ipv6, kind):
    engine, before, after = await rig.engine(kind=kind, host="::1"), tokens(33, 0), tokens(33, 1)
    await warm(engine, prompt=before)
    gateway = await rig.router(engine)
    await gateway.until_cached([32], before)
    engine.faults.replay_silent = True
    await warm(engine, prompt=after)
    await gateway.until_cached([32], after)


@pytest.mark.parametrize("host", ["[::1]", "six.test"])
async def test_a_publisher_that_connects_out_is_heard_on_ipv6(rig, ipv6, names, host):
    names["six.test"], port = ["::1"], free_port()
    engine = await rig.engine(events="connect", events_endpoint=f"tcp://[::1]:{port}")
    gateway = await rig.router(f"{engine.url},events=bind:tcp://{host}:{port}")
    await warm(engine, prompt=tokens(33, 0))
    await gateway.until_cached([32], tokens(33, 0))


async def test_replay_works_from_a_name_that_has_only_an_ipv6_address(rig, ipv6, names):
    names["six.test"] = ["::1"]
    engine = await rig.engine(host="::1")
    await warm(engine, prompt=tokens(33, 0))
    replay = engine.ranks[0].replay_endpoint.replace("[::1]", "six.test")
    gateway = await rig.router(f"{engine.url},replay={replay}")
    await gateway.until_cached([32], tokens(33, 0))


async def test_a_name_with_both_versions_is_dialled_on_ipv4(rig, ipv6, names):
    names["localhost"], publisher = ["::1", "127.0.0.1"], rig.publisher()
    publisher.replay_endpoint = publisher.replay_endpoint.replace("127.0.0.1", "localhost")
    publisher.send(root(1))
    following = await follow(rig, publisher, endpoint=publisher.endpoint.replace("127.0.0.1", "localhost"))
    await following.until(1)


@pytest.mark.parametrize(
    ("endpoint", "expected"),
    [("tcp://*:7500", True), ("tcp://[::]:7500", True), ("tcp://0.0.0.0:7500", False), ("ipc://[a]", False)],
)
async def test_a_wildcard_listens_in_both_versions(endpoint, expected):
    assert needs_ipv6(await resolve_host(endpoint)) is expected


async def test_lmcache_notices_arrive_on_ipv6(rig, ipv6):
    address = f"tcp://[::1]:{free_port()}"
    prefill = await rig.engine(role="prefill", connector="lmcache", lmcache_notify=address)
    decode = await rig.engine(role="decode", connector="lmcache")
    gateway = await rig.router(prefill, decode, lmcache_notify=address)
    await gateway.until("state", ["ready"] * 2)
    await gateway.complete(tokens(600, 0))
    assert await gateway.metric("lmcache_notices_total", outcome="received") == 1
