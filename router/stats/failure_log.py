"""Logs failed requests, at a rate that an outage cannot raise."""

import logging
import math
from collections import defaultdict
from dataclasses import dataclass

log = logging.getLogger(__name__)

_LINES = 10
_PERIOD_S = 10.0


@dataclass
class _Allowance:
    renewed_at: float = -math.inf
    lines: int = 0
    left_out: int = 0


class FailureLog:
    """Each outcome has its own allowance, so that a flood of one kind does not hide another."""

    def __init__(self) -> None:
        self._allowances: defaultdict[str, _Allowance] = defaultdict(_Allowance)

    def add(self, outcome: str, facts: dict[str, object], now: float) -> None:
        allowance = self._allowances[outcome]
        if now >= allowance.renewed_at + _PERIOD_S:
            allowance.renewed_at, allowance.lines = now, _LINES
        if not allowance.lines:
            allowance.left_out += 1
            return
        log.warning("request failed", extra={"outcome": outcome, **facts, "left_out": allowance.left_out})
        allowance.lines -= 1
        allowance.left_out = 0
