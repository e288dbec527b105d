"""Decides which replica's metrics count a rank's evictions: the one that writes their batch to Redis."""

import math
from collections import deque
from dataclasses import dataclass

from kvrouter.state.ages.tally import RankTallies, Tally

_MAX_RANGES = 32


@dataclass
class _BatchRange:
    """The evictions of the batches after `after`, up to `last`."""

    after: int
    last: int
    evictions: Tally


class EvictionExports:
    def __init__(self, tallies: RankTallies) -> None:
        tallies.is_shared = True
        self._tallies = tallies
        self._ranges: deque[_BatchRange] = deque()
        self._collected = self._written = -1

    def collect(self, last_seq: int | None) -> None:
        """Set aside the evictions up to this batch, until we know which replica wrote it."""
        after, self._collected = self._collected, -1 if last_seq is None else last_seq
        if (evictions := self._tallies.take_unassigned()) is None:
            return
        if len(self._ranges) < _MAX_RANGES:
            self._ranges.append(_BatchRange(after, self._collected, evictions))
        else:
            self._ranges[-1].last = self._collected
            self._ranges[-1].evictions.merge(evictions)

    def we_wrote(self, seq: int) -> None:
        self._written = seq
        self.claim(seq)

    def claim(self, up_to: float = math.inf) -> None:
        while self._ranges and self._ranges[0].last <= up_to:
            self._tallies.carried_over.merge(self._ranges.popleft().evictions)

    def found_stored(self, seq: int) -> None:
        """Another replica wrote up to `seq`. Drop ranges that overlap that, so that none counts twice."""
        self.claim(self._written)
        while seq != self._written and self._ranges and self._ranges[0].after < seq:
            self._ranges.popleft()

    def forget(self) -> None:
        """The rank was cleared, and its sequence numbers may start again."""
        self._ranges.clear()
        self._collected = self._written = -1
