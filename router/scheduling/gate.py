"""The dispatcher's first step: every model's waiting room, and how requests leave them."""

from collections import Counter

from kvrouter.router.scheduling.conversations.residency import Residency
from kvrouter.router.scheduling.queue import HeldRequest
from kvrouter.router.scheduling.scheduler import Scheduler
from kvrouter.router.scheduling.waiting_room import WaitingRoom, WaitOutcome

MAX_WAITING = 4096
# A plan reads every rank's residents, so a large fleet plans less often.
_PLAN_INTERVAL_PER_RANK_S = 0.001


class WorkingSetGate:
    def __init__(self, scheduler: Scheduler) -> None:
        self.rooms: dict[Residency, WaitingRoom] = {}
        self.outcomes: Counter[WaitOutcome] = Counter()
        self.waited_s = 0.0
        self._scheduler = scheduler
        self._next_plan_at = 0.0

    @property
    def is_full(self) -> bool:
        return sum([len(room.seats) for room in self.rooms.values()]) >= MAX_WAITING

    def advance(self, patience_s: float, now: float) -> list[tuple[HeldRequest, WaitOutcome]]:
        """The requests whose wait is over. None waits for longer than `patience_s`."""
        if now < self._next_plan_at:
            return []
        scheduler, leaving = self._scheduler, []
        current = set(scheduler.residencies.values())
        for residency in current - self.rooms.keys():
            self.rooms[residency] = WaitingRoom(residency, scheduler.waiting_list)
        for residency, room in list(self.rooms.items()):
            leaving += room.advance(scheduler.ttft_target_s, patience_s, now)
            if residency not in current and not room.seats:
                room.publish()
                del self.rooms[residency]
        ranks = sum([len(each.working_sets) for each in self.rooms])
        self._next_plan_at = now + _PLAN_INTERVAL_PER_RANK_S * ranks
        for request, outcome in leaving:
            self._count(request, outcome, now)
        return leaving

    def publish(self) -> None:
        for room in self.rooms.values():
            room.publish()

    def withdraw(self, request: HeldRequest, now: float) -> None:
        for room in self.rooms.values():
            if (seat := room.seats.pop(request, None)) and not seat.waiter.rank:
                self._count(request, WaitOutcome.CLIENT_LEFT, now)

    def _count(self, request: HeldRequest, outcome: WaitOutcome, now: float) -> None:
        self.outcomes[outcome] += 1
        self.waited_s += now - request.arrived_at
