"""A reranker and a vision model on vLLM, behind one router."""

import base64
import struct
import zlib
from contextlib import ExitStack

import pytest

from tests.engines.clients import story
from tests.engines.launch import RERANKER, VISION_MODEL, vllm
from tests.engines.session import Session
from tests.support.waiting import eventually

pytestmark = pytest.mark.timeout(1500)

QUERY, DOCUMENTS = "Where is Paris?", ["Bananas are yellow.", "Paris is in France."]


@pytest.fixture(scope="module")
def reranker():
    flags = f"--model {RERANKER} --served-model-name reranker --max-model-len 512 --no-enable-prefix-caching"
    with ExitStack() as stack:
        yield vllm(stack, "reranker", flags=flags)


@pytest.fixture(scope="module")
def vision():
    flags = f"--model {VISION_MODEL} --served-model-name vision --enable-scale-out --skip-mm-profiling"
    with ExitStack() as stack:
        yield vllm(stack, "vision", flags=flags + ' --mm-processor-kwargs {"do_image_splitting":false}')


async def test_rerank_score_classify_and_pooling(rig, reranker, vision):
    session = await Session.start(rig, [reranker], [f"--worker={reranker.url}"])
    direct = await rig.gateway(reranker.url)
    for paths, body, field in [
        (["/rerank", "/v1/rerank", "/v2/rerank"], {"query": QUERY, "documents": DOCUMENTS}, "results"),
        (["/score", "/v1/score"], {"queries": QUERY, "documents": DOCUMENTS}, "data"),
        (["/classify"], {"input": QUERY}, "data"),
        (["/pooling"], {"input": QUERY, "task": "classify"}, "data"),
    ]:
        for path in paths:
            salted = body | {"model": "reranker", "cache_salt": "ours"}
            ours, theirs = [await each.http.post(path, json=salted) for each in (session.gateway, direct)]
            assert ours.status_code == 200, ours.text
            assert ours.json()["usage"] == theirs.json()["usage"]
            assert [each["index"] for each in ours.json()[field]] == [
                e["index"] for e in theirs.json()[field]
            ]
    # Its model has no such route, and the worker is none the worse for being asked.
    assert (await session.gateway.http.post("/v2/embed", json={"texts": [QUERY]})).status_code == 404
    assert await session.gateway.each("state") == ["ready"]


def picture(colour):
    """A PNG of one colour."""

    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    head, rows = struct.pack(">IIBBBBB", 32, 32, 8, 2, 0, 0, 0), (b"\0" + bytes(colour) * 32) * 32
    png = b"\x89PNG\r\n\x1a\n" + b"".join(
        map(chunk, (b"IHDR" + head, b"IDAT" + zlib.compress(rows), b"IEND"))
    )
    return {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(png).decode()}"},
    }


async def test_hits_past_an_image_are_predicted_from_events(rig, vision):
    session = await Session.start(rig, [vision], [f"--worker={vision.url}"])
    gateway = session.gateway

    async def hit(messages):
        reply = await gateway.chat(messages, model="vision")
        cached = reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]
        print(f"\n  prompt={reply.json()['usage']['prompt_tokens']} cached={cached}", end=" ")
        assert int(reply.headers["x-kvrouter-cached-tokens"]) == cached

        async def is_confirmed():
            (candidate,) = (await gateway.explain(model="vision", messages=messages))["candidates"]
            return candidate["cached_tokens"] == candidate["cached_by_source"]["device"] > 128

        await eventually(is_confirmed)
        return cached

    red, blue = (
        [{"role": "user", "content": [picture(colour), {"type": "text", "text": story(0)}]}]
        for colour in ((255, 0, 0), (0, 0, 255))
    )
    later = [{"role": "assistant", "content": "It is red."}, {"role": "user", "content": story(1)}]
    assert await hit(red) == await hit(blue) == 0
    assert await hit(red + later) > 128
    assert await gateway.metric("tokenize_fallbacks_total", fallback="worker", reason="media") == 2
