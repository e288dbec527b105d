"""The dispatcher, with time handed to it."""

import random
from collections import defaultdict

import pytest

from kvrouter.events.types import BlockStored
from kvrouter.router.errors import ApiError
from kvrouter.router.scheduling import dispatcher as dispatching
from kvrouter.router.scheduling.booking import Booking, RequestShape
from kvrouter.router.scheduling.candidates import Candidate
from kvrouter.router.scheduling.dispatcher import Dispatcher
from kvrouter.router.scheduling.policies import kv_aware
from kvrouter.router.scheduling.popularity import PrefixPopularity
from kvrouter.router.scheduling.queue import HeldRequest
from kvrouter.router.scheduling.scheduler import Scheduler
from kvrouter.router.scheduling.speed import SpeedModel
from kvrouter.router.virtual.fleet import VirtualFleet
from kvrouter.router.virtual.runner import run
from kvrouter.simulator.loadgen.summary import summarize
from kvrouter.simulator.workloads.stage import Stage
from kvrouter.simulator.workloads.zipf import ZipfWorkload
from kvrouter.state.index.keys import Prompt
from tests.router.scheduling.test_prefill_cost import pool_of

TARGET_S = 5
PRIOR = SpeedModel(TARGET_S)


def text(length, seed):
    return random.Random(seed).randbytes(4 * length)


def shape_of(length, seed, **options):
    return RequestShape({"vllm": Prompt(text(length, seed))}, **options)


class ManualDispatcher:
    """A dispatcher over ranks that finish only when the test says so."""

    def __init__(self, prefill=1, shed=False):
        self.pool = pool_of(*["prefill"] * prefill, "decode")
        self.scheduler = Scheduler("kv_aware", TARGET_S)
        self.dispatcher = Dispatcher(self.scheduler, shed, lambda: None)
        self.results = {}

    def submit(self, name, length, now, **options):
        result = self.dispatcher.submit(shape_of(length, name, **options), lambda: self.pool, now)
        if isinstance(result, HeldRequest):
            result.on_result = lambda result: self.results.update({name: result})
        else:
            self.results[name] = result
        self.dispatcher.advance(now)
        return result

    def finish(self, name, now):
        self.results[name].prefill_ended(now)
        self.results[name].release(now)
        self.dispatcher.advance(now)


def test_a_held_request_leaves_one_lead_before_the_rank_is_free_and_short_work_goes_first():
    manual = ManualDispatcher()
    for name, length in [("running", 10_000), ("long", 20_000), ("short", 3000)]:
        manual.submit(name, length, 0)
    manual.dispatcher.advance(0.4)
    assert list(manual.results) == ["running"]
    assert manual.dispatcher.wake_at == pytest.approx(PRIOR.prefill_s(0, 10_000) - PRIOR.lead_s)
    manual.dispatcher.advance(manual.dispatcher.wake_at)
    assert list(manual.results) == ["running", "short"]


@pytest.mark.parametrize(("length", "priority", "targets"), [(60_000, 0, 4), (3000, -1, 8)])
def test_a_stream_of_better_requests_delays_another_only_so_long(length, priority, targets):
    manual, step_s = ManualDispatcher(), PRIOR.prefill_s(0, 3000)
    manual.submit(0, 3000, 0)
    manual.submit("loser", length, 0, priority=priority)
    turn = 0
    while "loser" not in manual.results:
        manual.submit(turn + 1, 3000, (turn + 0.5) * step_s)
        manual.finish(turn, (turn + 1) * step_s)
        turn += 1
    assert (targets - 1) * TARGET_S < turn * step_s < (targets + 0.2) * TARGET_S


def test_short_prompts_go_at_once_until_they_fill_a_batch():
    manual = ManualDispatcher()
    results = [manual.submit(name, 1000, 0) for name in range(10)]
    assert [type(each) for each in results] == [Booking] * 8 + [HeldRequest] * 2


