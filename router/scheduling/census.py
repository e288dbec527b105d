"""Counts a model's resident and waiting conversations, for the admin API and the metrics."""

from collections import Counter
from dataclasses import dataclass

from kvrouter.router.scheduling.waiting_room import WaitingRoom, WaitReason


@dataclass
class Census:
    """The field names are part of the admin API."""

    model: str
    taking_turns: bool
    resident: int
    waiting: int
    """On all replicas."""
    waiting_here: dict[WaitReason, int]
    working_set_tokens: int
    waiting_tokens: int
    capacity_tokens: int
    longest_wait_seconds: float
    expected_wait_seconds: float


def census_of(room: WaitingRoom, now: float) -> Census:
    residency = room.residency
    in_use = residency.homes.usual + (residency.homes.spare if room.contention else [])
    working_sets = [residency.working_sets[rank] for rank in in_use]
    reasons = Counter(seat.reason for seat in room.seats.values())
    return Census(
        model=residency.model,
        taking_turns=room.contention is not None,
        resident=sum([len(each.residents(now)) for each in working_sets]),
        waiting=len(room.waiters),
        waiting_here={reason: reasons[reason] for reason in WaitReason},
        working_set_tokens=sum([each.tokens for each in working_sets]),
        waiting_tokens=sum([each.tokens for each in room.waiters]),
        capacity_tokens=sum([each.capacity for each in working_sets]),
        longest_wait_seconds=max([now - each.since for each in room.waiters], default=0.0),
        expected_wait_seconds=room.plan.wait_s,
    )
