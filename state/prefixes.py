"""Sets of block keys in which a key's ancestors are always present too."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Container


def known_depth(keys: list[int], known: Container[int], limit: int) -> int:
    """How many leading keys, at most `limit`, are known. Ancestors are, so a binary search will do."""
    if limit <= 0 or keys[0] not in known:
        return 0
    low, high = 1, limit
    while low < high:
        middle = (low + high + 1) >> 1
        if keys[middle - 1] in known:
            low = middle
        else:
            high = middle - 1
    return low


def held_depth(deepest_first: list[int], known: Container[int]) -> int:
    """The same search at C's speed, which pays when one reversed chain is tried against many ranks."""
    if not deepest_first or deepest_first[-1] not in known:
        return 0
    if deepest_first[0] in known:
        return len(deepest_first)
    return len(deepest_first) - bisect_left(deepest_first, True, key=known.__contains__)


class PrefixCounts(Counter[int]):
    """For each key, how many of the added chains pass through it. `update` adds a chain."""

    def discard(self, keys: list[int]) -> None:
        for key in keys:
            count = self.pop(key)
            if count > 1:
                self[key] = count - 1
