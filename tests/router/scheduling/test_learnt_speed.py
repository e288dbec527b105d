"""The learnt times match the engines', and stay true under bursts and outliers. Time is virtual."""

import random

import pytest

from kvrouter.router.scheduling.policies import kv_aware
from kvrouter.router.scheduling.scheduler import Scheduler
from kvrouter.router.scheduling.speed import SpeedModel
from kvrouter.router.scheduling.time_fit import TimeFit
from kvrouter.router.virtual.fleet import VirtualFleet
from kvrouter.router.virtual.runner import run
from kvrouter.simulator.profiles import PROFILES
from kvrouter.simulator.workloads.stage import Stage
from kvrouter.simulator.workloads.zipf import ZipfWorkload
from kvrouter.state.load.backlog import PrefillEnd
from tests.router.scheduling.test_dispatcher import shape_of
from tests.router.scheduling.test_prefill_cost import pool_of

prior_s = SpeedModel(5).prefill_s
STEP_S = prior_s(0, 0)


def burst(requests, tokens):
    sizes = {"system_prompt_size": 0, "min_question_size": tokens, "max_question_size": tokens}
    workload = ZipfWorkload(request_rate=100_000, min_output_tokens=1, max_output_tokens=1, **sizes)
    return Stage(workload, total_requests=requests, max_concurrent_requests=-1)


def pause():
    """One short request, after which the rank is idle."""
    sizes = {"system_prompt_size": 0, "min_question_size": 20, "max_question_size": 20}
    workload = ZipfWorkload(request_rate=0.2, min_output_tokens=1, max_output_tokens=1, **sizes)
    return Stage(workload, total_requests=2)


@pytest.mark.parametrize("shape", [{"unsplit": 1}, {"prefill": 1, "decode": 1}])
@pytest.mark.parametrize(("requests", "tokens"), [(200, 20), (32, 250)])
def test_after_a_burst_at_start_up_17_of_20_long_prompts_are_still_refused(shape, requests, tokens):
    stages = [burst(requests, tokens), pause(), burst(20, 16_000)]
    outcomes = run("kv_aware", VirtualFleet(**shape), stages, ttft_target_s=5, seed=0, shed=True)
    assert [each.shed for each in outcomes[-20:]].count(True) == 17


class OneRank:
    """A scheduler over one rank, whose prefills end when the test says so."""

    def __init__(self):
        self.pool, self.scheduler = pool_of("worker"), Scheduler("kv_aware", 5)
        self.state = self.pool.unsplit[0].state
        self._sent = 0

    @property
    def speed(self):
        return self.scheduler.stats["m"].speed

    @property
    def scale(self):
        return self.speed.prefill_s(0, 4000) / prior_s(0, 4000)

    def send(self, tokens, now, is_streamed=True):
        self._sent += 1
        return self.scheduler.book(shape_of(tokens, self._sent, is_streamed=is_streamed), self.pool, now)

    def step(self, count, tokens, now, slowness=1.0, reply_gap_s=1e-4):
        """So many prompts arrive at once and share one step. Returns when the last has been answered."""
        bookings = [self.send(tokens, now) for _ in range(count)]
        now += slowness * (STEP_S + count * (prior_s(0, tokens) - STEP_S))
        for booking in bookings:
            booking.streamed(1, now := now + reply_gap_s)
            booking.release(now)
        return now


@pytest.mark.parametrize("slowness", [0.2, 1, 5])
@pytest.mark.parametrize(("count", "tokens"), [(2, 4000), (8, 1000), (64, 120)])
def test_prompts_that_end_together_count_as_one_step_at_first_and_later(slowness, count, tokens):
    rank, now = OneRank(), 0
    for _ in range(12):
        now = rank.step(count, tokens, now + 1, slowness)
        assert rank.scale == pytest.approx(slowness, rel=0.1)


def test_a_slow_first_step_is_forgotten_even_if_a_burst_met_it():
    rank = OneRank()
    now = rank.step(20, 400, 0, slowness=60)
    rank.step(1, 2000, now + 1)
    assert rank.scale == pytest.approx(1, rel=0.1)


def test_a_hit_that_we_did_not_expect_does_not_erase_the_first_samples():
    rank, now = OneRank(), 0
    for slowness in (1, 1, 1, 0.005):
        now = rank.step(1, 8000, now + 1, slowness)
    assert rank.scale == pytest.approx(1, rel=0.1)


