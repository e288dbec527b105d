"""A list of ranks that stays quick to search in a large fleet."""

from collections.abc import Container
from functools import cached_property
from itertools import filterfalse

from kvrouter.router.workers.worker import Rank


class RankList(list[Rank]):
    """It must not change once it has been searched."""

    @cached_property
    def _members(self) -> frozenset[Rank]:
        return frozenset(self)

    def __contains__(self, rank: object) -> bool:
        return rank in self._members

    def without(self, gone: Container[Rank]) -> "RankList":
        """The same list if none of its ranks has gone, so that what is cached for it stays in use."""
        left = RankList(filterfalse(gone.__contains__, self))
        return self if len(left) == len(self) else left
