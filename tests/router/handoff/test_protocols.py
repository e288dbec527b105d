"""Each hand-off, when nothing fails."""

import asyncio

import pytest

from tests.support.apis import PATHS, Clients
from tests.support.bodies import body_for
from tests.support.fleets import CONNECTORS, split_engines, split_fleet, text_of, unsplit_text
from tests.support.rig import tokens, warm, words
from tests.support.stub import reply

each_connector = pytest.mark.parametrize("connector", CONNECTORS)
each_vllm_connector = pytest.mark.parametrize("connector", CONNECTORS[:-1])


@each_connector
async def test_fault_9_every_api_gives_an_unsplit_engines_text_and_prefills_hit(rig, connector):
    fleet = await split_fleet(rig, connector)
    unsplit = await rig.gateway((await rig.engine(kind=fleet.prefill[0].config.kind)).url)
    # Through a decode worker of its own, so that only prefill holds the start of each prompt.
    _, [spare], _ = await split_engines(rig, connector, prefill=0)
    warmer = await rig.router(*fleet.prefill, spare, lmcache_timeout="1ms")
    async with Clients(fleet.gateway) as ours, Clients(unsplit) as theirs:
        answers = []
        for seed, (api, stream) in enumerate((api, stream) for api in PATHS for stream in (False, True)):
            start = words(100, seed)
            for door in (warmer, unsplit):
                await door.post(PATHS[api], **body_for(PATHS[api], start, limit=1))
            transfers = fleet.decode[0].transfers
            prompt = f"{start} {words(500, 50 + seed)}"
            answers.append(await ours.ask(api, prompt, stream))
            assert answers[-1] == await theirs.ask(api, prompt, stream), (api, stream)
            assert 0 < answers[-1].cached_tokens < 200
            assert fleet.decode[0].transfers == transfers + 1
    assert await fleet.gateway.metric("cached_tokens_total") == sum(each.cached_tokens for each in answers)
    assert await fleet.gateway.metric("prompt_tokens_total") == sum(each.prompt_tokens for each in answers)
    assert await fleet.gateway.metric("handoff_fallbacks_total") == 0
    await fleet.until_idle()


@pytest.mark.parametrize(("reported", "shown"), [(512, 512), (5000, 2000), (None, None)])
async def test_fault_9_the_hit_never_exceeds_the_prompt_nor_counts_the_transfer(rig, reported, shown):
    def answer(cached, **more):
        details = None if cached is None else {"cached_tokens": cached}
        return reply(
            {"choices": [], "usage": {"prompt_tokens": 2000, "prompt_tokens_details": details}, **more}
        )

    params = {"remote_engine_id": "p", "remote_host": "127.0.0.1", "remote_block_ids": [1]}
    prefill = await rig.stub(routes={"/v1/completions": answer(reported, kv_transfer_params=params)})
    decode = await rig.stub(routes={"/v1/completions": answer(2000)})
    gateway = await rig.router(prefill=[prefill.url], decode=[decode.url])
    usage = (await gateway.complete(tokens(2000, 0))).json()["usage"]
    assert usage.get("prompt_tokens_details") == (shown and {"cached_tokens": shown})
    assert await gateway.metric("cached_tokens_total") == (shown or 0)
    assert await gateway.metric("handoff_fallbacks_total", reason="usage_unmeasured") == (reported is None)


@each_connector
async def test_fault_8_clients_that_share_a_request_id_each_get_their_own_transfer(rig, connector):
    fleet = await split_fleet(rig, connector, ranks=1 if connector == "lmcache" else 2)
    prompts = [tokens(300, seed) for seed in range(6)]
    answers = await asyncio.gather(
        *(fleet.gateway.complete(prompt, headers={"x-request-id": "same"}) for prompt in prompts)
    )
    assert [text_of(each) for each in answers] == [await unsplit_text(rig, connector, p) for p in prompts]
    assert (fleet.decode[0].transfers, await fleet.gateway.metric("retries_total")) == (6, 0)
    await fleet.until_idle()


UNSPLITTABLE = {
    "n": {"prompt": [1, 2], "n": 2},
    "prompt": {"prompt": [[1, 2], [3, 4]]},
    "prompt_logprobs": {"prompt": [1, 2], "prompt_logprobs": 0},
    "echo": {"prompt": [1, 2], "echo": True, "logprobs": 0},
    None: {"path": "/v1/embeddings", "input": "hello"},
}


@each_vllm_connector
async def test_fault_8_what_one_hand_off_cannot_carry_is_served_by_decode_alone(rig, connector):
    fleet = await split_fleet(rig, connector)
    for body in UNSPLITTABLE.values():
        assert (await fleet.gateway.post(**body)).status_code == 200
    assert not fleet.prefill[0].requests
    assert not any("kv_transfer_params" in each.json for each in fleet.decode[0].requests)
    assert await fleet.gateway.metric("handoff_fallbacks_total", reason="cannot_split") == len(UNSPLITTABLE)


async def test_fault_8_sglang_pairs_refuse_it_unless_there_is_an_unsplit_worker(rig):
    fleet = await split_fleet(rig, "sglang")
    for param in ("prompt_logprobs", "echo", None):
        answer = await fleet.gateway.post(**UNSPLITTABLE[param])
        error = answer.json()["error"]
        assert (answer.status_code, error["code"], error["param"]) == (400, "cannot_split", param)

    unsplit = await rig.engine(kind="sglang")
    await fleet.gateway.admin.post("/admin/workers", json={"url": unsplit.url})
    await fleet.gateway.complete([1, 2], prompt_logprobs=0)
    assert [len(each.requests) for each in (*fleet.engines, unsplit)] == [0, 0, 1]