def test_a_hung_rank_is_soon_left_alone_and_the_other_carries_on():
    manual, step_s = ManualDispatcher(prefill=2), PRIOR.prefill_s(0, 4000)
    hung, served = manual.pool.prefill[0], 0
    for turn in range(40):
        manual.submit(turn, 4000, turn * 1.1 * step_s)
        for name, booking in list(manual.results.items()):
            if booking.prefill.rank is not hung:
                manual.finish(name, (turn * 1.1 + 1) * step_s)
                del manual.results[name]
                served += 1
    assert (served + hung.routed_requests, manual.dispatcher.held) == (40, 0)
    assert 1 <= hung.routed_requests <= 2


@pytest.mark.parametrize("roles", [["prefill"] * 3 + ["decode"], ["worker"] * 3], ids=["pairs", "unsplit"])
def test_fault_17_a_rank_that_joins_a_busy_fleet_gets_its_share_of_a_burst(roles):
    manual, now = ManualDispatcher(), 0.0
    manual.pool = pool_of(*roles)
    newcomer = (manual.pool.prefill or manual.pool.unsplit)[2]

    def submit(users):
        for user in users:
            request = RequestShape({"vllm": Prompt(text(1000, "system") + text(2000, user))})
            result = manual.dispatcher.submit(request, lambda: manual.pool, now)
            if isinstance(result, HeldRequest):
                result.on_result = lambda booking, user=user: manual.results.update({user: booking})
            else:
                manual.results[user] = result

    whole, manual.pool = manual.pool, manual.pool.without([newcomer.worker])
    submit(range(8))
    manual.pool = whole
    manual.dispatcher.follow_fleet(now)
    submit(range(8, 38))
    manual.dispatcher.advance(now)
    assert newcomer.routed_requests > 0
    while manual.results:
        now += PRIOR.prefill_s(0, 3000)
        running = {booking.prefill.rank: user for user, booking in reversed(manual.results.items())}
        for user in running.values():
            manual.finish(user, now)
            del manual.results[user]
    assert manual.dispatcher.held == 0
    assert 10 <= newcomer.routed_requests <= 15


@pytest.mark.parametrize("shed", [False, True])
def test_a_full_queue_passes_its_first_on_or_sheds(monkeypatch, shed):
    monkeypatch.setattr(dispatching, "MAX_HELD", 3)
    manual = ManualDispatcher(shed=shed)
    for name in range(4):
        manual.submit(name, 3000, 0)
    if shed:
        with pytest.raises(ApiError, match="too many requests are waiting"):
            manual.submit(4, 3000, 0)
    else:
        manual.submit(4, 3000, 0)
        assert (list(manual.results), manual.dispatcher.holds) == ([0, 1], {"queue_full": 1})
    assert manual.dispatcher.held == 3


def test_a_walk_prices_few_requests_and_ranks_however_many_there_are(monkeypatch):
    manual = ManualDispatcher(prefill=100)
    for name in range(400):
        manual.submit(name, 2100, 0)
    assert manual.dispatcher.held == 300
    priced, choose = [], kv_aware.choose_prefill
    monkeypatch.setattr(
        kv_aware, "choose_prefill", lambda *given: priced.append(len(given[0])) or choose(*given)
    )
    manual.finish(77, 0.06)
    assert manual.results[100].prefill.rank is manual.results[77].prefill.rank
    assert 0 < sum(priced) < 30


