"""Logs failed requests, with a rate limit so that an outage cannot flood the log."""

import logging
import math
from collections import defaultdict
from dataclasses import dataclass

log = logging.getLogger(__name__)

_LINES_PER_PERIOD = 10
_PERIOD_S = 10.0


@dataclass
class _RateLimit:
    period_began_at: float = -math.inf
    lines_left: int = 0
    left_out: int = 0
    """Failures that were not logged since the last line."""


class FailureLog:
    """Each outcome has its own limit, so that a flood of one kind does not hide another."""

    def __init__(self) -> None:
        self._limits: defaultdict[str, _RateLimit] = defaultdict(_RateLimit)

    def add(self, outcome: str, facts: dict[str, object], now: float) -> None:
        limit = self._limits[outcome]
        if now >= limit.period_began_at + _PERIOD_S:
            limit.period_began_at, limit.lines_left = now, _LINES_PER_PERIOD
        if not limit.lines_left:
            limit.left_out += 1
            return
        log.warning("request failed", extra={"outcome": outcome, **facts, "left_out": limit.left_out})
        limit.lines_left -= 1
        limit.left_out = 0
