"""The latest routing decisions. They hold figures only, so that no prompt outlives its request."""

import time
from collections import deque
from dataclasses import dataclass

from kvrouter.router.scheduling.booking import Booking
from kvrouter.router.scheduling.candidates import Candidate

_KEPT = 50


@dataclass(slots=True)
class Choice:
    id: str
    rank: int
    cached_tokens: int
    cost: float
    terms: dict[str, float]
    """Empty if no other rank could have been chosen."""

    @classmethod
    def of(cls, chosen: Candidate) -> "Choice":
        return cls(chosen.rank.worker.id, chosen.rank.number, chosen.cached_tokens, chosen.cost, chosen.terms)


@dataclass(slots=True)
class PastDecision:
    time: float
    request_id: str
    route: str
    model: str
    attempt: int
    prompt_tokens: int
    queue_seconds: float
    prefill: Choice
    decode: Choice | None
    """None if one rank serves the request whole."""


class Decisions:
    def __init__(self) -> None:
        self.newest_first: deque[PastDecision] = deque(maxlen=_KEPT)

    def add(self, request_id: bytes, route: str, attempt: int, queue_s: float, booking: Booking) -> None:
        prefill = booking.prefill
        decision = PastDecision(
            time.time(),
            request_id.decode(),
            route,
            prefill.rank.worker.facts.base_model,
            attempt,
            prefill.prompt.length,
            queue_s,
            Choice.of(prefill),
            None if booking.is_whole else Choice.of(booking.decode),
        )
        self.newest_first.appendleft(decision)