def test_the_shortlist_of_a_large_fleet_has_the_cheapest_rank():
    chance, pool = random.Random(1), pool_of(*["prefill"] * 60, "decode")
    scheduler, document = Scheduler("kv_aware", TARGET_S), text(4096, 0)
    for rank in pool.prefill:
        blocks = chance.randrange(1, 256)
        list(rank.state.apply([BlockStored(list(range(blocks)), None, document[: 64 * blocks], 16)], 0))
        rank.state.load.backlog.add(100, chance.uniform(0, 0.5), 0, is_ours=True)
    for length in range(200, 4096, 300):
        asked = RequestShape({"vllm": Prompt(document[: 4 * length])})
        context = scheduler.context(asked, pool, 0)
        listed = scheduler.candidates(asked, pool, context)
        every = [Candidate(rank, asked.prompts["vllm"]) for rank in pool.prefill]
        for candidates in (listed, every):
            kv_aware.choose_prefill(candidates, context)
        assert len(listed) < 15
        assert min(each.cost for each in listed) == min(each.cost for each in every)


def test_a_large_fleet_follows_a_prefix_that_is_still_in_flight():
    pool, scheduler = pool_of(*["prefill"] * 30, "decode"), Scheduler("kv_aware", TARGET_S)
    system, document = text(64, 0), text(8000, 1)
    for rank in pool.prefill:
        list(rank.state.apply([BlockStored([1, 2, 3, 4], None, system, 16)], 0))
    shapes = [RequestShape({"vllm": Prompt(system + document + text(20, user))}) for user in range(2, 6)]
    assert len({scheduler.book(each, pool, 0).prefill.rank for each in shapes}) == 1


@pytest.mark.parametrize(("reply_ends", "sent_by_s"), [(True, 0.2), (False, 0.6)])
def test_a_long_prefill_lets_an_unsplit_rank_finish_a_reply_but_not_an_endless_one(reply_ends, sent_by_s):
    manual, prefill_s = ManualDispatcher(), PRIOR.prefill_s(0, 100)
    manual.pool = pool_of("worker")
    reply = manual.submit("reply", 100, 0)
    reply.streamed(1, prefill_s)
    manual.scheduler.stats["m"].speed.reply_tokens.observe(20, 1)
    manual.submit("long", 20_000, 0.1)
    manual.dispatcher.advance(0.15)
    assert "long" not in manual.results
    if reply_ends:
        reply.release(sent_by_s)
    manual.dispatcher.advance(sent_by_s)
    assert "long" in manual.results


@pytest.mark.parametrize(("context_tokens", "waits"), [(100, False), (400_000, True)])
def test_replies_that_are_slow_already_bear_only_a_shorter_prefill(context_tokens, waits):
    manual = ManualDispatcher()
    manual.pool = pool_of("worker")
    prefill_s = PRIOR.prefill_s(0, context_tokens)
    manual.submit("reply", context_tokens, 0).streamed(1, prefill_s)
    manual.scheduler.stats["m"].speed.reply_tokens.observe(20, 1)
    assert isinstance(manual.submit("next", 5000, prefill_s), HeldRequest) == waits


@pytest.mark.parametrize(("backlogs_s", "decoder"), [((1, 0), 2), ((1, 2), 1), ((20, 30), 0)])
def test_a_first_token_does_not_wait_for_a_decode_ranks_own_prefills(backlogs_s, decoder):
    manual = ManualDispatcher()
    manual.pool, manual.scheduler.may_bypass = pool_of("prefill", "decode", "decode", connector="nixl"), True
    ranks = manual.pool.prefill + manual.pool.standalone
    for rank, backlog_s in zip(ranks[1:], backlogs_s, strict=True):
        rank.state.load.backlog.add(50_000, backlog_s, 0, is_ours=True)
    booking = manual.submit("chat", 1000, 0)
    assert (booking.prefill.rank, booking.decode.rank) == (ranks[0], ranks[decoder])
    assert manual.scheduler.bypasses["decode_busy"] == booking.is_whole


def test_sharers_are_distinct_prompts_and_a_later_turn_replaces_its_earlier_one():
    popularity, system = PrefixPopularity(), text(100, 0)
    for user in range(1, 6):
        for length in (50, 90, 90):
            popularity.add(Prompt(system + text(90, user)[: 4 * length]))
    asked = Prompt(system + text(90, 1))
    assert [popularity.sharers(asked, tokens) for tokens in (100, 120)] == [5, 1]
    assert popularity.sharers(Prompt(system, salt="other"), 100) == 1


