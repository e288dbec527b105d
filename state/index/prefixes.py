"""Sets of block keys in which a key's ancestors are always present too."""

from collections import Counter
from collections.abc import Container
from dataclasses import dataclass


def known_depth(keys: list[int], known: Container[int], limit: int, guess: int = 0) -> int:
    """How many leading keys, at most `limit`, are known. A known key's ancestors are known, so it bisects.

    If `guess`, which may not exceed `limit`, is the answer, that takes two lookups.
    """
    if guess and keys[guess - 1] not in known:
        low, high = 0, guess - 1
    elif guess < limit and keys[guess] in known:
        low, high = guess + 1, limit
    else:
        return guess
    while low < high:
        middle = (low + high) >> 1
        if keys[middle] in known:
            low = middle + 1
        else:
            high = middle
    return low


@dataclass(slots=True)
class Search:
    """What matching one prompt needs, kept from one rank to the next."""

    keys: list[int]
    limit: int
    stride: int
    last_depth: int = 0
    """The previous rank's result. Most ranks hold the same: nothing, or the system prompt."""


class PrefixCounts(Counter[int]):
    """For each key, how many of the added chains pass through it. `update` adds a chain."""

    def discard(self, keys: list[int]) -> None:
        for key in keys:
            count = self.pop(key)
            if count > 1:
                self[key] = count - 1
