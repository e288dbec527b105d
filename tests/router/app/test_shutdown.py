"""SIGTERM, with the router as a process of its own."""

import asyncio

import pytest

from tests.support.raw_client import RawClient, request
from tests.support.stub import STREAM_HEAD, chunk, reply
from tests.support.waiting import eventually


async def until_not_ready(gateway):
    async def is_not_ready():
        return (await gateway.http.get("/ready")).status_code == 503

    await eventually(is_not_ready)


async def stopping_router(rig, *flags):
    """A router that has had SIGTERM while one stream runs, and the event that lets that stream end."""
    finish = asyncio.Event()

    async def answer(call):
        if b'"stream"' not in call.body:
            return reply({})
        call.writer.write(STREAM_HEAD + chunk(b"data: first\n\n"))
        await finish.wait()
        return chunk(b"data: [DONE]\n\n") + chunk(b"")

    stub = await rig.stub(routes={"/v1/completions": answer})
    gateway = await rig.router_process("--worker", stub.url, *flags)
    body = {"prompt": [1], "stream": True}
    opening = gateway.http.stream("POST", "/v1/completions", json=body, headers={"connection": "close"})
    stream = await rig.stack.enter_async_context(opening)
    gateway.command.process.terminate()
    await until_not_ready(gateway)
    return gateway, finish, stream


async def test_streams_finish_while_the_port_stays_open_and_then_the_process_exits(rig):
    gateway, finish, stream = await stopping_router(rig, "--shutdown-delay", "0")
    await gateway.command.line_with('"stopping"')
    late = await gateway.post(prompt=[1])
    assert (late.status_code, late.json()["error"]["code"], late.headers["retry-after"]) == (
        503,
        "shutting_down",
        "1",
    )
    assert (await gateway.http.get("/health")).status_code == 200
    finish.set()
    assert await stream.aread() == b"data: first\n\ndata: [DONE]\n\n"
    assert await gateway.command.ended() == 0


async def test_new_requests_are_served_during_the_delay_and_a_second_signal_ends_it(rig):
    gateway, _, _ = await stopping_router(rig, "--shutdown-delay", "600")
    await gateway.complete([1])
    gateway.command.process.terminate()
    assert await gateway.command.ended() == -15


async def test_a_stream_that_outlasts_the_grace_ends_in_an_error_event(rig):
    engine = await rig.engine()
    engine.faults.stall_after_chunks = 2
    gateway = await rig.router(engine, shutdown_grace="50ms")
    body = {"prompt": [1], "stream": True}
    async with (await rig.gateway(gateway.url)).http.stream("POST", "/v1/completions", json=body) as stream:
        await gateway.stop()
        assert b'"code":"shutting_down"' in await stream.aread()


async def test_a_finished_reply_is_read_to_its_end_however_slowly(rig, monkeypatch):
    monkeypatch.setattr("kvrouter.router.app.server._LAST_READ_S", 0)
    stub = await rig.stub(routes={"/v1/completions": reply(b" " * 2**24)})
    gateway = await rig.router(stub.url)
    client = await RawClient.open(rig, gateway, request("/v1/completions", {"prompt": [1]}))
    await eventually(lambda: gateway.metric("requests_total", outcome="ok"))
    stopping = asyncio.create_task(gateway.stop())
    assert len((await client.reply()).content) == 2**24
    await stopping


@pytest.mark.parametrize("is_the_last_request", [True, False])
async def test_a_connection_that_was_left_open_gets_one_more_reply(rig, monkeypatch, is_the_last_request):
    """A balancer of connections, as in Kubernetes, cannot move it, and its client cannot know of the stop."""
    monkeypatch.setattr("kvrouter.router.pipeline.open_requests._LINGER_S", 600)
    engine = await rig.engine()
    gateway = await rig.router(engine)
    short = request("/v1/completions", {"prompt": [1], "max_tokens": 1})
    idle = await RawClient.open(rig, gateway, short)
    await idle.reply()
    engine.pause()
    busy = await RawClient.open(rig, gateway, short)
    await eventually(lambda: engine.open_requests)
    stopping = asyncio.create_task(gateway.stop())
    await until_not_ready(gateway)

    client = busy if is_the_last_request else idle
    if not is_the_last_request:
        await idle.send(short)
        await eventually(lambda: engine.open_requests == 2)
    engine.resume()
    assert "connection" not in (await busy.reply()).headers
    if is_the_last_request:
        await busy.send(short)
    last = await client.reply()
    assert (last.status_code, last.headers["connection"], await client.rest()) == (200, "close", b"")
    monkeypatch.setattr("kvrouter.router.pipeline.open_requests._LINGER_S", 0)
    await stopping
