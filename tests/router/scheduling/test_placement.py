"""Where requests go."""

import asyncio
import random
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

import pytest

from kvrouter.router.scheduling.speed import SpeedModel
from kvrouter.router.virtual.fleet import VirtualFleet
from kvrouter.router.virtual.runner import run
from kvrouter.simulator.workloads.agents import AgentWorkload
from kvrouter.simulator.workloads.request import Request, Segment
from kvrouter.simulator.workloads.stage import Stage
from tests.support.rig import prefill_of, tokens, warm, words
from tests.support.waiting import eventually


async def fleet_of(rig, shape, size, **config):
    """The engines that prefill come first."""
    if shape == "unsplit":
        return await rig.engines(size, **config)
    return [
        *await rig.engines(size, role="prefill", **config),
        *await rig.engines(2, role="decode", **config),
    ]


def share_that_stayed(conversations):
    return fmean(first == second for served in conversations for first, second in pairwise(served))


@pytest.mark.parametrize("shape", ["unsplit", "pairs"])
async def test_a_follow_up_goes_to_the_workers_that_hold_its_history(rig, shape):
    engines = await fleet_of(rig, shape, 3)
    gateway = await rig.router(*engines)
    chats = [[{"role": "user", "content": words(80, user)}] for user in range(6)]
    homes = {}
    for turn in range(3):
        for user, messages in enumerate(chats):
            reply = await gateway.chat(messages, max_tokens=20)
            pair = prefill_of(reply), reply.headers["x-kvrouter-decode"]
            assert homes.setdefault(user, pair) == pair
            cached = reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]
            assert int(reply.headers["x-kvrouter-cached-tokens"]) == cached >= 64 * turn
            answer = reply.json()["choices"][0]["message"]["content"]
            messages += [
                {"role": "assistant", "content": answer},
                {"role": "user", "content": words(60, turn)},
            ]
            await gateway.until_mirrors(engines)
    assert len({name for pair in homes.values() for name in pair}) == len(engines)


@pytest.mark.parametrize("at_once", [1, 8, 64])
@pytest.mark.parametrize("shape", ["unsplit", "pairs"])
async def test_fault_15_one_system_prompt_spreads_and_conversations_stay_put(rig, shape, at_once):
    engines = await fleet_of(rig, shape, 4, time_scale=0.02 if at_once == 1 else 0.5)
    gateway = await rig.router(*engines)
    system = tokens(3000, 0)
    await warm(engines[0], prompt=system)
    await gateway.until_mirrors(engines)
    seats = asyncio.Semaphore(at_once)

    async def converse(user):
        chance, prompt, served = random.Random(user), list(system), []
        async with seats:
            for turn in range(3):
                prompt += tokens(chance.randrange(600, 1200), (user + 1) * 10 + turn)
                served.append(prefill_of(await gateway.complete(prompt, stream=True)))
        return served

    conversations = await asyncio.gather(*map(converse, range(64)))
    shares = Counter(worker for served in conversations for worker in served)
    assert len(shares) == 4
    assert max(shares.values()) <= 2 * (64 * 3 / 4)
    # In a full burst this share depends on the machine's speed, so the next test checks it in virtual time.
    if at_once < 64:
        assert share_that_stayed(conversations) > (0.95 if at_once == 1 else 0.5)


@dataclass(frozen=True, kw_only=True)
class Burst(AgentWorkload):
    """Conversations with one system prompt, which all begin at once and never pause."""

    def loops(self, seed, stage=0):
        def turns(user):
            chance, segments = random.Random(f"{seed}/{user}"), (Segment("system", 3000),)
            for turn in range(3):
                segments += (Segment(f"{user}/{turn}", chance.randrange(600, 1200)),)
                yield Request(0.0, 8, segments)
            yield Request(3600.0, 8, segments)  # After the stage has ended.

        return [turns(user) for user in range(self.agents)]


