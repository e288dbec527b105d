"""The waiting room, over ranks whose caches and replies the test drives."""

import math
from itertools import count, pairwise

import msgspec
import pytest

from kvrouter.events.types import AllBlocksCleared, BlockRemoved, BlockStored, Tier
from kvrouter.router.errors import ApiError
from kvrouter.router.scheduling import gate
from kvrouter.router.scheduling.booking import Booking, RequestShape
from kvrouter.router.scheduling.conversations.due_times import Contention, Waiter, set_due_times
from kvrouter.router.scheduling.conversations.rotation import plan_rotation
from kvrouter.router.scheduling.conversations.working_set import WorkingSet, capacity_of
from kvrouter.router.scheduling.forecast import forecast
from kvrouter.router.scheduling.queue import HeldRequest
from kvrouter.router.scheduling.scheduler import Scheduler
from kvrouter.router.virtual.clock import VirtualClock
from kvrouter.router.virtual.fleet import VirtualFleet
from kvrouter.router.virtual.replica import VirtualReplica
from kvrouter.router.workers.catalog import Catalog
from kvrouter.state.index.keys import Prompt
from kvrouter.state.load.waiting_list import Claim
from tests.router.scheduling.conversations.test_recognition import text

BLOCK = 512
SIZE = 60 * BLOCK


def run_to_end(steps):
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return end.value


