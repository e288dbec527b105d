"""A chunk waits twice in its turn's batch, to be relayed and to be written. Nothing may overtake it."""

import asyncio
import json
import re

import pytest

from kvrouter.router.http.batch import Batch
from tests.support.raw_client import RawClient, head, request
from tests.support.stub import STREAM_HEAD, chunk
from tests.support.waiting import eventually

PATH = "/v1/completions"
BODY = {"model": "sim", "prompt": [1], "stream": True}
DONE = b"data: [DONE]\n\n"
END = b"0\r\n\r\n"


def token(text):
    return b"data: %b\n\n" % json.dumps({"choices": [{"index": 0, "text": text}]}).encode()


def first_reply(data):
    """The body of a chunked reply, and what follows it."""
    body, data = b"", data.partition(b"\r\n\r\n")[2]
    while not data.startswith(END):
        size, _, data = data.partition(b"\r\n")
        length = int(size, 16)
        assert data[length : length + 2] == b"\r\n"
        body, data = body + data[:length], data[length + 2 :]
    return body, data.removeprefix(END)


async def begin(rig, *requests):
    """A stream that has had its first token, with the engine's end of it."""
    stub = await rig.stub(routes={PATH: STREAM_HEAD + chunk(token("a"))})
    gateway = await rig.router(stub.url)
    client = await RawClient.open(rig, gateway, b"".join(requests))
    [rank] = gateway.router.fleet.workers[0].ranks
    await eventually(lambda: any(each.response.is_awaited for each in rank.progress.streaming))
    return gateway, client, stub.calls_to(PATH)[0].writer


@pytest.fixture(params=["_pass_on", "flush"], ids=["unrelayed", "unwritten"])
def waiting(request, monkeypatch):
    """The jobs of one stage. They run only if the test runs them, so it decides what shares their turn."""
    jobs, add = [], Batch.add
    monkeypatch.setattr(
        Batch,
        "add",
        lambda batch, job: jobs.append(job) if job.__name__ == request.param else add(batch, job),
    )
    return jobs


async def test_a_waiting_chunk_goes_before_the_end_and_stays_out_of_the_next_reply(rig, waiting):
    unfinished = request(PATH, {**BODY, "model": "other"}, "connection: close")
    gateway, client, engine = await begin(rig, request(PATH, BODY), unfinished[:-1])
    engine.write(chunk(token("b")))
    await eventually(lambda: waiting)
    engine.write(chunk(DONE) + END)
    await eventually(lambda: gateway.metric("requests_total", outcome="ok"))
    for job in waiting:
        job()
    await client.send(unfinished[-1:])
    body, rest = first_reply(await client.rest())
    assert body == token("a") + token("b") + DONE
    assert rest.startswith(b"HTTP/1.1 404")


async def test_a_waiting_chunk_goes_before_the_error_when_its_engine_dies(rig, waiting):
    _, client, engine = await begin(rig, request(PATH, BODY, "connection: close"))
    engine.write(chunk(token("b")))
    await eventually(lambda: waiting)
    engine.transport.abort()
    body, rest = first_reply(await client.rest())
    assert body.startswith(token("a") + token("b") + b'data: {"error"')
    assert (body.endswith(DONE), rest) == (True, b"")


async def test_a_waiting_chunk_is_dropped_quietly_when_its_client_leaves(rig, waiting):
    gateway, client, engine = await begin(rig, request(PATH, BODY))
    engine.write(chunk(token("b")))
    await eventually(lambda: waiting)
    client.leave()
    await eventually(engine.is_closing)
    for job in waiting:
        job()
    assert await gateway.metric("open_requests") == 0


async def test_a_client_that_reads_late_holds_its_engine_back_and_gets_every_token_in_order(rig):
    ready = head("/ready", "connection: close", method="GET")
    gateway, client, engine = await begin(rig, request(PATH, BODY), ready)
    sent = 0
    while not engine.transport.get_write_buffer_size():
        engine.write(chunk(token(f"<{sent}>".ljust(4000))))
        sent += 1
        assert sent < 20_000
        await asyncio.sleep(0)
    engine.write(chunk(DONE) + END)
    body, rest = first_reply(await client.rest())
    assert re.findall(rb"<(\d+)>", body) == [b"%d" % each for each in range(sent)]
    assert (body.endswith(DONE), rest[:12]) == (True, b"HTTP/1.1 200")
    assert await gateway.metric("requests_total", outcome="ok") == 1
