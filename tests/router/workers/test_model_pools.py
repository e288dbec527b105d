"""Which workers a request for a model may go to, and what it is told when there are none."""

import pytest

from tests.support.fleets import split_fleet, text_of, unsplit_text
from tests.support.rig import free_port, tokens, words
from tests.support.stub import reply

COMPLETIONS = "/v1/completions"
NO_PROBES = {"probe_interval": "600"}


def listing(*adapters):
    base = {"id": "sim", "owned_by": "vllm"}
    return reply({"data": [base, *(base | {"id": each, "parent": "sim"} for each in adapters)]})


def assert_unavailable(answer, cause):
    assert (answer.status_code, answer.headers["retry-after"]) == (503, "1")
    assert cause in answer.json()["error"]["message"]


@pytest.mark.parametrize("policy", ["kv_aware", "round_robin"])
async def test_a_request_goes_only_to_workers_whose_context_holds_it(rig, policy):
    short, long = await rig.engine(max_model_len=4096), await rig.engine(max_model_len=131_072)
    gateway = await rig.router(short, long, policy=policy)
    await gateway.until("state", ["ready"] * 2)
    for seed in range(4):
        await gateway.complete(tokens(6000, seed))
        await gateway.complete(words(6000, seed), stream=True)
        await gateway.complete(tokens(4090, seed), max_tokens=7)
    assert not short.requests
    for seed in range(4):
        await gateway.complete(tokens(4090, 10 + seed), max_tokens=6)
    assert short.requests
    too_long = await gateway.post(prompt=tokens(131_073, 0))
    assert (too_long.status_code, long.requests[-1].outcome) == (400, "rejected")

    await long.stop()
    await gateway.until("state", ["ready", "down"])
    assert_unavailable(await gateway.post(prompt=tokens(6000, 0)), "long enough")


async def test_a_prompt_that_cannot_be_counted_goes_where_it_surely_fits(rig):
    short = await rig.engine(max_model_len=4096, tokenizer_dir=None)
    long = await rig.engine(max_model_len=131_072, tokenizer_dir=None)
    short.faults.tokenize_status = long.faults.tokenize_status = 500
    gateway = await rig.router(short, long, policy="round_robin")
    await gateway.until("state", ["ready"] * 2)
    for _ in range(4):
        await gateway.complete("a " * 5000)
    assert not short.requests


async def test_both_halves_of_a_pair_must_hold_the_request(rig):
    short, long = await rig.pair(max_model_len=4096), await rig.pair(max_model_len=8192)
    gateway = await rig.router(*short, *long, policy="round_robin")
    await gateway.until("state", ["ready"] * 4)
    for seed in range(4):
        await gateway.complete(tokens(6000, seed))
    assert [len(each.requests) for each in (*short, *long)] == [0, 0, 4, 4]


async def test_a_model_whose_last_worker_was_removed_is_unavailable_and_not_unknown(rig):
    gateway = await rig.router(await rig.engine())
    other = await rig.engine(model="other")
    added = (await gateway.admin.post("/admin/workers", json={"url": other.url})).json()
    await gateway.complete([1], model="other")
    await gateway.admin.delete(f"/admin/workers/{added['id']}")
    assert_unavailable(await gateway.post(prompt=[1], model="other"), "has been removed")
    assert (await gateway.post(prompt=[1], model="typo")).status_code == 404


async def test_an_unknown_model_is_unavailable_while_a_worker_has_yet_to_come_up(rig):
    port = free_port()
    gateway = await rig.router(await rig.engine(), f"127.0.0.1:{port}")
    assert_unavailable(await gateway.post(prompt=[1], model="late"), "have not come up")
    await rig.engine(model="late", port=port)
    await gateway.until("state", ["ready", "ready"])
    await gateway.complete([1], model="late")
    assert (await gateway.post(prompt=[1], model="typo")).status_code == 404


async def test_an_adapter_is_served_as_soon_as_it_is_loaded(rig):
    plain, loading = [await rig.stub(routes={COMPLETIONS: reply({})}) for _ in range(2)]
    gateway = await rig.router(plain.url, loading.url, **NO_PROBES)
    await gateway.until("state", ["ready", "ready"])
    assert (await gateway.post(prompt=[1], model="lora")).status_code == 404
    loading.routes["/v1/models"] = listing("lora")
    await gateway.complete([1], model="lora")
    assert [len(each.calls_to(COMPLETIONS)) for each in (plain, loading)] == [0, 1]


