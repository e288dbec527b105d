"""The dispatcher's first step: every model's waiting room, and the counts of how requests leave them."""

from collections import Counter
from collections.abc import Iterator

from kvrouter.router.scheduling.candidates import ModelStats
from kvrouter.router.scheduling.census import Census, census_of
from kvrouter.router.scheduling.queue import HeldRequest
from kvrouter.router.scheduling.scheduler import Scheduler
from kvrouter.router.scheduling.waiting_room import Pass, WaitingRoom, WaitOutcome

MAX_WAITING = 4096
# A plan reads every rank's residents, so a large fleet plans less often.
_PLAN_INTERVAL_PER_RANK_S = 0.001
# A plan pauses until the next tick once it has read this many contexts, so that it never stalls the loop.
_READS_PER_TICK = 1500


class WorkingSetGate:
    def __init__(self, scheduler: Scheduler) -> None:
        self.rooms: dict[ModelStats, WaitingRoom] = {}
        self.outcomes: Counter[WaitOutcome] = Counter()
        self.waited_s = 0.0
        self._scheduler = scheduler
        self._next_plan_at = 0.0
        self._planning: Iterator[int] | None = None
        self._leaving: list[tuple[HeldRequest, WaitOutcome]] = []

    def holds(self, request: HeldRequest, stats: ModelStats, booked_by: float) -> bool:
        """Whether the request must wait for room. If not, its context is kept until it is `booked_by`."""
        if not ((room := self.rooms.get(stats)) and room.contention):
            return False
        verdict = room.assess(request.shape, request.pool, request.arrived_at)
        if (bill := request.shape.bill) and verdict.conversation:
            room.charge(bill, verdict.conversation, request.shape.prompt_tokens)
        if isinstance(verdict, Pass):
            request.shape.home = verdict.home
            if (conversation := verdict.conversation) and conversation.keep_s:
                conversation.protected_until = max(conversation.protected_until, booked_by)
            return False
        if sum([len(each.seats) for each in self.rooms.values()]) >= MAX_WAITING:
            self.outcomes[WaitOutcome.QUEUE_FULL] += 1
            return False
        room.seat(request, verdict)
        return True

    def advance(self, patience_s: float, now: float) -> list[tuple[HeldRequest, WaitOutcome]]:
        """The requests whose wait is over. None waits for longer than `patience_s`."""
        if self._planning is None and now < self._next_plan_at:
            return []
        self._planning, reads = self._planning or self._plan_all(patience_s, now), 0
        for read in self._planning:
            if (reads := reads + read) >= _READS_PER_TICK:
                break
        else:
            self._planning = None
        leaving, self._leaving = self._leaving, []
        for request, outcome in leaving:
            self._count(request, outcome, now)
        return leaving

    def withdraw(self, request: HeldRequest, now: float) -> None:
        for room in self.rooms.values():
            if room.seats.pop(request, None):
                self._count(request, WaitOutcome.CLIENT_LEFT, now)

    def census(self, now: float) -> list[Census]:
        return [census_of(room, now) for room in self.rooms.values()]

    def _plan_all(self, patience_s: float, now: float) -> Iterator[int]:
        scheduler = self._scheduler
        for stats in scheduler.residencies.keys() - self.rooms.keys():
            self.rooms[stats] = WaitingRoom(
                scheduler.residencies[stats], scheduler.waiting_list, scheduler.likely_holders
            )
        for stats, room in list(self.rooms.items()):
            yield from room.plan_again(patience_s, self._let_go, now)
            if stats not in scheduler.residencies and not room.seats:
                del self.rooms[stats]
        ranks = sum([len(each.residency.working_sets) for each in self.rooms.values()])
        self._next_plan_at = now + _PLAN_INTERVAL_PER_RANK_S * ranks

    def _let_go(self, request: HeldRequest, outcome: WaitOutcome) -> None:
        self._leaving.append((request, outcome))

    def _count(self, request: HeldRequest, outcome: WaitOutcome, now: float) -> None:
        self.outcomes[outcome] += 1
        self.waited_s += now - request.arrived_at
