"""Responses, messages and embeddings, through the official clients."""

import asyncio
import json

import anthropic
import httpx
import openai
import pytest

from tests.simulator.clients import HELLO, ids
from tests.support.waiting import eventually

SYSTEM = "Answer briefly, and in plain words. " * 4
TURNS = [*HELLO, {"role": "assistant", "content": "Hi"}, {"role": "user", "content": "Go on"}]
BODIES = {
    "/v1/completions": {"prompt": "Hello"},
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/responses": {"input": "Hello"},
    "/v1/messages": {"model": "sim", "messages": HELLO, "max_tokens": 8},
    "/v1/embeddings": {"input": "Hello"},
}
kinds = pytest.mark.parametrize("kind", ["vllm", "sglang"])


def official(library, client_class, url):
    http = library.DefaultAsyncHttpxClient(verify=False, trust_env=False)
    return client_class(base_url=url, api_key="none", max_retries=0, http_client=http)


async def chat_reference(client):
    reply = await client.chat([{"role": "system", "content": SYSTEM}, *TURNS], max_tokens=8)
    prompt_tokens = reply["usage"]["prompt_tokens"]
    return reply["choices"][0]["message"]["content"], prompt_tokens, (prompt_tokens - 1) // 16 * 16


def names_of(response):
    events = [block.split("\n") for block in response.text.split("\n\n") if block]
    assert all(name[7:] == json.loads(data[6:])["type"] for name, data in events)
    return [name[7:] for name, _ in events]


@kinds
async def test_responses_match_the_equivalent_chat(launch, kind):
    engine, client = await launch(kind=kind)
    text, prompt_tokens, cached = await chat_reference(client)
    request = {"model": "sim", "instructions": SYSTEM, "input": TURNS, "max_output_tokens": 8}
    async with official(openai, openai.AsyncOpenAI, f"{engine.url}/v1") as api:
        whole = await api.responses.create(**request)
        events = [event async for event in await api.responses.create(**request, stream=True)]
        with pytest.raises(openai.NotFoundError):
            await api.responses.create(**request, previous_response_id="resp_1")
    for response in (whole, events[-1].response):
        assert (response.output_text, response.status) == (text, "incomplete")
        assert response.usage.input_tokens == prompt_tokens
        assert response.usage.input_tokens_details.cached_tokens == cached
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == text
    assert events[-1].type == ("response.completed" if kind == "vllm" else "response.incomplete")


@kinds
async def test_messages_match_the_equivalent_chat(launch, kind):
    engine, client = await launch(kind=kind)
    text, prompt_tokens, cached = await chat_reference(client)
    request = {"model": "sim", "system": SYSTEM, "messages": TURNS, "max_tokens": 8}
    async with official(anthropic, anthropic.AsyncAnthropic, engine.url) as api:
        whole = await api.messages.create(**request)
        async with api.messages.stream(**request) as stream:
            streamed = await stream.get_final_message()
    for message in (whole, streamed):
        usage = message.usage
        assert (message.content[0].text, message.stop_reason, usage.output_tokens) == (text, "max_tokens", 8)
        assert usage.cache_read_input_tokens == cached
        assert usage.input_tokens + cached + (usage.cache_creation_input_tokens or 0) == prompt_tokens


@kinds
async def test_embeddings_depend_on_the_input_alone(launch, kind):
    engine, client = await launch(kind=kind)
    async with official(openai, openai.AsyncOpenAI, f"{engine.url}/v1") as api:
        reply = await api.embeddings.create(model="sim", input=[ids(5), ids(6)])
    floats = (await client.post("/v1/embeddings", json={"input": ids(5)})).json()["data"][0]["embedding"]
    assert reply.data[0].embedding == floats != reply.data[1].embedding
    assert reply.usage.prompt_tokens == 11
    assert (await client.metrics())[f"{kind}:generation_tokens_total"] == 0


@kinds
async def test_every_route_fails_and_hangs_on_demand(launch, kind):
    engine, client = await launch(kind=kind)
    engine.faults.fail_status = 503
    failures = {path: await client.post(path, json=body) for path, body in BODIES.items()}
    assert {response.status_code for response in failures.values()} == {503}
    assert failures["/v1/messages"].json()["type"] == "error"
    assert failures["/v1/responses"].json()["error"]["code"] == 503
    engine.faults.fail_status, engine.faults.hang = None, True
    hung = [asyncio.create_task(client.post(path, json=body)) for path, body in BODIES.items()]
    await eventually(lambda: engine.open_requests == 5)
    for request in hung:
        request.cancel()
    await eventually(lambda: engine.open_requests == 0)


async def test_a_stalled_stream_stays_open_while_others_are_served(launch):
    engine, client = await launch()
    engine.faults.stall_after_chunks = 2
    async with client.stream("POST", "/v1/responses", json={"input": "Hello", "stream": True}) as response:
        await eventually(lambda: engine.requests[0].sequences)
        await client.complete("Hi", max_tokens=64)
        assert (response.status_code, engine.open_requests) == (200, 1)
    await eventually(lambda: engine.requests[0].outcome == "aborted")


@pytest.mark.parametrize(
    ("path", "reply_id"), [("/v1/responses", "body"), ("/v1/messages", "chatcmpl-header")]
)
async def test_vllm_hands_off_on_the_other_routes(launch, path, reply_id):
    _, to_prefill = await launch(role="prefill", connector="nixl_push")
    decode, to_decode = await launch(role="decode", connector="nixl_push")

    async def send(client, params, **fields):
        body = BODIES[path] | {"request_id": "body", "kv_transfer_params": params, **fields}
        return await client.post(path, json=body, headers={"x-request-id": "header"})

    prefilled = (await send(to_prefill, {"do_remote_decode": True}, max_tokens=1, max_output_tokens=1)).json()
    assert (await send(to_decode, prefilled["kv_transfer_params"])).json()["id"] == reply_id
    assert decode.transfers == 1
    stale = prefilled["kv_transfer_params"] | {"remote_engine_id": "gone"}
    if path == "/v1/messages":
        assert names_of(await send(to_decode, stale, stream=True)) == ["error"]
    else:
        with pytest.raises(httpx.RemoteProtocolError):
            await send(to_decode, stale, stream=True)


async def test_sglang_fails_a_stream_in_each_apis_events(launch):
    _, client = await launch(kind="sglang", role="decode")
    for path, names in {
        "/v1/responses": ["response.created", "response.in_progress", "response.failed"],
        "/v1/messages": ["message_start", "error", "message_stop"],
    }.items():
        assert names_of(await client.post(path, json=BODIES[path] | {"stream": True})) == names
