"""What the parts of one Redis store have in common."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from events.pacing import Pacer
from state.redis.link import Link, StoreError
from state.registry import Registry
from state.store import RankId

log = logging.getLogger(__name__)

_REFUSAL_SHOWN_S = 2.0

Hint = tuple[str, RankId | None, str]
"""A reason for the other replicas to look at Redis now: what happened, to which rank, and a detail."""


@dataclass
class Shared:
    link: Link
    prefix: str
    replica: str
    registry: Registry
    pacer: Pacer
    has_peers: Callable[[], bool]
    hint: Callable[[Hint], None]
    checkpointing: asyncio.Lock = field(default_factory=asyncio.Lock)
    """One rank at a time, so that each pauses briefly and Redis holds few second copies."""
    problems: Counter[str] = field(default_factory=Counter)
    _refusal: tuple[float, str] = (0.0, "")

    @property
    def error(self) -> str | None:
        """Redis is unreachable, or has just refused a command, as when it is out of memory."""
        until, refusal = self._refusal
        return self.link.error or (refusal if time.monotonic() < until else None)

    def failed(self, error: StoreError) -> None:
        if self.link.error is None:
            self._refusal = time.monotonic() + _REFUSAL_SHOWN_S, str(error)
            self.report("refused_command")

    def report(self, problem: str, rank_id: RankId | None = None, generation: str | None = None) -> None:
        self.problems[problem] += 1
        if self.problems[problem].bit_count() == 1:  # Ever more rarely, so that this cannot flood the log.
            where = rank_id._asdict() if rank_id else {}
            log.warning(
                "a problem with Redis", extra={"problem": problem, "times": self.problems[problem], **where}
            )
        if generation is not None:
            self.hint(("unreadable", rank_id, generation))