@pytest.mark.parametrize(("connector", "decode_ranks"), [("sglang", 2), ("sglang", 3), ("mooncake", 2)])
async def test_the_prefill_rank_that_holds_the_prompt_gets_it(rig, connector, decode_ranks):
    [prefill], _, _ = await split_engines(rig, connector, decode=0, ranks=3)
    _, [decode], _ = await split_engines(rig, connector, prefill=0, ranks=decode_ranks)
    gateway = await rig.router(prefill, decode)
    for rank in range(3):
        prompt = tokens(1000, rank)
        await warm(prefill, prompt=prompt, headers={"x-data-parallel-rank": str(rank)})
        await gateway.until_mirrors([prefill, decode])
        usage = (await gateway.complete(prompt)).json()["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == 992
        if connector == "sglang":
            assert prefill.requests[-1].json["bootstrap_room"] % 3 == rank
    assert (decode.transfers, await gateway.metric("retries_total")) == (3, 0)


async def test_fault_10_only_workers_that_agree_are_paired(rig):
    [push], _, _ = await split_engines(rig, "nixl_push", decode=0)
    [sglang], _, _ = await split_engines(rig, "sglang", decode=0)
    other_model, decode = await rig.engine(role="prefill", model="other"), await rig.engine(role="decode")
    gateway = await rig.router(push, sglang, other_model, decode)
    await gateway.complete(tokens(40, 0))
    assert await gateway.metric("handoff_fallbacks_total", reason="no_prefill_worker") == 1

    match = await rig.engine(role="prefill")
    await gateway.admin.post("/admin/workers", json={"url": match.url, "role": "prefill"})
    for seed in range(1, 4):
        await gateway.complete(tokens(40, seed))
    assert [len(each.requests) for each in (push, sglang, other_model, match)] == [0, 0, 0, 3]


async def test_fault_10_with_no_pair_and_no_way_to_serve_alone_the_reason_is_given(rig):
    _, [decode], _ = await split_engines(rig, "sglang", prefill=0)
    gateway = await rig.router(await rig.engine(role="prefill"), decode, ready=False)
    await gateway.until("state", ["ready", "ready"])
    answer = await gateway.post(prompt=[1])
    assert answer.status_code == 503
    assert "1 prefill ready on nixl, 1 decode ready on sglang" in answer.text


async def test_push_workers_that_are_given_as_nixl_work_and_are_named(rig):
    [prefill], [decode], _ = await split_engines(rig, "nixl_push")
    gateway = await rig.router(prefill=[prefill.url], decode=[decode.url])
    await gateway.complete(tokens(40, 0))
    assert decode.transfers == 1
    assert "connector=nixl_push" in await gateway.until_warned("transfer_mode")


async def test_mooncake_is_not_asked_for_blocks_that_prefill_has_not_kept(rig):
    fleet = await split_fleet(rig, "mooncake")
    fleet.prefill[0].faults.first_token_stops = True
    for api, transfers in (("chat", 1), ("messages", 1)):  # The second has no ignore_eos.
        answer = await fleet.gateway.http.post(PATHS[api], json=body_for(PATHS[api], words(60, transfers)))
        assert (answer.status_code, fleet.decode[0].transfers) == (200, transfers)
    assert await fleet.gateway.metric("handoff_fallbacks_total", reason="no_handoff_data") == 1
    await fleet.until_idle()


async def test_mooncake_follows_a_restarted_prefill_worker_and_names_a_wrong_port(rig):
    fleet = await split_fleet(rig, "mooncake")
    [prefill], [decode] = fleet.prefill, fleet.decode
    await fleet.gateway.complete(tokens(40, 0))
    await prefill.restart()
    await fleet.gateway.until("state", ["ready", "ready"])
    await fleet.gateway.complete(tokens(40, 1))
    assert decode.transfers == 2

    not_bootstrap = await rig.stub()
    gateway = await rig.router(
        decode, prefill=[f"{prefill.url},connector=mooncake,bootstrap_port={not_bootstrap.port}"]
    )
    await gateway.complete(tokens(40, 2))
    assert "check bootstrap_port" in await gateway.until_warned("bootstrap")


@pytest.mark.parametrize(
    ("bypass", "held", "is_alone"), [("auto", 960, True), ("auto", 0, False), ("never", 960, False)]
)
async def test_decode_serves_alone_what_it_has_cached_unless_told_not_to(rig, bypass, held, is_alone):
    fleet = await split_fleet(rig, "nixl", flags={"bypass": bypass})
    prompt = tokens(1000, 0)
    await warm(fleet.decode[0], prompt=prompt[:held] or tokens(64, 1))
    await fleet.gateway.until_mirrors(fleet.engines)
    answer = await fleet.gateway.complete(prompt)
    assert len(fleet.prefill[0].requests) == (not is_alone)
    assert answer.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == held * is_alone
    assert await fleet.gateway.metric("handoff_fallbacks_total", reason="cached_on_decode") == is_alone


async def test_an_sglang_decode_worker_without_a_cache_earns_no_credit(rig):
    fleet = await split_fleet(rig, "sglang")
    await fleet.gateway.complete(tokens(100, 0))
    assert await fleet.gateway.cached(tokens(100, 0)) == [96, 0]
    assert await fleet.gateway.each("warnings") == [[], []]
