"""A real NIXL pair, given by bare URLs, whose decode engine stops for 30 s."""

import asyncio
from contextlib import ExitStack

import pytest

from tests.engines.clients import story
from tests.engines.launch import MODEL, vllm
from tests.engines.pairs import Pair
from tests.engines.session import Session
from tests.support.waiting import eventually

pytestmark = pytest.mark.timeout(1500)
PAUSE_S = 30
REPLY_TOKENS = 120


@pytest.fixture(scope="module")
def pair():
    with ExitStack() as stack:
        # In 16 bits, a token can depend on whether its context was generated or prefilled.
        transfer = {"kv_connector": "NixlConnector", "kv_buffer_device": "cpu"}
        prefill, decode = [
            vllm(stack, name, transfer | {"kv_role": role}, flags="--dtype float32")
            for name, role in [("prefill", "kv_producer"), ("decode", "kv_consumer")]
        ]
        yield Pair(prefill, decode, decode, [])


async def chat(session, messages, has_begun=None):
    """Streams a reply, and checks its length and the predicted hit. Returns its text and that hit."""
    raw = await session.clients.openai.chat.completions.with_raw_response.create(
        model=MODEL,
        messages=messages,
        max_tokens=REPLY_TOKENS,
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"ignore_eos": True},
    )
    parts = []
    async for part in raw.parse():
        parts.append(part)
        if has_begun and len(parts) == 10:
            has_begun.set()
    usage, predicted = parts[-1].usage, int(raw.headers["x-kvrouter-cached-tokens"])
    hit = usage.prompt_tokens_details.cached_tokens
    print(f"\n  prompt={usage.prompt_tokens} predicted={predicted} cached={hit}", end=" ")
    assert (usage.completion_tokens, parts[-2].choices[0].finish_reason) == (REPLY_TOKENS, "length")
    assert predicted == hit
    return "".join(choice.delta.content or "" for part in parts for choice in part.choices), hit


@pytest.mark.parametrize("stopped", ["every process", "the engine core"])
async def test_decode_pauses_in_the_middle_of_a_chat(rig, pair, stopped):
    flags = [f"--prefill={pair.prefill.url}", f"--decode={pair.decode.url}"]
    session = await Session.start(rig, [pair.prefill, pair.decode], flags)
    first = [{"role": "user", "content": story(stopped)}]
    expected, _ = await chat(session, first)

    has_begun = asyncio.Event()
    paused = asyncio.create_task(chat(session, first, has_begun))
    await has_begun.wait()
    pair.decode.hang(keeps_http=stopped == "the engine core")
    try:
        await asyncio.sleep(PAUSE_S / 2)
        meanwhile = asyncio.create_task(chat(session, [{"role": "user", "content": story(f"{stopped} 2")}]))
        await asyncio.sleep(PAUSE_S / 2)
        # Once decode counts as hung, the prefill engine finishes the reply.
        await eventually(lambda: session.gateway.metric("resumed_streams_total", outcome="continued"))
        assert await session.gateway.each("state") == ["ready", "ready"]
    finally:
        pair.decode.resume()
    (text, hit), _ = await asyncio.gather(paused, meanwhile)
    assert (text, hit >= 128) == (expected, True)

    turn = [{"role": "assistant", "content": text}, {"role": "user", "content": "Go on."}]
    assert (await chat(session, first + turn))[1] >= 128
    assert await session.gateway.metric("requests_total", outcome="ok") == 4
    assert await session.gateway.metric("requests_total") == 4
