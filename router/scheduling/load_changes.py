"""Which ranks' loads have changed, for those that keep a large fleet's ranks in some order."""

from collections.abc import Container, Iterable
from functools import partial

from kvrouter.router.workers.worker import Rank

SMALL_FLEET = 16
"""Up to this many ranks, it is as quick to look at every one."""


class LoadChanges:
    """Readers keep their own place, so one that is no longer used costs nothing."""

    def __init__(self) -> None:
        self.count = 0
        self._latest: dict[Rank, int] = {}
        """The number of each rank's last change, in ascending order."""

    def follow(self, ranks: Iterable[Rank]) -> None:
        for rank in ranks:
            if rank not in self._latest:
                rank.state.load.backlog.on_change = partial(self._note, rank)
                self._note(rank)

    def keep_only(self, ranks: Container[Rank]) -> None:
        for rank in [each for each in self._latest if each not in ranks]:
            del self._latest[rank]
            rank.state.load.backlog.on_change = None

    def since(self, count: int) -> list[Rank]:
        """The ranks that have changed since `self.count` had this value."""
        changed = []
        for rank, number in reversed(self._latest.items()):
            if number <= count:
                break
            changed.append(rank)
        return changed

    def _note(self, rank: Rank) -> None:
        self.count += 1
        self._latest.pop(rank, None)
        self._latest[rank] = self.count