@pytest.mark.parametrize("seed", [1, 2, 3])
@pytest.mark.parametrize("workers", [{"unsplit": 4}, {"prefill": 4, "decode": 2}], ids=["unsplit", "pairs"])
def test_fault_15_conversations_mostly_stay_put_in_a_burst(workers, seed):
    fleet = VirtualFleet(**workers, block_size=16, blocks=32_768, time_scale=0.5)
    stage = Stage(Burst(agents=64), time_duration_sec=60, max_concurrent_requests=64)
    outcomes = run("kv_aware", fleet, [stage], 5.0, seed)
    conversations = [[each.prefill_worker for each in outcomes if each.agent == user] for user in range(64)]
    assert {len(served) for served in conversations} == {3}
    assert share_that_stayed(conversations) > 0.5


async def test_one_long_conversation_is_not_mistaken_for_a_popular_prefix(rig):
    gateway = await rig.router(*await rig.engines(3))
    served = {prefill_of(await gateway.complete(tokens(500 + 40 * turn, 0))) for turn in range(30)}
    assert len(served) == 1


async def test_popular_prefixes_are_not_copied_while_work_is_even(rig):
    engines = await rig.engines(2)
    gateway = await rig.router(*engines)
    for user in range(40):
        await gateway.complete(tokens(2000, user % 2) + tokens(40, 10 + user))
    assert sum(request.cached_tokens == 0 for engine in engines for request in engine.requests) == 2


async def test_fault_16_a_saturated_worker_does_not_disable_affinity_elsewhere(rig):
    hot, _, holder = engines = await rig.engines(3)
    gateway = await rig.router(*engines)
    drains = [f"/admin/workers/{name}/drain" for name in (await gateway.each("id"))[1:]]
    for path in drains:
        await gateway.admin.post(path)
    await warm(hot, prompt=tokens(16_000, 0))
    await warm(holder, prompt=tokens(200, 1))
    await gateway.until_mirrors(engines)
    hot.pause()
    for user in range(8):
        gateway.begin(tokens(16_000, 0), stream=True, seed=user)
    await gateway.until("inflight_requests", [8, 0, 0])
    for path in drains:
        await gateway.admin.delete(path)
    await gateway.complete(tokens(230, 1))
    assert holder.requests[-1].cached_tokens == 192


@pytest.mark.parametrize("shape", ["unsplit", "pairs"])
async def test_fault_17_a_worker_added_to_a_busy_fleet_gets_traffic(rig, shape):
    engines = await fleet_of(rig, shape, 3, time_scale=0.2)
    newcomer = engines.pop(2)
    gateway = await rig.router(*engines)
    for engine in (*engines, newcomer):
        engine.pause()

    async def burst(users):
        async def all_booked_or_held():
            sent = sum(len(each.requests) for each in (*engines, newcomer))
            return sent + await gateway.metric("held_requests") == users.stop

        requests = [gateway.begin(tokens(1000, 0) + tokens(2000, 1 + user), stream=True) for user in users]
        await eventually(all_booked_or_held)
        return requests

    requests = await burst(range(8))
    await gateway.admin.post("/admin/workers", json={"url": newcomer.url, "role": newcomer.config.role})
    await gateway.until("state", ["ready"] * (len(engines) + 1))
    requests += await burst(range(8, 38))
    for engine in (*engines, newcomer):
        engine.resume()
    assert {reply.status_code for reply in await asyncio.gather(*requests)} == {200}
    # Paused workers soon look stalled, so its share depends on timing. test_dispatcher.py pins that down.
    assert newcomer.requests


@pytest.mark.parametrize("shape", ["unsplit", "pairs"])
async def test_fault_18_a_new_prefix_groups_before_any_event_and_the_guess_expires(rig, shape):
    engines = await fleet_of(rig, shape, 4)
    gateway = await rig.router(*engines)
    for engine in engines:
        engine.faults.mute_events = True
        engine.pause()
    requests = [gateway.begin(tokens(16_000, 0) + tokens(20, 1 + user)) for user in range(8)]
    await eventually(lambda: sum(len(each.requests) for each in engines) == 8)
    for engine in engines:
        engine.resume()
    assert len({prefill_of(reply) for reply in await asyncio.gather(*requests)}) == 1
    await gateway.until_cached([0] * len(engines), tokens(16_001, 0))
    assert await gateway.metric("provisional_expired_total") >= 8


