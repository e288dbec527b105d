"""Sets of block keys in which a key's ancestors are always present too."""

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


class PrefixCounts(Counter[int]):
    """For each key, how many of the added chains pass through it. `update` adds a chain."""

    def discard(self, keys: list[int]) -> None:
        for key in keys:
            count = self.pop(key)
            if count > 1:
                self[key] = count - 1
