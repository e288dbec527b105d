"""The prefixes that one rank holds, by our keys."""

from collections.abc import Callable, Iterator
from itertools import islice, repeat
from operator import contains, getitem, or_

from msgspec import Struct

from kvrouter.events.types import DEVICE, Tier
from kvrouter.state.index.keys import Prompt
from kvrouter.state.index.prefixes import known_depth
from kvrouter.state.index.tables import (
    Table,
    add_if_all_new,
    dicts_for,
    drain,
    in_steps,
    is_too_large,
    prefetch,
    split,
)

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


def _link(parent: int | None, copies: int) -> _Node | int:
    """A node with one child, in its compact form if it has one."""
    return parent if copies == 1 and parent is not None else _Node(parent, 1, copies)


def _chain_of_nodes(parent: int | None, keys: list[int], copies: int) -> list[_Node | int]:
    if len(keys) == 1:
        return [_Node(parent, 0, copies)]
    inner = keys[:-2] if copies == 1 else map(_link, keys[:-2], repeat(copies))
    return [_link(parent, copies), *inner, _Node(keys[-2], 0, copies)]


class PrefixTree:
    """A node stays while it has a copy or a child, so matching is a binary search.

    A node without a copy is either a hole, which ends a match, or assumed: never announced to us,
    but implied by an announced descendant.

    Most nodes are plain links of a chain, with a parent, one child and one copy, on the device. Such a
    link is held as its parent's key alone, until `_node` is asked for it.
    """

    def __init__(self) -> None:
        self._nodes: Table[_Node | int] = {}
        self.holes: set[int] = set()
        self.assumed: set[int] = set()
        self.second_copies = 0
        """Copies of a key in a tier that has another, as where chunks overlap or two hashes have one key."""
        self.lower_tier_copies = 0
        self.on_change: Callable[[list[int]], None] | None = None
        """Is given the keys that may have come, gone or changed tier."""

    def __len__(self) -> int:
        return len(self._nodes)

    def __contains__(self, key: object) -> bool:
        return key in self._nodes

    def has(self, keys: list[int]) -> Iterator[bool]:
        return map(contains, dicts_for(self._nodes, keys), keys)

    def are_only_below(self, tier: Tier, keys: list[int]) -> list[bool]:
        """Whether each key has a copy, and only in slower tiers than this."""
        next_tier = _ONE_COPY[tier] * _HOST_COPY
        return [copies > 0 == copies % next_tier for copies in map(self._copies, keys)]

    def in_steps(self, step: int) -> Iterator[list[int]]:
        return in_steps(self._nodes, step)

    def match(self, prompt: Prompt, block_size: int, window: int | None = None) -> Match:
        search = prompt.search(block_size)
        depth = search.last_depth = known_depth(search.keys, self._nodes, search.limit, search.last_depth)
        if depth and window:
            depth = self._last_whole_window(search.keys[:depth], max(1, -(-(window - 1) // block_size)))
        elif depth and self.holes:
            positions = prompt.positions(block_size)
            depth = min([depth, *(positions[hole] for hole in positions.keys() & self.holes)])
        stride = search.stride
        if not (depth and self.lower_tier_copies):
            return Match(depth * stride)
        nodes = map(getitem, dicts_for(self._nodes, search.keys), search.keys[:depth])
        lower = [
            copies
            for node in nodes
            if type(node) is _Node and (copies := node.copies) and not copies % _HOST_COPY
        ]
        host = sum(1 for copies in lower if copies % _STORAGE_COPY)
        return Match((depth - len(lower)) * stride, host * stride, (len(lower) - host) * stride)

    def _last_whole_window(self, keys: list[int], blocks: int) -> int:
        """The longest hit under a sliding window, where only the last `blocks` blocks must be cached."""
        gaps = bytes(map(or_, map(self.holes.__contains__, keys), map(self.assumed.__contains__, keys)))
        if blocks <= len(keys) and (start := gaps.rfind(bytes(blocks))) >= 0:
            return start + blocks
        return len(gaps) - len(gaps.lstrip(b"\0"))

    def _node(self, key: int) -> _Node:
        node = self._nodes[key]
        if isinstance(node, int):
            node = self._nodes[key] = _Node(node, 1, 1)
        return node

    def _copies(self, key: int) -> int:
        node = self._nodes.get(key)
        return 0 if node is None else 1 if isinstance(node, int) else node.copies

    def is_announced(self, key: int) -> bool:
        return self._copies(key) > 0

    def is_on_device(self, key: int) -> bool:
        return self._copies(key) % _HOST_COPY > 0 or key in self.assumed

    def copies_in(self, key: int, tier: Tier) -> int:
        return self._copies(key) // _ONE_COPY[tier] % _HOST_COPY

    def tiers_holding(self, key: int) -> tuple[bool, bool, bool]:
        copies = self._copies(key)
        return copies % _HOST_COPY > 0, copies % _STORAGE_COPY >= _HOST_COPY, copies >= _STORAGE_COPY

    def lineage(self, key: int) -> Iterator[int]:
        """The key and its ancestors, deepest first."""
        nodes = self._nodes
        ancestor: int | None = key
        while ancestor is not None:
            yield ancestor
            node = nodes[ancestor]
            ancestor = node if isinstance(node, int) else node.parent

    def ending_at(self, key: int, count: int) -> list[int]:
        """The key and its nearest ancestors, up to `count` in all, deepest first."""
        return [key] if count <= 1 else list(islice(self.lineage(key), count))

    def grow(self, parent: int | None, keys: list[int], tier: Tier) -> None:
        """Add a copy of each key of a chain that continues `parent`, which must be in the tree."""
        if not keys:
            return
        nodes, one = self._nodes, _ONE_COPY[tier]
        if keys[0] in nodes or not add_if_all_new(nodes, keys, _chain_of_nodes(parent, keys, one)):
            for key in keys:
                self._add_bare(key, parent)
                parent = key
            self.copy(keys, tier)
            return
        if parent is not None:
            self._gain_child(parent)
        if tier is not DEVICE:
            self.lower_tier_copies += len(keys)
        if self.on_change:
            self.on_change(keys)

    def extend(self, parents: list[int], keys: list[int]) -> None:
        """`grow` each parent by one device block. It is quicker where the parent is a plain chain's end."""
        nodes = self._nodes
        for parent, key in zip(parents, keys, strict=True):
            end = nodes[parent]
            if isinstance(end, int) or end.children or end.copies != 1 or end.parent is None or key in nodes:
                self.grow(parent, [key], DEVICE)
            else:
                nodes[parent], nodes[key], end.parent = end.parent, end, parent
        if self.on_change:
            self.on_change(keys)

    @property
    def needs_room(self) -> bool:
        return is_too_large(self._nodes)

    def make_room(self, step: int) -> Iterator[None]:
        if self.needs_room:
            self._nodes = yield from split(self._nodes, step)

    def _add_bare(self, key: int, parent: int | None) -> None:
        if key not in self._nodes:
            self._nodes[key] = _Node(parent, 0, 0)
            if parent is not None:
                self._gain_child(parent)

    def _gain_child(self, key: int) -> None:
        node = self._node(key)
        node.children += 1
        if node.children == 1:
            self._nodes[key] = _link(node.parent, node.copies)

    def copy(self, keys: list[int], tier: Tier) -> None:
        """Add a copy of keys that are already in the tree."""
        one = _ONE_COPY[tier]
        for key in keys:
            node = self._node(key)
            if not node.copies:
                self.holes.discard(key)
                self.assumed.discard(key)
            elif node.copies // one % _HOST_COPY:
                self.second_copies += 1
            node.copies += one
        if tier is not DEVICE:
            self.lower_tier_copies += len(keys)
        if self.on_change:
            self.on_change(keys)

    def assume(self, keys: list[int]) -> None:
        """Assume that a chain from the root is on the device. The caller then adds a child to its end."""
        parent = None
        for key in keys:
            self._add_bare(key, parent)
            if not self._copies(key):
                self.holes.discard(key)
                self.assumed.add(key)
            parent = key
        if self.on_change:
            self.on_change(keys)

    def unassume(self, key: int | None = None) -> None:
        """Turn one assumed key, or all of them, into holes."""
        doubted = self.assumed if key is None else self.assumed & {key}
        self.holes |= doubted
        self.assumed = self.assumed - doubted

    def release(self, keys: list[int], tier: Tier) -> None:
        """Take one copy from each key. It is quickest deepest first, which is how engines evict."""
        nodes, one = self._nodes, _ONE_COPY[tier]
        stale_parent: int | None = None  # A parent whose child count is still one too high.
        prefetch(nodes, keys)
        for key, part in zip(keys, dicts_for(nodes, keys), strict=False):
            if key == stale_parent:
                if type(link := part.pop(key)) is int:
                    stale_parent = link
                    continue
                part[key] = link
            if stale_parent is not None:
                self._lose_child(stale_parent)
                stale_parent = None
            node = self._node(key)
            node.copies -= one
            if node.copies:
                if node.copies // one % _HOST_COPY:
                    self.second_copies -= 1
                continue
            if node.children:
                self.holes.add(key)
            else:
                del nodes[key]
                stale_parent = node.parent
        self._lose_child(stale_parent)
        if tier is not DEVICE:
            self.lower_tier_copies -= len(keys)
        if self.on_change:
            self.on_change(keys)

    def _lose_child(self, key: int | None) -> None:
        while key is not None:
            node = self._node(key)
            node.children -= 1
            if node.copies or node.children:
                return
            del self._nodes[key]
            self.holes.discard(key)
            self.assumed.discard(key)
            if self.on_change:
                self.on_change([key])
            key = node.parent

    # For checkpoints, which hold nodes in any order

    def parents_of(self, keys: list[int]) -> list[int | None]:
        return [
            node if isinstance(node, int) else node.parent
            for node in map(getitem, dicts_for(self._nodes, keys), keys)
        ]

    def insert_nodes(
        self, keys: list[int], branches: dict[int, int | None], tier: Tier | None
    ) -> list[int | None]:
        """Add nodes, each with a copy if there is a tier. A key's parent is the one before, or in `branches`.

        Returns the parents that `count_children` must be given once every node is in.
        """
        nodes, one = self._nodes, _ONE_COPY[tier] if tier else 0
        if one > 1:
            self.lower_tier_copies += len(keys)
        parents: list[int | None] = [None, *keys[:-1]]
        for position, parent in branches.items():
            parents[position] = parent
        if keys and add_if_all_new(nodes, keys, list(map(_link, parents, repeat(one)))):
            for position in [0, *branches]:
                self._node(keys[position - 1]).children = 0
            return list(branches.values())
        uncounted = []
        for key, parent in zip(keys, parents, strict=False):
            if key not in nodes:
                nodes[key] = _Node(parent, 0, 0)
                uncounted.append(parent)
            elif tier and self.copies_in(key, tier):
                self.second_copies += 1
            self._node(key).copies += one
        return uncounted

    def count_children(self, parents: list[int | None]) -> None:
        for parent in parents:
            if parent is not None:
                self._gain_child(parent)

    def find_holes(self, keys: list[int]) -> None:
        self.holes.update(key for key in keys if not self._node(key).copies and key not in self.assumed)

    def free(self, step: int) -> Iterator[None]:
        return drain(self._nodes, step)
