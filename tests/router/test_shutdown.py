"""SIGTERM, with the router as a process of its own."""

from tests.support.waiting import eventually


async def stopping_router(rig, *flags):
    """A router that has had SIGTERM while one stream runs on a paused engine."""
    engine = await rig.engine(time_scale=0.1)
    gateway = await rig.router_process("--worker", engine.url, *flags)
    request = gateway.http.stream(
        "POST", "/v1/completions", json={"prompt": [1], "stream": True, "max_tokens": 300}
    )
    stream = await rig.stack.enter_async_context(request)
    engine.pause()
    gateway.command.process.terminate()

    async def is_not_ready():
        return (await gateway.http.get("/ready")).status_code == 503

    await eventually(is_not_ready)
    return gateway, engine, stream


async def test_streams_finish_while_the_port_stays_open_and_then_the_process_exits(rig):
    gateway, engine, stream = await stopping_router(rig, "--shutdown-delay", "0")
    late = await gateway.post(prompt=[1])
    assert (late.status_code, late.json()["error"]["code"], late.headers["retry-after"]) == (
        503,
        "shutting_down",
        "1",
    )
    assert (await gateway.http.get("/health")).status_code == 200
    engine.resume()
    assert (await stream.aread()).count(b'"text"') == 300
    assert await gateway.command.ended() == 0


async def test_new_requests_are_served_during_the_delay_and_a_second_signal_ends_it(rig):
    gateway, engine, _ = await stopping_router(rig, "--shutdown-delay", "600")
    engine.resume()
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
