"""Keeps a large fleet out of the garbage collector's full passes, which would stall every stream."""

import gc
from collections import deque

from kvrouter.router.workers.worker import Rank, Worker

_RANKS_PER_FREEZE = 64
_SHARE_LEFT_TO_THAW = 1 / 4
# For about this long, its last requests and what was learnt of it may still refer to a rank that has left.
_LINGERS_S = 120.0


class FleetFreezer:
    """Frozen objects are never found to be garbage. So once many ranks have left, one pass takes in all.

    That pass is slow, so it waits for a rollout to end, unless twice the fleet has left by then.
    """

    def __init__(self) -> None:
        self._ranks: set[Rank] = set()
        self._unfrozen: set[Rank] = set()
        self._has_frozen = False
        self._lingering: deque[tuple[float, int]] = deque()
        """When some ranks left, and how many."""
        self._gone = 0

    def follow_fleet(self, workers: list[Worker], now: float) -> None:
        before, self._ranks = self._ranks, {rank for worker in workers for rank in worker.ranks}
        self._unfrozen = (self._unfrozen & self._ranks) | (self._ranks - before)
        if self._has_frozen and (left := len(before - self._ranks)):
            self._lingering.append((now, left))
        if len(self._unfrozen) >= _RANKS_PER_FREEZE:
            gc.collect(1)
            self._freeze()

    def tick(self, now: float) -> None:
        while self._lingering and now >= self._lingering[0][0] + _LINGERS_S:
            self._gone += self._lingering.popleft()[1]
        share = 2 if self._lingering else _SHARE_LEFT_TO_THAW
        if self._gone >= max(_RANKS_PER_FREEZE, share * len(self._ranks)):
            self._gone = 0
            gc.unfreeze()
            gc.collect()
            self._freeze()

    def _freeze(self) -> None:
        gc.freeze()
        self._has_frozen, self._unfrozen = True, set()
