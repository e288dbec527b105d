"""Keeps a large fleet out of the garbage collector's full passes, which would stall every stream."""

import gc

from kvrouter.router.workers.worker import Rank, Worker

_RANKS_PER_FREEZE = 64
_SHARE_LEFT_TO_THAW = 1 / 4


class FleetFreezer:
    """Frozen objects are never found to be garbage. So once many ranks have left, one pass takes in all."""

    def __init__(self) -> None:
        self._frozen: set[Rank] = set()
        """Those that are still in the fleet."""
        self._left = 0

    def follow_fleet(self, workers: list[Worker]) -> None:
        ranks = {rank for worker in workers for rank in worker.ranks}
        self._left += len(self._frozen - ranks)
        self._frozen &= ranks
        if self._left >= max(_RANKS_PER_FREEZE, _SHARE_LEFT_TO_THAW * len(ranks)):
            gc.unfreeze()
            gc.collect()
            self._left = 0
        elif len(ranks) - len(self._frozen) >= _RANKS_PER_FREEZE:
            gc.collect(1)
        else:
            return
        gc.freeze()
        self._frozen = ranks
