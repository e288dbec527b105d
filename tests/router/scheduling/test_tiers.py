"""What the router predicts of engines with lower tiers, against what they then find."""

import random

import pytest

from kvrouter.router.cli.simulate import simulated_fleet
from tests.support.rig import tokens, warm
from tests.support.waiting import eventually

TIERS = ("device", "host", "storage")
# Prompts of 20 full blocks. The device holds one of them.
A, B = tokens(321, 0), tokens(321, 1)
DEVICE = {"num_blocks": 22}


async def until_in_step(gateway, engine, worker=0):
    rank = engine.ranks[0]

    async def agrees():
        blocks = await gateway.blocks(worker)
        ours = [{int(each["hash"], 16) for each in blocks if tier in each["tiers"]} for tier in TIERS[:2]]
        return ours == [rank.cached_hashes, rank.host_hashes]

    await eventually(agrees)


async def predicted_and_found(gateway, engine, prompt, worker=0):
    """The prompt goes behind the router's back, so that it has only events to go by."""
    await until_in_step(gateway, engine, worker)
    predicted = (await gateway.explain(prompt))["candidates"][worker]["cached_by_source"]
    await warm(engine, prompt=prompt)
    return {tier: predicted[tier] for tier in TIERS}, engine.requests[-1].cached_by_tier


@pytest.mark.parametrize(
    ("kind", "storage_blocks", "event_form"),
    [("vllm", 0, "array"), ("vllm", 1000, "map"), ("sglang", 0, "map")],
)
async def test_predicted_hits_equal_the_engines_in_each_tier(rig, kind, storage_blocks, event_form):
    engine = await rig.engine(
        kind=kind, num_blocks=24, host_blocks=40, storage_blocks=storage_blocks, event_form=event_form
    )
    gateway = await rig.router(engine)
    chance, hit_tiers = random.Random(0), set()
    for _ in range(16):
        documents = sorted(chance.sample(range(1, 6), 2))
        prompt = tokens(40, 0) + [token for each in documents for token in tokens(100, each)]
        predicted, found = await predicted_and_found(gateway, engine, prompt)
        assert predicted == found
        hit_tiers |= {tier for tier in TIERS if found[tier]}
    assert hit_tiers == set(TIERS if storage_blocks else TIERS[:2])

    await until_in_step(gateway, engine)
    stored = engine.storage.cached_hashes if storage_blocks else ()
    counts = [await gateway.metric("cached_blocks", tier=tier) for tier in TIERS]
    assert counts == [len(engine.ranks[0].cached_hashes), 40, len(stored)]


@pytest.mark.parametrize(("kind", "host"), [("vllm", 320), ("sglang", 0)])
async def test_a_reset_leaves_the_host_that_the_engine_keeps(rig, kind, host):
    engine = await rig.engine(kind=kind, host_blocks=60, **DEVICE)
    gateway = await rig.router(engine)
    await warm(engine, prompt=A)
    assert engine.reset_cache()
    await warm(engine, prompt=B)
    predicted, found = await predicted_and_found(gateway, engine, A)
    assert predicted == found == {"device": 0, "host": host, "storage": 0}


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_a_prompt_goes_to_the_engine_whose_host_has_it(rig, kind):
    engines = await rig.engines(2, kind=kind, host_blocks=60, **DEVICE)
    gateway = await rig.router(*engines)
    for prompt in (A, B):
        await warm(engines[1], prompt=prompt)
    await until_in_step(gateway, engines[1], 1)
    assert (await gateway.complete(A)).headers["x-kvrouter-cached-tokens"] == "320"
    assert engines[1].requests[-1].cached_by_tier == {"device": 0, "host": 320, "storage": 0}


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_blocks_from_anothers_storage_are_known_once_loaded(rig, kind):
    fleet = simulated_fleet(
        ["worker"] * 2, kind=kind, time_scale=0, host_blocks=60, storage_blocks=100, **DEVICE
    )
    reader, writer = await rig.stack.enter_async_context(fleet)
    gateway = await rig.router(reader, writer)
    # Until a device store has named the cache group, token-less stores are skipped.
    await warm(reader, prompt=tokens(17, 2))
    await warm(writer, prompt=A)
    predicted, found = await predicted_and_found(gateway, reader, A)
    assert (sum(predicted.values()), found["storage"]) == (0, 320)

    await warm(reader, prompt=B)
    await gateway.until_cached([320, 0], B)
    assert (await gateway.explain(A))["candidates"][0]["cached_by_source"]["host"] == 320


async def test_sglangs_decode_leg_details_the_prefill_legs_hit(rig):
    engines = await rig.pair(kind="sglang", connector="sglang", host_blocks=60, **DEVICE)
    gateway = await rig.router(*engines)
    for prompt in (A, B, A):
        reply = await gateway.complete(prompt, return_cached_tokens_details=True)
    assert reply.json()["sglext"] == {"cached_tokens_details": {"device": 0, "host": 320}}