def test_a_router_that_stalls_between_two_replies_of_a_step_learns_the_same():
    rank = OneRank()
    first, *others = (rank.send(250, 0) for _ in range(32))
    step_s = STEP_S + 32 * (prior_s(0, 250) - STEP_S)
    first.streamed(1, step_s)
    for booking in others:
        booking.streamed(1, step_s + 0.06)
    assert rank.scale == pytest.approx(1, rel=0.2)


@pytest.mark.parametrize("slowness", [0.1, 1, 5])
@pytest.mark.parametrize("utilisation", [0.3, 0.9, 50])
def test_replies_that_are_not_streamed_count_as_work_done(slowness, utilisation):
    rank, chance, work_s = OneRank(), random.Random(0), slowness * prior_s(0, 3000)
    sent_at = free_at = 0.0
    moments = []
    for number in range(120):
        sent_at += chance.expovariate(utilisation / work_s)
        free_at = max(free_at, sent_at) + work_s
        moments += [(sent_at, number, "sent"), (free_at, number, "prefilled")]
    bookings = {}
    for now, number, what in sorted(moments):
        is_streamed = number % 5 == 4
        rank.scheduler.tick(now, list(rank.scheduler.stats))
        if what == "sent":
            bookings[number] = rank.send(3000, now, is_streamed)
        elif is_streamed:
            bookings[number].streamed(1, now)
    assert rank.scale == pytest.approx(slowness, rel=0.1)


def test_a_short_prompt_that_passes_a_long_unstreamed_one_teaches_nothing():
    rank = OneRank()
    rank.send(30_000, 0, is_streamed=False)
    rank.send(100, 0.001).streamed(1, 0.02)
    assert rank.scale == 1


def test_an_unstreamed_request_that_was_given_up_is_not_work_done():
    rank = OneRank()
    given_up, served = rank.send(8000, 0, is_streamed=False), rank.send(8000, 0)
    given_up.release(0.1)
    served.streamed(1, 0.1 + 2 * prior_s(0, 8000))
    assert rank.scale == pytest.approx(2)


def test_another_replicas_prompts_in_the_same_step_count_too():
    rank = OneRank()
    ours = rank.send(1000, 0)
    theirs = [rank.state.load.backlog.add(1000, 0.07, 0, is_ours=False) for _ in range(7)]
    step_s = 2 * (STEP_S + 8 * (prior_s(0, 1000) - STEP_S))
    ours.streamed(1, step_s)
    for prefill in theirs:
        rank.state.load.backlog.end(prefill, PrefillEnd.SEEN, step_s + 0.005)
    assert rank.scale == pytest.approx(2, rel=0.05)


class Watched:
    """The default policy, with a view of the speed model that it is given."""

    WEIGHS_CACHE_AND_WAIT = True
    choose_decode = staticmethod(kv_aware.choose_decode)

    def choose_prefill(self, candidates, context):
        self.speed = context.stats.speed
        return kv_aware.choose_prefill(candidates, context)