async def test_decode_avoids_a_rank_that_would_pass_95_percent(rig):
    prefill = await rig.engine(role="prefill")
    small, large = await rig.engine(role="decode", num_blocks=100), await rig.engine(role="decode")
    gateway = await rig.router(prefill, small, large)
    await warm(small, prompt=tokens(1400, 0))
    await gateway.until_mirrors([prefill, small, large])
    ids = await gateway.each("id")
    assert (await gateway.explain(tokens(1500, 0)))["decode"] == ids[1]
    crowded = await gateway.explain(tokens(1560, 0))
    assert crowded["decode"] == ids[2]
    assert "kv_full" in crowded["candidates"][1]["terms"]


async def test_decode_cost_is_in_seconds_whatever_the_block_size(rig):
    engines = [
        await rig.engine(role=role, block_size=size)
        for role, size in [("prefill", 16), ("decode", 16), ("decode", 32)]
    ]
    gateway = await rig.router(*engines)
    await warm(engines[2], prompt=tokens(321, 0))
    await gateway.until_mirrors(engines)
    engines[0].pause()
    gateway.begin(tokens(320, 1))
    await gateway.until("inflight_requests", [1, 1, 0])
    _, loaded, holder = (await gateway.explain(tokens(640, 0)))["candidates"]
    prior = SpeedModel(5)
    for priced, missing, load in ((loaded, 640, (1, 320)), (holder, 320, (0, 0))):
        slowdown_s = prior.decode_step_s(*load) - prior.decode_step_s(0, 0)
        assert priced["terms"]["transfer"] == pytest.approx(prior.transfer_s(missing))
        assert priced["terms"]["decoding"] == pytest.approx(2 * 256 * slowdown_s)


async def test_a_worker_without_events_is_routed_on_what_we_sent_it(rig):
    engines = await rig.engines(2, events="off")
    gateway = await rig.router(*engines)
    first = [prefill_of(await gateway.complete(tokens(200, user))) for user in range(4)]
    assert [prefill_of(await gateway.complete(tokens(300, user))) for user in (3, 1, 0, 2)] == [
        first[user] for user in (3, 1, 0, 2)
    ]
    assert (await gateway.rank())["cache_source"] == "sent_prompts"
    assert "--kv-events-config" in await gateway.until_warned("no_events")
    await engines[0].restart()
    await gateway.until_cached([0, 0], tokens(300, 0))


async def test_round_robin_takes_turns_whatever_is_cached(rig):
    engines = await fleet_of(rig, "pairs", 3)
    gateway = await rig.router(*engines, policy="Round-Robin")
    for _ in range(6):
        await gateway.explain(tokens(100, 0))
        await gateway.complete(tokens(100, 0))
    assert [len(each.requests) for each in engines] == [2, 2, 2, 3, 3]


async def test_least_loaded_avoids_the_worker_with_a_request_in_flight(rig):
    stuck, free = await rig.engines(2)
    gateway = await rig.router(stuck, free, policy="least_loaded")
    stuck.pause()
    gateway.begin(tokens(100, 0))
    await gateway.until("inflight_requests", [1, 0])
    for _ in range(3):
        await gateway.complete(tokens(100, 0))
    assert (len(stuck.requests), len(free.requests)) == (1, 3)


async def test_a_refused_request_leaves_no_mark_on_its_worker(rig):
    engines = await rig.engines(2)
    gateway = await rig.router(*engines)
    assert (await gateway.post(prompt=tokens(200_000, 0))).status_code == 400
    shares = Counter([prefill_of(await gateway.complete(tokens(100, seed))) for seed in range(10)])
    assert sorted(shares.values()) == [5, 5]
