"""A stream that waits long for its engine is not idle to a load balancer, and can still be retried."""

import asyncio

import anthropic
import openai
import pytest

from tests.support.apis import PATHS, Clients
from tests.support.rig import words
from tests.support.stub import reply
from tests.support.waiting import eventually

BODY = {"model": "sim", "prompt": [1], "stream": True, "max_tokens": 200}
KEEP_ALIVE = ": keep-alive"


async def test_headers_and_comments_come_before_the_first_token_and_a_retry_still_follows(rig):
    doomed, sound = await rig.engines(2)
    gateway = await rig.router(doomed, sound, keep_alive_interval="50ms", policy="round_robin")
    doomed.faults.hang = True
    async with gateway.http.stream("POST", "/v1/completions", json=BODY) as stream:
        assert (stream.status_code, stream.headers["content-type"][:17]) == (200, "text/event-stream")
        lines = stream.aiter_lines()
        assert [await anext(lines) for _ in range(4)] == [KEEP_ALIVE, ""] * 2
        await doomed.stop()
        events = [line async for line in lines if line.startswith("data:")]
    assert (len(events), events[-1]) == (201, "data: [DONE]")
    assert await gateway.metric("requests_total", outcome="ok") == 1


async def test_a_pause_in_the_middle_of_a_stream_is_filled_too(rig):
    engine = await rig.engine(time_scale=0.1)
    gateway = await rig.router(engine, keep_alive_interval="100ms")
    async with gateway.http.stream("POST", "/v1/completions", json=BODY) as stream:
        lines, seen = stream.aiter_lines(), []
        while not (seen and seen[-1].startswith("data:")):
            seen.append(await anext(lines))
        engine.pause()
        while seen[-1] != KEEP_ALIVE:
            seen.append(await anext(lines))
        engine.resume()
        seen += [line async for line in lines]
    assert sum(line.startswith("data:") for line in seen) == 201


@pytest.mark.parametrize("api", PATHS)
async def test_the_official_clients_read_past_comments_and_raise_a_late_refusal(rig, api):
    engine, may_refuse = await rig.engine(), asyncio.Event()

    async def refuse(call):
        await may_refuse.wait()
        return reply({"error": {"message": "the prompt is too long"}}, 400)

    async def ask(worker, release):
        gateway = await rig.router(worker, keep_alive_interval="10ms")
        async with Clients(gateway) as clients:

            async def on_head(response):
                release()

            for each in (clients.openai, clients.anthropic):
                each._client.event_hooks["response"].append(on_head)
            return await clients.ask(api, words(20, 0), stream=True)

    engine.pause()
    assert (await ask(engine, engine.resume)).text
    with pytest.raises((openai.APIError, anthropic.APIStatusError), match="the prompt is too long"):
        await ask((await rig.stub(routes={PATHS[api]: refuse})).url, may_refuse.set)


async def test_a_request_that_is_not_streamed_keeps_its_status(rig):
    engine = await rig.engine()
    gateway = await rig.router(engine, keep_alive_interval="1ms", request_timeout="100ms")
    engine.faults.hang = True
    assert (await gateway.post(prompt=[1])).status_code == 504
    await eventually(lambda: not engine.open_requests)
