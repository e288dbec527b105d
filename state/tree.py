"""The prefixes that one rank holds, by our keys."""

from collections.abc import Iterator
from itertools import repeat
from operator import attrgetter
from typing import Any

from msgspec import Struct

from events.types import Tier
from state.keys import Prompt, stride_of
from state.prefixes import known_depth

# A node's copies in all tiers share one integer, 20 bits each.
_HOST_COPY = 1 << 20
_STORAGE_COPY = 1 << 40
_ONE_COPY = {Tier.DEVICE: 1, Tier.HOST: _HOST_COPY, Tier.STORAGE: _STORAGE_COPY}


class Match(Struct, gc=False):
    """Leading tokens of a prompt that a rank holds, by the best tier of each block."""

    device: int = 0
    host: int = 0
    storage: int = 0

    @property
    def tokens(self) -> int:
        return self.device + self.host + self.storage


class _Node(Struct, gc=False):
    # Hidden from the garbage collector, which would otherwise pause the router to walk millions of them.
    parent: int | None
    children: int
    copies: int


class PrefixTree:
    """A node stays while it has a copy or a child, so matching is a binary search.

    A node without a copy is either a hole, which ends a match, or assumed: never announced to us,
    but implied by an announced descendant.
    """

    def __init__(self) -> None:
        self._nodes: dict[int, _Node] = {}
        self.holes: set[int] = set()
        self.assumed: set[int] = set()
        self._lower_tier_copies = 0

    def __len__(self) -> int:
        return len(self._nodes)

    def __contains__(self, key: int) -> bool:
        return key in self._nodes

    def match(self, prompt: Prompt, block_size: int) -> Match:
        keys = prompt.keys(block_size)
        depth = known_depth(keys, self._nodes, prompt.hit_limit(block_size))
        if depth and self.holes:
            positions = prompt.positions(block_size)
            depth = min([depth, *(positions[hole] for hole in positions.keys() & self.holes)])
        stride = stride_of(block_size)
        if not (depth and self._lower_tier_copies):
            return Match(depth * stride)
        nodes = self._nodes
        lower = [copies for key in keys[:depth] if (copies := nodes[key].copies) and not copies % _HOST_COPY]
        host = sum(1 for copies in lower if copies % _STORAGE_COPY)
        return Match((depth - len(lower)) * stride, host * stride, (len(lower) - host) * stride)

    def is_announced(self, key: int) -> bool:
        node = self._nodes.get(key)
        return node is not None and node.copies > 0

    def is_on_device(self, key: int) -> bool:
        node = self._nodes.get(key)
        return node is not None and (node.copies % _HOST_COPY > 0 or key in self.assumed)

    def ending_at(self, key: int, count: int) -> list[int]:
        """The key and its nearest ancestors, `count` in all if there are so many, deepest first."""
        keys = [key]
        while len(keys) < count and (parent := self._nodes[keys[-1]].parent) is not None:
            keys.append(parent)
        return keys

    def grow(self, parent: int | None, keys: list[int], tier: Tier) -> None:
        """Add a copy of each key of a chain that continues `parent`, which must be in the tree."""
        nodes, one = self._nodes, _ONE_COPY[tier]
        above = None if parent is None else nodes[parent]
        for key in keys:
            node = nodes.get(key)
            if node is None:
                node = nodes[key] = _Node(parent, 0, one)
                if above is not None:
                    above.children += 1
            else:
                self._add_copy(key, node, one)
            parent, above = key, node
        if tier is not Tier.DEVICE:
            self._lower_tier_copies += len(keys)

    def copy(self, keys: list[int], tier: Tier) -> None:
        """Add a copy of keys that are already in the tree."""
        for key in keys:
            self._add_copy(key, self._nodes[key], _ONE_COPY[tier])
        if tier is not Tier.DEVICE:
            self._lower_tier_copies += len(keys)

    def _add_copy(self, key: int, node: _Node, one: int) -> None:
        if not node.copies:
            self.holes.discard(key)
            self.assumed.discard(key)
        node.copies += one

    def assume(self, keys: list[int]) -> None:
        """Credit a chain from the root to the device. The caller then grows a child from its end."""
        parent = None
        for key in keys:
            node = self._nodes.get(key)
            if node is None:
                node = self._nodes[key] = _Node(parent, 0, 0)
                if parent is not None:
                    self._nodes[parent].children += 1
            if not node.copies:
                self.holes.discard(key)
                self.assumed.add(key)
            parent = key

    def doubt(self, key: int | None = None) -> None:
        """Stop crediting one assumed key, or all of them."""
        doubted = self.assumed if key is None else self.assumed & {key}
        self.holes |= doubted
        self.assumed = self.assumed - doubted

    def release(self, keys: list[int], tier: Tier) -> None:
        """Take one copy from each key."""
        nodes, one = self._nodes, _ONE_COPY[tier]
        for key in keys:
            node = nodes[key]
            node.copies -= one
            if node.copies:
                continue
            if node.children:
                self.holes.add(key)
                continue
            del nodes[key]
            while node.parent is not None:
                key = node.parent
                node = nodes[key]
                node.children -= 1
                if node.copies or node.children:
                    break
                del nodes[key]
                self.holes.discard(key)
                self.assumed.discard(key)
        if tier is not Tier.DEVICE:
            self._lower_tier_copies -= len(keys)

    # For checkpoints, which hold nodes in any order

    def parents_of(self, keys: list[int]) -> list[int | None]:
        return list(map(attrgetter("parent"), map(self._nodes.__getitem__, keys)))

    def plant(self, keys: list[int], branches: dict[int, int | None], tier: Tier | None) -> list[int | None]:
        """Add nodes, each with a copy if there is a tier. A key's parent is the one before, or in `branches`.

        Returns the parents that `count_children` must be given once every node is in.
        """
        nodes, one = self._nodes, _ONE_COPY[tier] if tier else 0
        if one > 1:
            self._lower_tier_copies += len(keys)
        parents: list[int | None] = [None, *keys[:-1]]
        children = [1] * len(keys)
        for position, parent in branches.items():
            parents[position], children[position - 1] = parent, 0
        if keys and len(set(keys)) == len(keys) and nodes.keys().isdisjoint(keys):
            children[-1] = 0
            nodes.update(zip(keys, map(_Node, parents, children, repeat(one)), strict=True))
            return list(branches.values())
        uncounted = []
        for key, parent in zip(keys, parents, strict=False):
            if key not in nodes:
                nodes[key] = _Node(parent, 0, 0)
                uncounted.append(parent)
            nodes[key].copies += one
        return uncounted

    def count_children(self, parents: list[int | None]) -> None:
        for parent in parents:
            if parent is not None:
                self._nodes[parent].children += 1

    def find_holes(self, keys: list[int]) -> None:
        self.holes.update(key for key in keys if not self._nodes[key].copies and key not in self.assumed)

    def dismantle(self, step: int) -> Iterator[None]:
        return drain(self._nodes, step)


def drain(table: dict[int, Any], step: int) -> Iterator[None]:
    """Empty a table, pausing every `step` entries."""
    while table:
        for _ in range(min(step, len(table))):
            table.popitem()
        yield
