"""The advice for scripted bookings, on engines whose speed the router has learnt exactly."""

from itertools import count, pairwise
from random import Random

import pytest

from kvrouter.router.config.worker_spec import Role
from kvrouter.router.scheduling.census import Census
from kvrouter.router.scheduling.scheduler import Scheduler
from kvrouter.router.scheduling.sizing.advisor import Advisor
from kvrouter.router.scheduling.sizing.steady import SteadyCount
from kvrouter.router.scheduling.sizing.traffic import Unserved
from kvrouter.router.scheduling.speed import SpeedModel
from kvrouter.router.virtual.clock import VirtualClock
from kvrouter.router.virtual.fleet import VirtualFleet
from kvrouter.router.virtual.replica import MODEL, VirtualReplica
from kvrouter.state.load.ledger import Entry

BLOCK = 512
UPDATE_S = 60


class Scripted:
    def __init__(self, monkeypatch, is_learnt=True, ranks=1, **fleet):
        for name in ("knows_prefill", "knows_decode"):
            monkeypatch.setattr(SpeedModel, name, is_learnt)
        scheduler = Scheduler("kv_aware", 5.0, bypass=True)
        stock = VirtualReplica("0", scheduler, False, VirtualFleet(**fleet), VirtualClock())
        every = [rank.worker for rank in stock.ranks.values()]
        self.workers = every[::ranks]
        for place, worker in enumerate(self.workers):
            worker.ranks = [each.ranks[0] for each in every[place * ranks : (place + 1) * ranks]]
        self.advisor, self.now, self._random, self._new = (
            Advisor(scheduler, 0.05),
            0.0,
            Random(1),
            count(10**6),
        )
        self.resize(len(self.workers))

    def resize(self, workers):
        self.advisor.follow_fleet(self.workers[:workers], self.now)

    def run(
        self,
        seconds,
        rate,
        blocks=32,
        documents=0,
        reply=100,
        takes_s=1.0,
        gap_s=0.0,
        shed=0,
        census=(),
        down=False,
    ):
        """Prompts are one of so many documents, or else all new. Gives the advice after each update."""
        history, load = (
            [],
            self.workers[-1 if self.workers[0].spec.role is Role.PREFILL else 0].ranks[0].state.load,
        )
        for _ in range(seconds // UPDATE_S):
            for number in range(round(rate * UPDATE_S)):
                at = self.now + number / rate
                first = (self._random.randrange(documents) if documents else next(self._new)) * 1000
                entry = Entry(list(range(first, first + blocks)), blocks * BLOCK + 1, BLOCK, 1)
                entry.prefill = load.backlog.add(entry.prompt_tokens, 0, at, True)
                load.backlog.prefills.clear()
                entry.held_s = takes_s
                load.meter.opened(entry, at)
                entry.own_tokens, entry.is_prefilled = 1 + reply, True
                load.meter.closed(entry, at + reply * gap_s)
            self.now += UPDATE_S
            refused = [Unserved(ago_s, blocks * BLOCK, shed * 10) for ago_s in range(15, 615, 10) if shed]
            list(self.advisor.update([{MODEL: refused}], census, down, self.now))
            history.append(self.advisor.models[MODEL].advice)
        return history


@pytest.fixture
def fleet(monkeypatch):
    return lambda **options: Scripted(monkeypatch, **options)


def desired(history):
    return [advice.roles[0].desired_workers for advice in history]


def test_a_new_replica_takes_no_worker_away_until_it_has_watched_and_then_slowly(fleet):
    history = fleet(unsplit=12).run(1020, rate=1)
    assert {advice.basis for advice in history[:9]} == {"watching"}
    assert desired(history) == [None] * 9 + [9, 7, 6, 5, 4, 3, 2, 2]


def test_nothing_learnt_gives_no_figure_but_a_late_fleet_is_still_told_to_grow(fleet):
    scripted = fleet(unsplit=3, is_learnt=False)
    assert set(desired(scripted.run(720, rate=0.2))) == {None}
    advice = scripted.run(120, rate=10, takes_s=60)[-1]
    assert (advice.basis, advice.profile, advice.roles[0].desired_workers) == ("not_learnt", None, 6)
    assert desired(scripted.run(840, rate=0.2))[-1] is None


def test_a_surge_is_followed_at_once_and_its_end_slowly(fleet):
    scripted = fleet(unsplit=2)
    assert desired(scripted.run(660, rate=1))[-1] == 2
    before = scripted.advisor.models[MODEL].advice.roles[0].needed_workers
    surge = scripted.run(120, rate=5)
    assert surge[0].roles[0].needed_workers > 3.5 * before
    after = desired(scripted.run(1500, rate=1))
    assert after[:9] == [desired(surge)[-1]] * 9
    assert after == sorted(after, reverse=True)
    assert after[-1] == 2


def test_a_prediction_asks_for_at_most_four_times_the_workers(fleet):
    scripted = fleet(unsplit=2)
    scripted.run(600, rate=0.2)
    [role] = scripted.run(60, rate=20)[-1].roles
    assert (role.needed_workers > 16, role.desired_workers) == (True, 8)


@pytest.mark.parametrize("shape", [{"unsplit": 2}, {"prefill": 1, "decode": 1}])
@pytest.mark.parametrize("documents", [0, 10])
def test_prompts_that_no_fleet_can_serve_in_time_ask_for_no_endless_one(fleet, shape, documents):
    advice = fleet(**shape).run(240, rate=0.2, blocks=200, documents=documents)[-1]
    assert all(each.needed_workers < 8 for each in advice.roles)
    assert advice.unreachable_share > 0.99 or documents


def test_a_need_that_wavers_around_a_whole_number_changes_the_figure_once():
    steady, random, figures = SteadyCount(), Random(1), []
    for now in range(0, 36_000, 15):
        steady.note(need := random.uniform(7.85, 8.05), now)
        steady.follow(need, 8, now)
        figures.append(steady.workers)
    assert [pair for pair in pairwise(figures) if pair[0] != pair[1]] == [(8, 9)]


@pytest.mark.parametrize(
    ("traffic", "limit"),
    [
        ({"rate": 3}, "prefill"),
        ({"rate": 3, "blocks": 4, "reply": 8000}, "decode"),
        ({"rate": 6, "documents": 250}, "cache"),
    ],
)
def test_the_limit_that_binds_is_named(fleet, traffic, limit):
    assert fleet(unsplit=4).run(300, **traffic)[-1].roles[0].limit == limit


def test_the_need_is_in_workers_and_does_not_depend_on_the_present_size(fleet):
    small, large, wide = (
        fleet(**shape).run(240, rate=6, documents=250)[-1].roles[0]
        for shape in ({"unsplit": 1}, {"unsplit": 20}, {"unsplit": 8, "ranks": 4})
    )
    assert small.needed_workers == large.needed_workers == pytest.approx(4 * wide.needed_workers, abs=0.03)
    assert (wide.workers, wide.ranks_per_worker) == (2, 4)


def test_shed_requests_count_as_much_as_served_ones(fleet):
    served, half_shed = (
        fleet(unsplit=4).run(240, **each)[-1] for each in ({"rate": 2}, {"rate": 1, "shed": 1})
    )
    assert half_shed.roles[0].needed_workers == pytest.approx(served.roles[0].needed_workers, rel=0.05)
    assert (served.late_share, half_shed.late_share) == (0, 0.5)


@pytest.mark.parametrize("basis", ["store_down", "unseen_traffic"])
def test_no_worker_is_taken_away_while_some_traffic_may_be_hidden_or_soon_after(fleet, basis):
    scripted = fleet(unsplit=6)
    load = scripted.workers[1].ranks[0].state.load
    load.unseen_blocks = 1000 * (basis == "unseen_traffic")
    history = scripted.run(720, rate=0.2, down=basis == "store_down")
    assert (history[-1].basis, desired(history)[-3:]) == (basis, [6, 6, 6])
    load.unseen_blocks = 0
    assert desired(scripted.run(660, rate=0.2)) == [6] * 10 + [5]


def test_a_fall_that_has_not_been_followed_yet_is_taken_back_when_requests_turn_late(fleet):
    scripted = fleet(unsplit=4)
    assert desired(scripted.run(780, rate=0.5))[-1] == 1
    assert desired(scripted.run(60, rate=0.5, takes_s=20)) == [4]


@pytest.mark.parametrize("late", [{"takes_s": 30}, {"gap_s": 0.06}])
def test_a_fleet_that_stays_late_at_the_advised_size_grows_and_does_not_shrink_back(fleet, late):
    scripted = fleet(unsplit=3)
    scripted.resize(2)
    assert desired(scripted.run(660, rate=1))[-1] == 2
    assert desired(scripted.run(420, rate=1, **late))[-1] == 3
    scripted.resize(3)
    assert set(desired(scripted.run(1500, rate=1))) == {3}


def test_one_side_of_a_split_fleet_must_hold_the_conversations(fleet):
    cache = 1535 * BLOCK
    census = Census(MODEL, False, 1, 0, {}, 5 * cache, cache, 8 * cache, 0, 0)
    without, held = (
        fleet(prefill=2, decode=2).run(180, rate=0.5, census=each)[-1].roles for each in ([], [census])
    )
    assert max(each.needed_workers for each in without) < 1
    [home] = [each for each in held if each.needed_workers > 1]
    assert (home.limit, 6 < home.needed_workers < 7.5) == ("cache", True)


def test_unsplit_and_split_workers_of_one_model_share_its_traffic(fleet):
    alone, mixed = (
        fleet(unsplit=4, **more).run(180, rate=4)[-1].roles for more in ({}, {"prefill": 3, "decode": 1})
    )
    assert (
        0.3
        < next(each for each in mixed if each.role == "worker").needed_workers / alone[0].needed_workers
        < 0.7
    )


def test_an_incident_on_a_fleet_far_above_its_need_corrects_nothing(fleet):
    scripted = fleet(unsplit=8)
    scripted.run(600, rate=0.3)
    [role] = scripted.run(480, rate=0.3, takes_s=30)[-1].roles
    assert (role.correction, role.desired_workers) == (1, 8)


def test_an_outage_is_not_taken_for_an_idle_model(fleet):
    scripted = fleet(unsplit=3)
    for worker in scripted.workers:
        worker.healthy = False
    advice = scripted.run(1500, rate=0)[-1]
    assert (advice.basis, advice.roles[0].desired_workers) == ("role_down", 3)


def test_an_idle_model_keeps_one_worker(fleet):
    assert desired(fleet(unsplit=2).run(660, rate=0))[-2:] == [1, 1]