def learn_from(profile, sizes, time_scale=1.0, requests=120):
    """Two prefill workers are kept half busy, and a reply lasts long enough to overlap the next few."""
    mean_s = profile.prefill_seconds(sum(sizes) // 2) * time_scale
    reply_tokens = int(2 * mean_s / time_scale / profile.decode_step_s)
    workload = ZipfWorkload(
        request_rate=1 / mean_s,
        arrivals="poisson",
        system_prompt_size=0,
        min_question_size=sizes[0],
        max_question_size=sizes[1],
        min_output_tokens=reply_tokens // 4,
        max_output_tokens=reply_tokens,
    )
    policy, fleet = Watched(), VirtualFleet(prefill=2, decode=1, profile=profile, time_scale=time_scale)
    run(policy, fleet, [Stage(workload, requests, max_concurrent_requests=-1)], 10 * mean_s, seed=1)
    return policy.speed


@pytest.mark.parametrize(("name", "time_scale"), [*((name, 1) for name in PROFILES), ("h200-8b", 0.02)])
def test_each_profile_is_learnt_to_within_a_fifth_from_120_requests(name, time_scale):
    profile = PROFILES[name]
    speed = learn_from(profile, (500, 80_000), time_scale)
    learnt_and_true = [
        (speed.prefill_s(0, 16_000), profile.prefill_seconds(16_000)),
        (speed.prefill_s(0, 80_000), profile.prefill_seconds(80_000)),
        (speed.prefill_s(72_000, 8000), profile.prefill_seconds(80_000, 72_000)),
        (speed.decode_step_s(1, 2000), profile.decode_step_s + profile.batch_seconds(1, 2000)),
        (speed.decode_step_s(4, 320_000), profile.decode_step_s + profile.batch_seconds(4, 320_000)),
        # The decode engine then needs a step of its own for the first token.
        (speed.transfer_s(60_000), profile.transfer_seconds(60_000) + profile.prefill_step_s),
    ]
    assert [learnt / true / time_scale for learnt, true in learnt_and_true] == pytest.approx([1] * 6, rel=0.2)


def test_prompts_that_are_all_alike_are_predicted_and_leave_the_other_terms_sane():
    profile = PROFILES["h200-8b"]
    speed = learn_from(profile, (4000, 4000), requests=400)
    assert speed.prefill_s(0, 4000) == pytest.approx(profile.prefill_seconds(4000), rel=0.1)
    for tokens in (200, 60_000):
        assert 0.4 < speed.prefill_s(0, tokens) / profile.prefill_seconds(tokens) < 2.5


def test_many_short_prompts_do_not_erase_what_a_few_long_ones_taught():
    rank, now = OneRank(), 0
    for tokens, slowness in [(50_000, 3)] * 10 + [(100, 1)] * 300:
        now = rank.step(1, tokens, now + 1, slowness)
    assert rank.speed.prefill_s(0, 50_000) == pytest.approx(3 * prior_s(0, 50_000), rel=0.25)
    assert rank.speed.prefill_s(0, 100) < 1.1 * prior_s(0, 100)


@pytest.mark.parametrize(("slowness", "scale"), [([600], 1), ([0.01], 1), ([3] * 150, 3)])
def test_one_outlier_hardly_moves_the_fit_but_a_lasting_change_does(slowness, scale):
    rank, now = OneRank(), 0
    for each in [1] * 50 + slowness:
        now = rank.step(1, 4000, now + 1, each)
    assert rank.scale == pytest.approx(scale, rel=0.15)


def test_the_trip_to_an_idle_rank_lengthens_the_lead_and_not_the_prefill():
    policy, fleet = Watched(), VirtualFleet(prefill=2, decode=1, tokenize_s=0.2)
    sizes = {"system_prompt_size": 0, "min_question_size": 3000, "max_question_size": 12_000}
    workload = ZipfWorkload(request_rate=3.4, arrivals="poisson", max_output_tokens=64, **sizes)
    run(policy, fleet, [Stage(workload, 200, max_concurrent_requests=-1)], 5, seed=1)
    assert 0.2 <= policy.speed.lead_s <= 0.5
    assert policy.speed.prefill_s(0, 8000) == pytest.approx(fleet.profile.prefill_seconds(8000), rel=0.15)


def test_a_transfer_that_looked_slow_is_forgotten_if_nothing_is_split_any_more():
    rank, now = OneRank(), 0
    now = rank.step(1, 1000, now)
    usual_s = rank.speed.transfer_s(1000)
    rank.speed.observe_transfer(1000, 5, now)
    assert rank.speed.transfer_s(1000) == pytest.approx(5)
    for _ in range(256):
        now = rank.step(1, 1000, now + 1)
    assert rank.speed.transfer_s(1000) == pytest.approx(usual_s, rel=0.1)


def test_a_few_long_prompts_mend_a_fit_that_thousands_of_short_ones_have_bent():
    """On a real GPU, a step takes the same time until its tokens fill the hardware."""
    fit, chance, now = TimeFit([0.015, 40e-6, 2e-9]), random.Random(1), 0

    def true_s(tokens):
        return max(0.025, 16e-6 * tokens) + 1e-9 * tokens**2 / 2

    for number in range(3200):
        tokens = 80_000 if number >= 3000 and number % 20 == 0 else chance.randrange(50, 3000)
        fit.observe((1, tokens, tokens**2 / 2), true_s(tokens), now := now + 1)
    assert fit.predict((1, 80_000, 80_000**2 / 2)) == pytest.approx(true_s(80_000), rel=0.1)
    assert fit.predict((1, 1000, 1000**2 / 2)) == pytest.approx(true_s(1000), rel=0.3)


def test_a_split_fleet_learns_the_cost_of_context_from_replies_that_are_not_streamed():
    pool, scheduler = pool_of("prefill", "decode"), Scheduler("kv_aware", 5)
    for number, tokens in enumerate([1000, 20_000] * 10):
        booking = scheduler.book(shape_of(tokens, number, is_streamed=False), pool, now := 100 * number)
        booking.prefill_ended(now := now + 1)
        booking.completed(100, now := now + 100 * (0.005 + 0.5e-6 * tokens))
        booking.release(now)
    assert scheduler.stats["m"].speed.decode_step_s(1, 40_000) == pytest.approx(0.025, rel=0.1)