async def test_requests_for_a_wrong_model_share_their_look_at_the_workers(rig):
    stub = await rig.stub()
    gateway = await rig.router(stub.url, **NO_PROBES)
    clients = [gateway.begin([1], model=f"typo-{number}") for number in range(100)]
    assert {(await each).status_code for each in clients} == {404}
    assert len(stub.calls_to("/v1/models")) < 50


async def test_a_404_for_a_listed_model_is_retried_and_the_list_is_read_again(rig):
    routes = {"/v1/models": listing("lora"), COMPLETIONS: reply({})}
    unloading, keeping = [await rig.stub(routes=routes) for _ in range(2)]
    gateway = await rig.router(unloading.url, keeping.url, policy="round_robin", **NO_PROBES)
    await gateway.until("state", ["ready", "ready"])
    unloading.routes |= {"/v1/models": listing(), COMPLETIONS: reply({}, 404)}
    await gateway.complete([1], model="lora")
    assert await gateway.metric("worker_faults_total", reason="not_found") == 1
    await gateway.until("adapters", [[], ["lora"]])


async def test_a_worker_that_answers_404_to_everything_is_avoided(rig):
    broken, sound = await rig.stub(), await rig.stub(routes={COMPLETIONS: reply({})})
    gateway = await rig.router(broken.url, sound.url, policy="round_robin")
    await gateway.until("state", ["ready", "ready"])
    for _ in range(12):
        await gateway.complete([1])
    assert len(broken.calls_to(COMPLETIONS)) < 8


@pytest.mark.parametrize("connector", ["nixl", "nixl_push"])
async def test_prefill_serves_alone_while_no_decode_worker_is_up(rig, connector):
    fleet = await split_fleet(rig, connector, flags=NO_PROBES)
    prompt = tokens(300, 0)
    await fleet.decode[0].stop()
    for _ in range(2):  # The first finds out that decode is gone.
        answer = await fleet.gateway.complete(prompt, max_tokens=8)
        assert text_of(answer) == await unsplit_text(rig, connector, prompt, max_tokens=8)
    assert await fleet.gateway.metric("handoff_fallbacks_total", reason="no_decode_worker") == 2


@pytest.mark.parametrize("connector", ["lmcache", "sglang"])
async def test_a_prefill_worker_that_cannot_serve_alone_is_not_asked_to(rig, connector):
    fleet = await split_fleet(rig, connector)
    await fleet.decode[0].stop()
    await fleet.gateway.until("state", ["ready", "down"])
    assert_unavailable(await fleet.gateway.post(prompt=tokens(300, 0)), "no usable pair")
    assert not fleet.prefill[0].requests


async def test_a_busy_decode_workers_refusal_is_relayed_with_retry_after_and_prefill_is_spared(rig):
    fleet = await split_fleet(rig, "nixl")
    fleet.decode[0].faults.fail_status = 503
    assert_unavailable(await fleet.gateway.post(prompt=[1]), "Injected failure")
    assert [len(each.requests) for each in fleet.engines] == [1, 1]


async def test_requests_follow_an_adapter_that_moves_or_whose_worker_dies(rig):
    first, second, third = stubs = [await rig.stub(routes={COMPLETIONS: reply({})}) for _ in range(3)]
    first.routes["/v1/models"] = listing("lora")
    gateway = await rig.router(*(each.url for each in stubs), **NO_PROBES)
    await gateway.until("state", ["ready"] * 3)
    first.routes |= {"/v1/models": listing(), COMPLETIONS: reply({}, 404)}
    second.routes["/v1/models"] = listing("lora")
    await gateway.complete([1], model="lora")
    await second.stop()
    assert (await gateway.post(prompt=[1], model="lora")).status_code == 502
    third.routes["/v1/models"] = listing("lora")
    await gateway.complete([1], model="lora")


async def test_a_reply_without_a_limit_goes_where_it_has_room(rig):
    short, long = await rig.engine(max_model_len=4096), await rig.engine(max_model_len=8192)
    gateway = await rig.router(short, long, policy="round_robin")
    await gateway.until("state", ["ready"] * 2)
    for seed in range(2):
        await gateway.complete(tokens(4090, seed), max_tokens=None)
    assert not short.requests
    await long.stop()
    await gateway.complete(tokens(4050, 2), max_tokens=None)