def summary_of(rate, policy="kv_aware", shed=False, sizes=(500, 9000), target_s=2, **shape):
    """Of 250 unrelated prompts on four prefill workers. Times and rates are in the fleet's own time scale."""
    fleet = VirtualFleet(prefill=4, decode=1, **shape)
    workload = ZipfWorkload(
        request_rate=rate / fleet.time_scale,
        arrivals="poisson",
        system_prompt_size=0,
        min_question_size=sizes[0],
        max_question_size=sizes[1],
        min_output_tokens=1,
        max_output_tokens=1,
    )
    stages = [Stage(workload, total_requests=250, max_concurrent_requests=-1)]
    outcomes = run(policy, fleet, stages, target_s * fleet.time_scale, seed=1, shed=shed)
    return summarize(outcomes, target_s * fleet.time_scale)


@pytest.mark.parametrize("time_scale", [0.01, 100])
def test_workers_a_hundred_times_faster_or_slower_are_served_as_well(time_scale):
    usual, scaled = summary_of(11), summary_of(11, time_scale=time_scale)
    assert scaled.ttft_s.mean / time_scale == pytest.approx(usual.ttft_s.mean, rel=0.15)


def test_the_slow_workers_of_a_mixed_fleet_get_less():
    shares = defaultdict(int, summary_of(6, slowness=(1, 5)).prefill_requests)
    assert shares["prefill-0"] + shares["prefill-2"] > 5 * (shares["prefill-1"] + shares["prefill-3"])


def test_short_prompts_are_served_no_worse_than_without_holding():
    ours, unheld = (summary_of(56, policy, sizes=(500, 1500)) for policy in ("kv_aware", "least_loaded"))
    assert ours.ttft_s.mean <= unheld.ttft_s.mean


def test_shedding_keeps_an_overloaded_fleet_useful():
    shedding, plain = summary_of(24, shed=True), summary_of(24)
    assert shedding.shed > 0 == plain.shed
    assert shedding.ttft_s.p90 < 2 < plain.ttft_s.p90
    assert shedding.goodput > 1.2 * plain.goodput


def test_the_shortlist_has_a_busy_rank_on_which_the_prefix_is_on_its_way():
    pool, document = pool_of(*["prefill"] * 30, "decode"), text(4096, 0)
    for rank in pool.prefill:
        rank.state.index.has_live_events = True
        list(rank.state.apply([BlockStored([1, 2], None, document[:128], 16)], 0))
    pool.prefill[7].state.book(Prompt(document), 0, (4096, 0.3))
    scheduler, asked = Scheduler("kv_aware", TARGET_S), RequestShape({"vllm": Prompt(document)})
    listed = scheduler.candidates(asked, pool, scheduler.context(asked, pool, 0))
    assert pool.prefill[7] in [each.rank for each in listed]


def test_only_streams_are_held_for_an_unsplit_rank():
    manual = ManualDispatcher()
    manual.pool = pool_of("worker")
    manual.submit("first", 3000, 0)
    manual.finish("first", 0.2)
    manual.submit("running", 20_000, 1)
    assert isinstance(manual.submit("unstreamed", 20_000, 1, is_streamed=False), Booking)
    assert isinstance(manual.submit("streamed", 20_000, 1), HeldRequest)


def test_a_request_that_bypasses_prefill_does_not_wait_for_it():
    manual = ManualDispatcher(shed=True)
    manual.scheduler.may_bypass = True
    [decode] = manual.pool.standalone
    list(decode.state.apply([BlockStored(list(range(400)), None, text(9000, "cached")[: 400 * 64], 16)], 0))
    manual.submit("running", 20_000, 0)
    assert manual.submit("cached", 9000, 0).prefill.rank is decode
