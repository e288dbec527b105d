"""The waiting room, over ranks whose caches and replies the test drives."""

import math
from itertools import count, pairwise

import pytest

from kvrouter.events.types import BlockRemoved, BlockStored, Tier
from kvrouter.router.errors import ApiError
from kvrouter.router.scheduling import gate
from kvrouter.router.scheduling.booking import Booking, RequestShape
from kvrouter.router.scheduling.conversations.due_times import Contention, Waiter, set_due_times
from kvrouter.router.scheduling.conversations.working_set import capacity_of
from kvrouter.router.scheduling.queue import HeldRequest
from kvrouter.router.scheduling.scheduler import Scheduler
from kvrouter.router.virtual.clock import VirtualClock
from kvrouter.router.virtual.fleet import VirtualFleet
from kvrouter.router.virtual.replica import VirtualReplica
from kvrouter.state.index.keys import Prompt
from tests.router.scheduling.conversations.test_recognition import text

BLOCK = 512
SIZE = 60 * BLOCK


class OneRank:
    """Its cache holds four conversations, and each of them has had a few turns."""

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

    def wait(self, seconds):
        self.now += seconds
        self.dispatcher.tick(self.now)
        self.dispatcher.advance(self.now)

    def submit(self, name, length=None, **options):
        length = length or self._lengths.get(name, SIZE) + 16
        self._lengths[name] = length
        shape = RequestShape(
            {"vllm": Prompt(text(2 * SIZE, name)[: 4 * length])}, is_streamed=False, **options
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

    def thrash(self):
        """A fifth conversation evicts the first, which then comes back."""
        self.turn("e")
        self.apply(BlockRemoved(self._stored.pop("a")))
        self.round("abcde")

    def residents_run(self, until):
        while not until():
            assert self.now < 100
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
    forecast = fleet.dispatcher.forecast(
        RequestShape({"vllm": Prompt(text(SIZE, "new"))}), fleet.replica.pool, fleet.now
    )
    assert (forecast.action, forecast.wait_reason, forecast.conversation) == ("hold", "no_room", None)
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


def test_a_lower_tier_counts_as_cache():
    fleet = OneRank()
    fleet.apply(BlockStored(list(range(1000, 1600)), None, text(600 * BLOCK, "x"), BLOCK, Tier.HOST))
    assert capacity_of(fleet.rank) == 600 * BLOCK


@pytest.mark.parametrize(
    ("waiters", "thrashing_s", "target_s", "wait_s"),
    [(2, 100, 5, 50), (40, 250, 5, 295), (40, 250, 60, 295), (8, 50, 2, 118), (60, 600, 5, 1200)],
)
def test_the_wait_grows_with_the_line_up_to_its_limit(waiters, thrashing_s, target_s, wait_s):
    line = [Waiter(80_000, 10, since=0, priority=0, ranks=()) for _ in range(waiters)]
    assert set_due_times(line, Contention(16_000, 4, thrashing_s, target_s)) == pytest.approx(wait_s)
    assert max(each.due_at for each in line) <= wait_s
    gaps = [later.due_at - earlier.due_at for earlier, later in pairwise(line)]
    assert min(gaps, default=math.inf) > 10 / 4
