"""What the parts of one Redis store share: the connection, the key prefix and the problem counters."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from enum import StrEnum

from kvrouter.events.time_slicer import TimeSlicer
from kvrouter.state.reasons import StoreProblem
from kvrouter.state.redis.link import RedisLink, StoreError, StoreFullError
from kvrouter.state.redis.pressure import MemoryPressure
from kvrouter.state.redis.records import FORMAT
from kvrouter.state.registry import Registry
from kvrouter.state.store import RankId

log = logging.getLogger(__name__)

_REFUSAL_SHOWN_S = 2.0


class HintKind(StrEnum):
    """The values are part of the format."""

    REGISTRY_CHANGED = "registry"
    TRANSFER_NOTICE = "notice"
    LEASE_FREE = "lease_free"
    COPY_UNREADABLE = "unreadable"
    QUESTION = "question"
    ANSWER = "answer"
    READINGS = "readings"


Hint = tuple[str, RankId | None, str]
"""Asks the other replicas to act now: a HintKind, the rank, and a detail. Unknown kinds are ignored."""


def key_prefix(fleet: str) -> str:
    return f"kvrouter:v{FORMAT}:{fleet}:"


@dataclass
class StoreContext:
    link: RedisLink
    prefix: str
    replica: str
    registry: Registry
    slicer: TimeSlicer
    has_peers: Callable[[], bool]
    hint: Callable[[Hint], None]
    ranks: Collection[RankId]
    checkpointing: asyncio.Lock = field(default_factory=asyncio.Lock)
    """One rank at a time, so that each pauses briefly and Redis holds few second copies."""
    problems: Counter[StoreProblem] = field(default_factory=Counter)
    pressure: MemoryPressure = field(default_factory=MemoryPressure)
    _refusal: tuple[float, str] = (0.0, "")

    @property
    def bus_key(self) -> str:
        return f"{self.prefix}bookings"

    @property
    def registry_key(self) -> str:
        return f"{self.prefix}workers"

    @property
    def error(self) -> str | None:
        """Some of Redis is unreachable, or it has just refused a command for another reason than memory."""
        return self.link.error or self.refusal

    @property
    def refusal(self) -> str | None:
        until, refusal = self._refusal
        return refusal if time.monotonic() < until else None

    def failed(self, error: StoreError) -> None:
        if isinstance(error, StoreFullError):
            self.note_memory_shortage(StoreProblem.OUT_OF_MEMORY)
        elif self.link.error is None:
            self._refusal = time.monotonic() + _REFUSAL_SHOWN_S, str(error)
            self.report(StoreProblem.REFUSED_COMMAND, cause=str(error))

    def note_memory_shortage(self, problem: StoreProblem) -> None:
        now = time.monotonic()
        if self.pressure.note(problem, now):
            self.report(problem, cause=self.pressure.cause(now))

    def report(
        self,
        problem: StoreProblem,
        rank_id: RankId | None = None,
        generation: str | None = None,
        cause: str | None = None,
    ) -> None:
        self.problems[problem] += 1
        if self.problems[problem].bit_count() == 1:  # At powers of two, so as not to flood the log.
            facts = (rank_id._asdict() if rank_id else {}) | ({"cause": cause} if cause else {})
            log.warning(
                "a problem with Redis", extra={"problem": problem, "times": self.problems[problem], **facts}
            )
        if generation is not None:
            self.hint((HintKind.COPY_UNREADABLE, rank_id, generation))