class OneRank:
    """Its cache holds four conversations, and each of them has had a few turns. Recent turns were late."""

    def __init__(self, shed=False, **options):
        self.now, self.results = 1.0, {}
        scheduler = Scheduler("kv_aware", 5, **options)
        self.replica = VirtualReplica(
            "a", scheduler, shed, VirtualFleet(unsplit=1, blocks=280), VirtualClock()
        )
        self.dispatcher, [self.rank] = self.replica.dispatcher, self.replica.ranks.values()
        self._lengths, self._hashes = {}, count(1)
        self._stored = {}
        self.wait(0)
        for _ in range(4):
            self.round("abcd")
        for residency in scheduler.residencies.values():
            for _ in range(50):
                residency.stakes.note_wait(is_late=True)

    def wait(self, seconds):
        self.now += seconds
        self.dispatcher.tick(self.now)
        self.dispatcher.advance(self.now)

    def submit(self, name, length=None, tokens=None, **options):
        length = length or self._lengths.get(name, SIZE) + 16
        self._lengths[name] = length
        shape = RequestShape(
            {"vllm": Prompt(tokens or text(2 * SIZE, name)[: 4 * length])}, is_streamed=False, **options
        )
        result = self.results[name] = self.dispatcher.submit(shape, lambda: self.replica.pool, self.now)
        if isinstance(result, HeldRequest):
            result.on_result = lambda result: self.results.update({name: result})
        return result

    def turn(self, name):
        booking = self.submit(name)
        if isinstance(booking, Booking):
            if name not in self._stored:
                hashes = self._stored[name] = [next(self._hashes) for _ in range(SIZE // BLOCK)]
                self.apply(BlockStored(hashes, None, booking.prefill.prompt.tokens[: 4 * SIZE], BLOCK))
            booking.completed(1, self.now)
            booking.release(self.now)
        return booking

    def round(self, names):
        for name in names:
            if not isinstance(self.results.get(name), HeldRequest):
                self.turn(name)
        self.wait(0.5)
        self.wait(0.5)

    def apply(self, event):
        list(self.rank.state.apply([event], self.now))

    def evict(self, name):
        self.apply(BlockRemoved(self._stored.pop(name)))

    def thrash(self):
        """A fifth conversation evicts the first, which then comes back."""
        self.turn("e")
        self.evict("a")
        self.round("abcde")

    def residents_run(self, until, within_s=100):
        while not until():
            assert self.now < within_s
            self.round("abcde")

    @property
    def waiting(self):
        return sorted(name for name, each in self.results.items() if isinstance(each, HeldRequest))

    @property
    def census(self):
        return self.dispatcher.gate.census(self.now)[0]


def test_nothing_waits_until_a_resident_has_been_evicted():
    fleet = OneRank()
    assert (fleet.census.resident, fleet.census.capacity_tokens) == (4, 279 * BLOCK)
    assert fleet.census.working_set_tokens == pytest.approx(4 * SIZE, rel=0.01)
    assert isinstance(fleet.turn("e"), Booking)
    assert not fleet.census.taking_turns


def test_conversations_take_turns_once_they_cannot_all_fit_although_none_is_evicted_yet():
    fleet = OneRank()
    for _ in range(2):
        fleet.round("abcde")
    assert fleet.census.taking_turns


def test_a_resident_waits_if_the_requests_ahead_of_it_would_evict_its_context():
    fleet = OneRank()
    for name in "fghij":
        fleet.submit(name)
    fleet.evict("a")
    fleet.turn("a")
    fleet.wait(0.1)
    assert isinstance(fleet.submit("b"), HeldRequest)


def test_with_admission_off_nothing_waits():
    fleet = OneRank(working_set=False)
    fleet.thrash()
    assert isinstance(fleet.submit("new"), Booking)


def test_one_conversation_too_many_takes_turns_with_the_others_and_a_short_request_does_not_wait():
    fleet = OneRank()
    fleet.thrash()
    fleet.residents_run(until=lambda: fleet.waiting)
    [first] = fleet.waiting
    assert fleet.census.waiting_here == {"no_room": 0, "slice_over": 1}
    short = fleet.submit("short", length=3000)
    assert isinstance(short, Booking)
    short.release(fleet.now)
    del fleet.results["short"]

    fleet.residents_run(until=lambda: first not in fleet.waiting)
    assert fleet.results[first].prefill.rank is fleet.rank
    assert fleet.dispatcher.gate.outcomes.total() == 1
    assert len(fleet.waiting) == 1


def test_a_client_that_gives_up_and_tries_again_keeps_its_place():
    fleet = OneRank()
    fleet.thrash()
    began_at, first = fleet.now, fleet.submit("new")
    fleet.wait(0.2)
    fleet.dispatcher.withdraw(first, fleet.now)
    fleet.dispatcher.withdraw(first, fleet.now)
    assert fleet.dispatcher.gate.outcomes == {"client_left": 1}
    again = fleet.submit("new", length=SIZE + 16)
    [room] = fleet.dispatcher.gate.rooms.values()
    assert room.seats[again].waiter.since == began_at


def test_explain_says_why_a_request_would_wait_and_changes_nothing():
    fleet = OneRank()
    fleet.thrash()
    before = fleet.census
    told = forecast(
        fleet.dispatcher, RequestShape({"vllm": Prompt(text(SIZE, "new"))}), fleet.replica.pool, fleet.now
    )
    assert (told.action, told.wait_reason, told.conversation) == ("hold", "no_room", None)
    assert fleet.census == before


def test_waiting_requests_go_on_when_the_residents_stop_coming():
    fleet = OneRank()
    fleet.thrash()
    fleet.submit("new")
    fleet.wait(30)
    assert fleet.waiting == []
    assert not fleet.census.taking_turns


def test_a_waiting_request_gets_the_error_when_its_last_worker_goes():
    fleet = OneRank()
    fleet.thrash()

    def no_pool():
        raise ApiError(503, "no_worker", "gone")

    fleet.submit("new").find_pool = no_pool
    fleet.dispatcher.follow_fleet(fleet.now)
    fleet.wait(0.2)
    assert fleet.results["new"].status == 503
    assert fleet.dispatcher.gate.outcomes["fleet_changed"] == 1


def test_with_shed_a_request_that_finds_no_room_within_the_target_gets_a_429():
    fleet = OneRank(shed=True)
    fleet.thrash()
    fleet.submit("new")
    fleet.residents_run(until=lambda: "new" not in fleet.waiting)
    assert (fleet.results["new"].status, fleet.results["new"].code) == (429, "overloaded")


def test_past_the_limit_on_waiting_requests_one_goes_on(monkeypatch):
    fleet = OneRank()
    fleet.thrash()
    monkeypatch.setattr(gate, "MAX_WAITING", len(fleet.waiting) + 1)
    assert isinstance(fleet.submit("new"), HeldRequest)
    assert isinstance(fleet.submit("newer"), Booking)
    assert fleet.dispatcher.gate.outcomes["queue_full"] == 1


def test_a_long_plan_is_spread_over_ticks_while_requests_come_and_go(monkeypatch):
    fleet = OneRank()
    fleet.thrash()
    monkeypatch.setattr(gate, "_READS_PER_TICK", 1)
    [room] = fleet.dispatcher.gate.rooms.values()
    fleet.submit("stays")
    plans = {}
    for tick in range(2000):
        passing = tick % 7 == 0 and fleet.submit("passing", length=SIZE)
        fleet.wait(0.1)
        if isinstance(passing, HeldRequest):
            fleet.dispatcher.withdraw(passing, fleet.now)
        plans[id(room.plan)] = room.plan
        if tick % 10 == 0:
            for name in set("abcde").difference(fleet.waiting):
                fleet.turn(name)
        if "stays" not in fleet.waiting:
            break
    assert fleet.results["stays"].prefill.rank is fleet.rank
    assert 1 < len(plans) < tick / 5


def test_a_lower_tier_counts_as_cache():
    fleet = OneRank()
    fleet.apply(BlockStored(list(range(1000, 1600)), None, text(600 * BLOCK, "x"), BLOCK, Tier.HOST))
    assert capacity_of(fleet.rank) == 600 * BLOCK


@pytest.mark.parametrize(
    ("waiters", "thrashing_s", "target_s", "wait_s"),
    [(2, 100, 5, 50), (40, 250, 5, 280), (40, 250, 60, 280), (8, 50, 2, 112), (60, 600, 5, 1500)],
)
def test_the_wait_grows_with_the_line_up_to_its_limit(waiters, thrashing_s, target_s, wait_s):
    line = [Waiter(80_000, 10, since=0, priority=0, ranks=()) for _ in range(waiters)]
    assert set_due_times(line, Contention(16_000, 4, thrashing_s, target_s)) == pytest.approx(wait_s)
    assert max(each.due_at for each in line) <= wait_s
    gaps = [later.due_at - earlier.due_at for earlier, later in pairwise(line)]
    assert min(gaps, default=math.inf) > 10 / 4


def test_requests_with_no_sequel_do_not_keep_each_other_waiting():
    fleet = OneRank()
    fleet.thrash()
    for number in range(8):
        fleet.submit(f"batch {number}")
    for _ in range(4):
        fleet.wait(1)
    assert (fleet.waiting, fleet.census.taking_turns) == ([], False)


def test_questions_about_one_document_wait_as_one_and_then_not_at_all():
    fleet = OneRank()
    fleet.thrash()
    questions = [f"question {number}" for number in range(8)]
    for name in questions:
        fleet.submit(name, tokens=text(SIZE, "document") + text(3000, name))
    fleet.wait(0.1)
    assert fleet.census.waiting_tokens < 2 * SIZE
    fleet.residents_run(until=lambda: set(questions) - set(fleet.waiting))
    assert set(questions).isdisjoint(fleet.waiting)
    later = RequestShape({"vllm": Prompt(text(SIZE, "document") + text(3000, questions[-1]))})
    assert isinstance(fleet.dispatcher.submit(later, lambda: fleet.replica.pool, fleet.now), Booking)
    assert later.home is None


def test_an_emptied_cache_is_not_taken_for_thrashing():
    fleet = OneRank()
    fleet.apply(AllBlocksCleared())
    fleet.round("abcde")
    assert not fleet.census.taking_turns


def test_a_place_in_the_line_is_not_kept_for_ever():
    fleet = OneRank()
    fleet.thrash()
    fleet.dispatcher.withdraw(fleet.submit("new"), fleet.now)
    [room] = fleet.dispatcher.gate.rooms.values()
    shape = RequestShape({"vllm": Prompt(text(SIZE + 16, "new"))})
    assert room.assess(shape, fleet.replica.pool, fleet.now + 3600).waiter.since == fleet.now + 3600


def test_a_claim_that_another_replica_never_acts_on_does_not_hold_up_ours():
    fleet = OneRank()
    fleet.thrash()
    fleet.replica.scheduler.waiting_list.by_replica["b"] = [
        Claim("virtual", 0, SIZE, 2.0, 9, fleet.now, True)
    ]
    fleet.submit("new")
    fleet.residents_run(until=lambda: "new" not in fleet.waiting, within_s=300)
    assert isinstance(fleet.results["new"], Booking)


@pytest.mark.parametrize("priority", [10**19, True])
def test_any_priority_can_be_told_to_the_other_replicas(priority):
    fleet = OneRank()
    fleet.thrash()
    fleet.submit("new", priority=priority)
    fleet.wait(0.1)
    claims = fleet.replica.scheduler.waiting_list.own["virtual"]
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(claims), type=list[Claim]) == claims


@pytest.mark.parametrize("size", [2, 40])
def test_a_waiter_whose_ranks_are_full_does_not_hold_up_those_that_have_room(size):
    fleet = OneRank()
    [room] = fleet.dispatcher.gate.rooms.values()
    empty = VirtualReplica("b", Scheduler("kv_aware", 5), False, VirtualFleet(unsplit=size), VirtualClock())
    working_sets = room.residency.working_sets | {rank: WorkingSet(rank) for rank in empty.ranks.values()}
    narrow = Waiter(SIZE, 2, fleet.now, 0, [fleet.rank])
    wide = [Waiter(SIZE, 2, fleet.now + 1, 0, working_sets) for _ in range(size)]
    plan = run_to_end(
        plan_rotation(working_sets, [narrow, *wide], Contention(1000, size + 1, 10, 5), fleet.now)
    )
    assert narrow not in plan.admitted
    assert len(set(plan.admitted.values()) - {fleet.rank}) > size * 3 // 4


def test_waiters_can_use_a_worker_that_has_just_come():
    fleet = OneRank()
    fleet.thrash()
    fleet.submit("new")
    joined = VirtualReplica("b", Scheduler("kv_aware", 5), False, VirtualFleet(unsplit=1), VirtualClock())
    [added] = joined.ranks.values()
    fleet.replica.pool = Catalog([fleet.rank.worker, added.worker]).pool("virtual")
    fleet.replica.scheduler.follow_fleet([fleet.rank.worker, added.worker])
    fleet.dispatcher.follow_fleet(fleet.now)
    fleet.wait(0.1)
    assert fleet.results["new"].prefill.rank is added


def test_an_eviction_counts_also_if_the_next_turn_already_waits_in_the_engine():
    fleet = OneRank()
    for name in "abcde":
        fleet.submit(name)
    fleet.wait(0.1)
    assert not fleet.census.taking_turns
    fleet.evict("a")
    fleet.wait(0.1)
    assert fleet.census.taking_turns


def test_conversations_do_not_keep_a_removed_rank_in_memory():
    fleet = OneRank()
    [residency] = fleet.dispatcher.scheduler.residencies.values()
    conversations = list(residency.working_sets[fleet.rank].contexts)
    assert [each.rank for each in conversations] == [fleet.rank] * 4
    fleet.dispatcher.scheduler.follow_fleet([])
    fleet.wait(1)
    assert [each.rank for each in conversations] == [None] * 4
