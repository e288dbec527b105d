"""Request bodies with a Content-Encoding."""

import asyncio
import gzip
import json
import tracemalloc
import zlib

import pytest

from kvrouter.router.pipeline.inflater import Inflater
from tests.support.bodies import body_for
from tests.support.rig import words
from tests.support.stub import reply
from tests.support.waiting import eventually

CHAT = "/v1/chat/completions"
BODY = json.dumps(body_for(CHAT, padding=words(60_000, 1))).encode()


def post(gateway, content, encoding="gzip"):
    return gateway.http.post(CHAT, content=content, headers={"content-encoding": encoding})


def padded(size):
    return gzip.compress(json.dumps(body_for(CHAT, padding="x" * size)).encode())


async def test_the_engine_gets_the_body_inflated(rig):
    stub = await rig.stub(routes={CHAT: reply({})})
    gateway = await rig.router(stub.url)

    async def in_pieces():
        packed = gzip.compress(BODY)
        for at in range(0, len(packed), 5000):
            yield packed[at : at + 5000]

    for content, encoding in [
        (gzip.compress(BODY), "GZip"),
        (in_pieces(), "gzip"),
        (gzip.compress(BODY[:99]) + gzip.compress(BODY[99:]), "x-gzip"),
        (zlib.compress(BODY), "deflate"),
        (BODY, "identity"),
    ]:
        assert (await post(gateway, content, encoding)).status_code == 200
        sent = stub.calls_to(CHAT)[-1]
        assert (sent.body, "content-encoding" in sent.headers) == (BODY, False)


async def test_bad_encodings_are_refused_with_their_cause(rig):
    engine = await rig.engine()
    gateway, packed = await rig.router(engine), gzip.compress(BODY)
    for content, encoding, status, cause in [
        (packed, "zstd", 415, "'zstd' is not supported. Use gzip"),
        (gzip.compress(packed), "gzip, gzip", 415, "not supported"),
        (BODY, "gzip", 400, "incorrect header check"),
        (packed[:-4], "gzip", 400, "cut short"),
        (b"", "gzip", 400, "cut short"),
        (packed[:-8] + bytes(8), "gzip", 400, "incorrect data check"),
        (packed + b"more", "gzip", 400, "incorrect header check"),
    ]:
        answer = await post(gateway, content, encoding)
        assert (answer.status_code, cause in answer.json()["error"]["message"]) == (status, True)
    assert (len(engine.requests), gateway.router.open_requests.bodies.used) == (0, 0)


async def test_inflating_stops_at_the_limit(rig):
    gateway = await rig.router(await rig.engine(), max_body_bytes="1MiB")
    huge = gzip.compress(bytes(2**20)) * 500
    tracemalloc.start()
    try:
        assert (await post(gateway, huge)).status_code == 413
        assert tracemalloc.get_traced_memory()[1] < 50 * 2**20
    finally:
        tracemalloc.stop()


async def test_the_inflated_size_counts_against_the_budget(rig):
    engine = await rig.engine()
    gateway = await rig.router(engine, max_open_bytes="1MiB")
    engine.pause()
    first = asyncio.create_task(post(gateway, padded(600_000)))
    await eventually(lambda: engine.open_requests)
    assert (await post(gateway, padded(600_000))).status_code == 503
    engine.resume()
    assert (await first).status_code == 200


@pytest.mark.parametrize(
    "packed", [gzip.compress(bytes(2**23)), gzip.compress(b"") * 5000], ids=["dense", "empty"]
)
def test_it_inflates_in_many_small_steps(packed):
    sizes = list(map(len, Inflater().feed(packed)))
    assert (sum(sizes), len(sizes) >= 32) == (len(gzip.decompress(packed)), True)
