"""How long ago each part of a prompt was last asked for, on any rank.

The ages depend on the traffic alone. Hit rates that are worked out from them therefore stay the same when the
fleet is resized, which measured ones do not.
"""

from array import array
from bisect import bisect_left
from collections import OrderedDict

STEP_TOKENS = 128
"""Prompts are compared at about this interval."""
LONGEST_AGE_S = 2.0**12
_MAX_BRANCHES = 2**17
_MAX_KEYS = 2**22

Reuse = list[tuple[int, float]]
"""Ever longer prefixes of a prompt, each as its tokens and the seconds since it was last asked for."""


class ReuseAges:
    """A prefix tree, cut into branches that were each last used by one request and so have one age."""

    def __init__(self) -> None:
        self._branches: OrderedDict[int, tuple[array[int], float]] = OrderedDict()
        """By first key: the keys, and when they were used."""
        self._keys = 0

    def visit(self, block_keys: list[int], stride: int, now: float) -> Reuse:
        """The ages of the prompt's known prefixes. All of it then becomes one new branch."""
        skip = STEP_TOKENS // stride or 1
        if not (keys := array("Q", block_keys[skip - 1 :: skip])):
            return []
        branches, reuse, depth = self._branches, [], 0
        while depth < len(keys) and (branch := branches.pop(keys[depth], None)):
            known, used_at = branch
            shared = _shared(known, keys, depth)
            if shared < len(known):
                branches[known[shared]] = known[shared:], used_at
            depth += shared
            reuse.append((depth * skip * stride, now - used_at))
        branches[keys[0]] = keys, now
        self._keys += len(keys) - depth
        while len(branches) > _MAX_BRANCHES or self._keys > _MAX_KEYS:
            self._drop_oldest()
        return reuse

    def forget_before(self, cutoff: float, most: int) -> None:
        for _ in range(min(most, len(self._branches))):
            if next(iter(self._branches.values()))[1] >= cutoff:
                return
            self._drop_oldest()

    def _drop_oldest(self) -> None:
        self._keys -= len(self._branches.popitem(last=False)[1][0])


def _shared(known: "array[int]", keys: "array[int]", start: int) -> int:
    """How many of `known` are the keys from `start` on. A key stands for all before it, so we can bisect."""
    most = min(len(known), len(keys) - start)
    if known[most - 1] == keys[start + most - 1]:
        return most
    return bisect_left(range(most), True, 1, most - 1, key=lambda at: known[at] != keys[start + at])
