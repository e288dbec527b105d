"""The upstream HTTP client and the event framer."""

import asyncio
import socket
import ssl
import time

import pytest
import trustme

from kvrouter.router.http.address import Address
from kvrouter.router.http.errors import UnreachableError, UpstreamError
from kvrouter.router.http.pool import ConnectionPool
from kvrouter.router.protocol.sse import EventFramer
from tests.support.stub import STREAM_HEAD, chunk, reply
from tests.support.waiting import eventually


@pytest.fixture
async def pool():
    pool = ConnectionPool()
    yield pool
    pool.close()


async def fetch(pool, stub, path="/health"):
    return await pool.fetch(Address.parse(stub.url), path, [])


async def test_a_connection_is_reused_but_expires_before_the_engine_closes_it(rig, pool):
    stub = await rig.stub()
    for _ in range(3):
        await fetch(pool, stub)
    assert stub.connections == 1
    pool.expire_idle(time.monotonic() + 4)
    await eventually(lambda: not stub.open_writers)
    assert await fetch(pool, stub) == (200, b"")


async def test_no_cap_applies_to_connections_in_use(rig, pool):
    everyone = asyncio.Barrier(300)

    async def wait_for_all(call):
        await everyone.wait()
        return reply("ok")

    stub = await rig.stub(routes={"/wait": wait_for_all})
    assert await asyncio.gather(*(fetch(pool, stub, "/wait") for _ in range(300))) == [(200, b"ok")] * 300


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        (b"HTTP/1.1 100 Continue\r\n\r\n" + reply("hi"), b"hi"),
        (b"HTTP/1.0 200 OK\r\n\r\nuntil the end", b"until the end"),
        (STREAM_HEAD + chunk(b"a") + chunk(b"bc") + b"0\r\ntrailer: 1\r\n\r\n", b"abc"),
        (reply("hi") + reply("unasked"), b"hi"),
        (reply("cut short")[:-3], "middle of the reply"),
        (STREAM_HEAD + chunk(b"a"), "middle of the reply"),
        (b"HTTP/1.1 200", "middle of the reply"),
        (b"SSH-2.0\r\n", "not valid HTTP"),
        (b"HTTP/1.1 200 OK\r\n" + b"a: b\r\n" * 100_000, "headers are too large"),
    ],
    ids=range(9),
)
async def test_each_way_that_a_reply_can_end(rig, pool, raw, expected):
    async def answer(call):
        call.writer.write(raw)
        call.writer.close()

    stub = await rig.stub(routes={"/odd": answer})
    if isinstance(expected, bytes):
        assert await fetch(pool, stub, "/odd") == (200, expected)
    else:
        with pytest.raises(UpstreamError, match=expected):
            await fetch(pool, stub, "/odd")
    assert await fetch(pool, stub) == (200, b"")


async def test_a_reader_that_lags_holds_the_engine_back(rig, pool):
    block, blocks = b"x" * 2**16, 2048

    async def flood(call):
        call.writer.write(STREAM_HEAD)
        for _ in range(blocks):
            call.writer.write(chunk(block))
            await call.writer.drain()
        return chunk(b"")

    stub = await rig.stub(routes={"/flood": flood})
    response = await pool.request(Address.parse(stub.url), "GET", "/flood", [])
    await eventually(stub.calls[0].writer.transport.get_write_buffer_size)
    for _ in range(200):
        await fetch(pool, stub)
    pieces = []
    while data := await response.read():
        pieces.append(len(data))
    response.close()
    assert sum(pieces) == len(block) * blocks
    assert max(pieces) < 2**20


async def test_tls_is_verified(rig, pool, tmp_path, monkeypatch):
    authority, server = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(server)
    stub = await rig.stub(ssl=server)
    with pytest.raises(UnreachableError, match="CERTIFICATE_VERIFY_FAILED"):
        await fetch(ConnectionPool(), stub)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    assert await fetch(pool, stub) == (200, b"")


async def test_a_reader_that_lags_loses_nothing_when_an_https_engine_closes(rig, pool, tmp_path, monkeypatch):
    authority, server = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(server)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    enough_to_pause = b"x" * (2**18 + 1)
    stub = await rig.stub(ssl=server, routes={"/long": STREAM_HEAD + chunk(enough_to_pause)})
    response = await pool.request(Address.parse(stub.url), "GET", "/long", [])
    await eventually(lambda: response._buffered == len(enough_to_pause))
    engine = stub.calls[0].writer
    engine.write(chunk(b"end") + chunk(b""))
    await fetch(pool, stub)  # A round trip, after which those bytes have come.
    engine.transport.abort()
    await fetch(pool, stub)
    assert await response.read_all(2**20) == enough_to_pause + b"end"
    response.close()


async def test_ipv6_and_a_base_path(rig, pool):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    stub = await rig.stub(host="::1", routes={"/engine/health": reply("ok")})
    assert await pool.fetch(Address.parse(f"{stub.url}/engine/v1/"), "/health", []) == (200, b"ok")
    assert stub.calls[0].headers["host"] == f"[::1]:{stub.port}"


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_at_any_two_cuts_the_framer_yields_exactly_the_complete_events(newline):
    events = [
        line + newline * 2 for line in ("data: é🙂".encode(), b"event: a" + newline + b"data: b", b": c")
    ]
    stream = b"".join(events)
    for first in range(len(stream)):
        for second in range(first, len(stream)):
            framer, sent, fed = EventFramer(), b"", 0
            for cut in (first, second, len(stream)):
                sent += framer.feed(stream[fed:cut])
                fed = cut
                prefixes = (b"".join(events[:count]) for count in range(len(events) + 1))
                assert sent == max(each for each in prefixes if len(each) <= fed)
