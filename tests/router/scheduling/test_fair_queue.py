"""Tenants' shares: in virtual time for the figures, and through sockets for the ways in and out."""

import asyncio
from dataclasses import replace
from itertools import count

import pytest

from kvrouter.router.scheduling.dispatcher import Dispatcher
from kvrouter.router.scheduling.queue import HeldRequest
from kvrouter.router.scheduling.scheduler import Scheduler
from kvrouter.router.scheduling.shares import Bill
from kvrouter.router.virtual.fleet import VirtualFleet
from tests.router.scheduling.test_dispatcher import shape_of
from tests.router.scheduling.test_prefill_cost import pool_of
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
    long = replace(LONG_PROMPTS, output_tokens=2)  # So that prefill is all the GPU time.
    short = replace(long, prompt_tokens=4000)
    teams = [Team(long, 3, replicas[0], 64), Team(short, 1, replicas[1], 64)]
    big, small = run_teams(replace(UNSPLIT, replicas=2), teams, 2 * DURATION_S)
    assert prefill_s(big) / prefill_s(small) == pytest.approx(3, rel=0.15)
    assert prefill_s([*big, *small]) > 0.9 * 2 * (2 * DURATION_S - 15)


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


class ByHand:
    """A dispatcher whose requests take exactly their estimated prefill time."""

    def __init__(self):
        self.dispatcher = Dispatcher(Scheduler("kv_aware", TTFT_TARGET_S), False, lambda: None)
        self.now, self.running, self.sent_at, self._numbers = 0.0, [], {}, count()

    def submit(self, tenant, pool, length, **fields):
        bill = Bill(tenant, 1.0)

        def sent(booking):
            self.sent_at[bill] = self.now
            self.running.append((self.now + booking.estimate_s, booking))

        shape = shape_of(length, str(next(self._numbers)), bill=bill, **fields)
        result = self.dispatcher.submit(shape, lambda: pool, self.now)
        if isinstance(result, HeldRequest):
            result.on_result = sent
        else:
            sent(result)
        return bill

    def flood(self, pool, seconds):
        for _ in range(10 * seconds):
            while self.dispatcher.fair_queue.waiting_by_tenant()["flood"] < 10:
                self.submit("flood", pool, 8000)
            self.now += 0.1
            for each in [each for each in self.running if each[0] <= self.now]:
                self.running.remove(each)
                each[1].prefill_ended(self.now)
                each[1].release(self.now)
            self.dispatcher.advance(self.now)


@pytest.fixture
def pools():
    """Three prefill ranks of a model and its fourth, as for an adapter or a worker's weight."""
    pool = pool_of(*["prefill"] * 4, "decode")
    return pool.without(pool.prefill[3:]), pool.without(pool.prefill[:3])


def test_a_flood_on_some_ranks_holds_up_nothing_for_the_others(pools):
    (main, small), fleet = pools, ByHand()
    fleet.flood(main, 5)
    bills = [fleet.submit("other", small, 8000) for _ in range(12)]
    fleet.flood(main, 10)
    assert all(bill in fleet.sent_at for bill in bills)


def test_a_tenants_own_flood_on_some_ranks_holds_up_nothing_for_the_others(pools):
    (main, small), fleet = pools, ByHand()
    fleet.flood(small, 5)
    bill = fleet.submit("flood", main, 100)
    fleet.dispatcher.advance(fleet.now)
    assert bill in fleet.sent_at


def test_replies_that_ran_together_cost_the_same_and_leave_no_debt(pools):
    fleet, pool = ByHand(), pools[0]
    bills = [fleet.submit("early", pool, 20) for _ in range(16)]
    bookings, fleet.running = [booking for _, booking in fleet.running], []
    for booking in bookings:
        booking.prefill_ended(0.1)
        booking.streamed(4000, 0.1)
    for booking in bookings:
        booking.release(60)
    assert [bill.spent_s for bill in bills] == pytest.approx([bills[0].spent_s] * 16, rel=0.01)
    fleet.now = 3600
    fleet.flood(pool, 2)
    assert fleet.submit("early", pool, 20).is_owed


def test_each_sequence_of_a_request_takes_a_slot():
    fleet, pool = ByHand(), pool_of("worker")
    pool.unsplit[0].note_queue(0, 0.0)
    bills = [fleet.submit("flood", pool, 20, choices=128) for _ in range(3)]
    assert [bill in fleet.sent_at for bill in bills] == [True, False, False]


def test_a_tenant_that_is_owed_is_not_held_for_a_rank_during_a_flood(pools):
    fleet = ByHand()
    fleet.flood(pools[0], 5)
    assert fleet.submit("light", pools[0], 8000) in fleet.sent_at
