"""After a hand-off, `usage` is what one engine would have said, and never a guess."""

import json

import pytest

from tests.support.apis import PATHS
from tests.support.bodies import body_for
from tests.support.fleets import CONNECTORS, split_engines, split_fleet
from tests.support.rig import http_client, words
from tests.support.stub import reply

FORMS = [(api, stream) for api in PATHS for stream in (False, True)]
CACHE_FIGURES = ("cached_tokens", "cache_read", "created_cache", "cache_write", "cache_creation")


async def usages(http, api, stream, text):
    """Each usage object of the reply, in order."""
    body = body_for(PATHS[api], text, limit=3, stream=stream)
    if stream and api in ("chat", "completions"):
        body["stream_options"] = {"include_usage": True}
    answer = await http.post(PATHS[api], json=body)
    assert answer.status_code == 200, answer.text
    lines = [line[6:] for line in answer.text.splitlines() if line.startswith("data: {")]
    payloads = [json.loads(each) for each in lines or [answer.text]]
    found = [(each.get("response") or each.get("message") or each).get("usage") for each in payloads]
    assert any(found)
    return [usage for usage in found if usage]


@pytest.mark.parametrize(
    ("connector", "version"), [*((each, None) for each in CONNECTORS), ("nixl", "0.36.0")]
)
async def test_all_of_usage_is_an_unsplit_engines(rig, connector, version):
    fleet = await split_fleet(rig, connector, version=version)
    unsplit = await rig.engine(kind=fleet.prefill[0].config.kind, version=version)
    async with http_client(unsplit.url) as direct:
        for seed, (api, stream) in enumerate(FORMS):
            start = words(105, seed)
            for text in (start, f"{start} {words(70, 50 + seed)}"):  # Cold, then partly cached.
                ours = await usages(fleet.gateway.http, api, stream, text)
                assert ours == await usages(direct, api, stream, text), (api, stream)
    assert fleet.decode[0].transfers == 2 * len(FORMS)
    assert await fleet.gateway.metric("handoff_fallbacks_total") == 0


async def fleet_with_silent_prefill(rig, connector):
    [prefill], _, _ = await split_engines(rig, connector, decode=0, cache_report=False)
    _, [decode], _ = await split_engines(rig, connector, prefill=0)
    return await rig.router(prefill, decode), prefill, decode


async def test_a_hit_that_nobody_measured_is_left_out(rig):
    gateway, prefill, decode = await fleet_with_silent_prefill(rig, "mooncake")
    forms = [form for form in FORMS if form[0] != "responses"]  # That API reports without the flag.
    for seed, (api, stream) in enumerate(forms):
        [*_, cold] = await usages(gateway.http, api, stream, words(100, seed))
        await gateway.until_mirrors([prefill, decode])
        [*_, warm] = await usages(gateway.http, api, stream, words(100, seed))
        assert not any(name in json.dumps(warm) for name in CACHE_FIGURES), warm
        assert warm == cold
        assert warm.get("input_tokens", warm.get("prompt_tokens")) >= 100
    assert await gateway.metric("handoff_fallbacks_total", reason="usage_unmeasured") == 2 * len(forms)
    assert await gateway.metric("cached_tokens_total") == 0


async def test_nixl_tells_the_hit_without_the_flag_but_not_what_was_written(rig):
    gateway, *_ = await fleet_with_silent_prefill(rig, "nixl")
    [cold], [warm] = [await usages(gateway.http, "messages", False, words(100, 0)) for _ in range(2)]
    assert "cache_creation_input_tokens" not in cold | warm
    assert (cold["cache_read_input_tokens"], warm["cache_read_input_tokens"]) == (0, 96)
    assert cold["input_tokens"] == warm["input_tokens"] + 96


async def test_only_the_first_turn_of_a_response_that_runs_tools_is_corrected(rig):
    def answer(total, turns, written, **more):
        details = {
            "cached_tokens": sum(turns),
            "cache_write_tokens": written,
            "cached_tokens_per_turn": turns,
        }
        return reply(
            {"status": "completed", "usage": {"input_tokens": total, "input_tokens_details": details}, **more}
        )

    params = {"remote_engine_id": "p", "remote_host": "127.0.0.1", "remote_block_ids": [1]}
    prefill = await rig.stub(routes={"/v1/responses": answer(100, [32], 64, kv_transfer_params=params)})
    decode = await rig.stub(routes={"/v1/responses": answer(300, [100, 128], 48)})
    gateway = await rig.router(prefill=[prefill.url], decode=[decode.url])
    [usage] = await usages(gateway.http, "responses", False, "hello")
    assert usage["input_tokens_details"] == {
        "cached_tokens": 32 + 128,
        "cache_write_tokens": 64 + 48,
        "cached_tokens_per_turn": [32, 128],
    }
