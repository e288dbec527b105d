"""Tenants' shares: in virtual time for the figures, and through sockets for the ways in and out."""

import asyncio
from dataclasses import replace

import pytest

from kvrouter.router.virtual.fleet import VirtualFleet
from tests.support.rig import tokens
from tests.support.tenant_runs import TTFT_TARGET_S, Team, Uniform, p90_ttft_s, run_teams, served_after
from tests.support.tenants import key_of, usage_by_tenant, write_tenants
from tests.support.waiting import eventually

UNSPLIT, SPLIT = VirtualFleet(unsplit=2), VirtualFleet(prefill=1, decode=1)
LONG_PROMPTS = Uniform(prompt_tokens=12_000, output_tokens=20, request_rate=10)
LIGHT = Team(Uniform(prompt_tokens=1000, output_tokens=20, request_rate=0.5))
DURATION_S = 90


def prefill_s(outcomes):
    return sum(each.prefill_s for each in served_after(outcomes, 15))


@pytest.mark.parametrize("fleet", [UNSPLIT, SPLIT])
def test_a_flood_leaves_a_light_tenant_within_the_target(fleet):
    (unfair, _), (fair, _) = (
        run_teams(fleet, [LIGHT, Team(LONG_PROMPTS)], DURATION_S, is_fair=each) for each in (False, True)
    )
    assert p90_ttft_s(fair, DURATION_S) < TTFT_TARGET_S / 2 < TTFT_TARGET_S < p90_ttft_s(unfair, DURATION_S)


def test_a_flood_of_long_replies_leaves_no_queue_in_the_engine():
    flood = Team(Uniform(prompt_tokens=100, output_tokens=300, request_rate=100), most_open=800)
    light, _ = run_teams(SPLIT, [LIGHT, flood], 40)
    assert p90_ttft_s([each for each in light if 20 < each.sent_s < 35], 40) < TTFT_TARGET_S / 2


@pytest.mark.parametrize("replicas", [(None, None), (0, 1)])
def test_gpu_time_goes_by_share_whatever_the_size_of_requests(replicas):
    short = replace(LONG_PROMPTS, prompt_tokens=4000)
    teams = [Team(LONG_PROMPTS, 3, replicas[0], 64), Team(short, 1, replicas[1], 64)]
    big, small = run_teams(replace(UNSPLIT, replicas=2), teams, 2 * DURATION_S)
    assert prefill_s(big) / prefill_s(small) == pytest.approx(3, rel=0.15)


def test_a_cache_hit_is_cheap():
    cached = replace(LONG_PROMPTS, prompt_tokens=2000, common_tokens=10_000)
    cold, warm = run_teams(
        UNSPLIT, [Team(LONG_PROMPTS, most_open=64), Team(cached, most_open=64)], DURATION_S
    )
    assert len(served_after(warm, 15)) > 3 * len(served_after(cold, 15))


def test_idle_capacity_goes_to_a_tenant_with_a_small_share():
    teams = [Team(LONG_PROMPTS, share=0.01, most_open=64)]
    [plain], [fair] = (run_teams(UNSPLIT, teams, DURATION_S, is_fair=each) for each in (False, True))
    assert prefill_s(fair) > 0.97 * prefill_s(plain)


async def flooded(rig, tmp_path, count, **flags):
    """An engine that runs nothing, with the requests of `a` that do not fit waiting in the router."""
    engine = await rig.engine(max_running=2)
    gateway = await rig.router(engine, config=write_tenants(tmp_path / "router.yaml", a={}, b={}), **flags)
    engine.pause()
    flood = []
    for seed in range(count):
        flood.append(gateway.begin(tokens(20, seed), headers=key_of("a")))
        queue = gateway.router.admission.dispatcher.fair_queue
        await eventually(
            lambda queue=queue: (
                engine.open_requests + len(queue.waiting) + sum(each.done() for each in flood) == len(flood)
            )
        )
    return engine, gateway, flood


async def test_a_tenant_that_has_had_less_goes_ahead_of_a_flood(rig, tmp_path):
    engine, gateway, flood = await flooded(rig, tmp_path, 40)
    waiting = (await usage_by_tenant(gateway))["a"]["waiting_requests"]
    assert waiting == await gateway.metric("tenant_waiting_requests", tenant="a") > 0
    light = gateway.begin(tokens(20, 99), headers=key_of("b"))
    await eventually(lambda: any(each.json["prompt"] == tokens(20, 99) for each in engine.requests))
    flood.pop().cancel()
    await eventually(lambda: gateway.router.admission.dispatcher.fair_queue.outcomes["client_left"])
    engine.resume()
    assert {each.status_code for each in await asyncio.gather(light, *flood)} == {200}
    assert (await usage_by_tenant(gateway))["a"]["waiting_requests"] == 0


async def test_a_flood_cannot_take_the_room_that_others_need(rig, tmp_path):
    engine, gateway, flood = await flooded(rig, tmp_path, 90, max_open_requests="80", probe_interval="600")
    light = gateway.begin(tokens(20, 99), headers=key_of("b"))
    await eventually(lambda: any(each.json["prompt"] == tokens(20, 99) for each in engine.requests))
    engine.resume()
    replies = await asyncio.gather(*flood)
    assert (await light).status_code == 200
    assert {each.status_code for each in replies} == {200, 429}
    assert "too many requests of 'a' wait" in replies[-1].json()["error"]["message"]


async def test_requests_that_wait_for_their_turn_are_told_when_the_last_worker_goes(rig, tmp_path):
    engine, _, flood = await flooded(rig, tmp_path, 40)
    await engine.stop()
    assert {each.status_code for each in await asyncio.gather(*flood)} <= {502, 503}
