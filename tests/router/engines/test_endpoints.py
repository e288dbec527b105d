"""Responses, Messages and embeddings, through the official clients."""

import anthropic
import openai
import pytest

from tests.support.apis import PATHS, Clients
from tests.support.bodies import body_for
from tests.support.rig import prefill_of, words
from tests.support.waiting import eventually


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_every_api_finds_its_cached_prefix(rig, kind):
    engines = await rig.engines(3, kind=kind)
    gateway = await rig.router(*engines)
    bodies = {path: body_for(PATHS[api], words(600, seed)) for seed, (api, path) in enumerate(PATHS.items())}
    for path, body in {**bodies, "/v1/embeddings": {"input": words(600, 9)}}.items():
        first = await gateway.http.post(path, json=body)
        await gateway.until_mirrors(engines)
        second = await gateway.http.post(path, json=body)
        assert (second.status_code, prefill_of(second)) == (200, prefill_of(first)), path
        assert int(second.headers["x-kvrouter-cached-tokens"]) > 580, path
    assert (
        await gateway.metric("predicted_cached_tokens_total")
        >= await gateway.metric("cached_tokens_total")
        > 0
    )


async def test_embeddings_equal_the_engines_own(rig):
    engine = await rig.engine()
    async with Clients(await rig.router(engine)) as ours, Clients(await rig.gateway(engine.url)) as theirs:
        for text in ("hello", ["one", "two"], [5, 6, 7]):
            expected = await theirs.openai.embeddings.create(model="sim", input=text)
            assert (await ours.openai.embeddings.create(model="sim", input=text)).data == expected.data


async def test_fault_26_an_embedding_whose_client_leaves_is_aborted(rig):
    engine = await rig.engine()
    gateway = await rig.router(engine)
    engine.pause()
    client = gateway.begin(None, path="/v1/embeddings", input="hello")
    await eventually(lambda: engine.open_requests)
    assert await gateway.each("inflight_requests") == [1]
    client.cancel()
    await eventually(lambda: not engine.open_requests)
    await gateway.until("inflight_requests", [0])


@pytest.mark.parametrize("field", [{"conversation": "c"}, {"background": True}])
async def test_a_stateful_response_is_refused(rig, field):
    engine = await rig.engine()
    async with Clients(await rig.router(engine)) as clients:
        with pytest.raises(openai.BadRequestError, match="whole history") as refusal:
            await clients.openai.responses.create(model="sim", input="hi", **field)
    assert ({refusal.value.param}, len(engine.requests)) == (field.keys(), 0)


async def test_the_anthropic_client_sends_its_key_and_reads_our_errors(rig):
    gateway = await rig.router(await rig.engine(), api_key="right")
    async with Clients(gateway, "right") as known, Clients(gateway, "wrong") as stranger:
        assert (await known.ask("messages", "hi", stream=False)).text
        with pytest.raises(anthropic.AuthenticationError) as refusal:
            await stranger.ask("messages", "hi", stream=False)
        with pytest.raises(anthropic.NotFoundError) as missing:
            await known.anthropic.messages.create(**body_for(PATHS["messages"], "hi", model="nope"))
    kinds = [(each.value.body["type"], each.value.body["error"]["type"]) for each in (refusal, missing)]
    assert kinds == [("error", "authentication_error"), ("error", "not_found_error")]
