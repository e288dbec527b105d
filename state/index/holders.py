"""Which ranks of a large fleet hold a prefix, without asking each one. A set of ranks is a bit mask.

Only some blocks are listed: the landmarks, whose keys are below a bound. Keys are hashes, so these lie about
`LANDMARK_TOKENS` apart, and are the same blocks on every rank. A lead that has no landmark in it is missed.
"""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from heapq import heappop, heappush
from itertools import repeat

from kvrouter.events.types import Tier
from kvrouter.state.index.chains import Chains, ChainSegment
from kvrouter.state.index.changes import STEP_BLOCKS
from kvrouter.state.index.keys import KEY_BITS
from kvrouter.state.index.prefixes import Search
from kvrouter.state.index.provisional import ProvisionalEntry, SentRecord
from kvrouter.state.index.rank_index import RankIndex
from kvrouter.state.index.tree import PrefixTree

LANDMARK_TOKENS = 64
_FURTHEST_LANDMARK = 256
_PARTS = 251


def _landmark_bound(stride: int) -> int:
    return (1 << KEY_BITS) // max(1, LANDMARK_TOKENS // stride)


class _Masks:
    """A set of ranks for each landmark. It is many dicts, so that none takes long to resize."""

    def __init__(self) -> None:
        self._parts: list[dict[int, int]] = [{} for _ in range(_PARTS)]

    def __len__(self) -> int:
        return sum(map(len, self._parts))

    def get(self, key: int) -> int:
        return self._parts[key % _PARTS].get(key, 0)

    def update(self, bit: int, keys: list[int], are_members: Iterable[bool]) -> None:
        parts = self._parts
        for key, is_member in zip(keys, are_members, strict=False):
            part = parts[key % _PARTS]
            if is_member:
                if (mask := part.setdefault(key, bit)) is not bit:
                    part[key] = mask | bit
            elif (mask := part.pop(key, bit)) != bit:
                part[key] = mask & ~bit


class Holders:
    def __init__(self) -> None:
        self.announced = _Masks()
        self.recorded = _Masks()
        """For ranks without events."""
        self.below = {Tier.DEVICE: _Masks(), Tier.HOST: _Masks()}
        """Of the `announced` ranks, those that have the block only in a lower tier than this."""
        self.provisional = Chains()
        self.incomplete: Counter[_Listing] = Counter()
        """The ranks that must be asked, with how many sweeps over their blocks are unfinished."""
        self.sweeps: deque[Iterator[None]] = deque()
        self.free_bits: list[int] = []
        self._bits_used = 0
        self._listings: dict[RankIndex, _Listing] = {}

    def add(self, index: RankIndex) -> int:
        """Returns the rank's bit. The blocks that it has already are listed by `catch_up`."""
        if index not in self._listings:
            if not self.free_bits:
                self.free_bits.append(1 << self._bits_used)
                self._bits_used += 1
            self._listings[index] = _Listing(self, index, heappop(self.free_bits))
        listing = self._listings[index]
        listing.set_listed(True)
        return listing.bit

    def remove(self, index: RankIndex) -> None:
        self._listings[index].set_listed(False)

    def swept(self, listing: "_Listing") -> None:
        self.incomplete[listing] -= 1
        if not self.incomplete[listing]:
            del self.incomplete[listing]
            if not listing.is_listed:  # Only now is its bit clear everywhere, and fit for another rank.
                listing.index.watch(None)
                del self._listings[listing.index]
                heappush(self.free_bits, listing.bit)

    def catch_up(self, steps: int) -> None:
        """Go on listing the blocks of ranks that were added, and dropping those of ranks that have left."""
        while self.sweeps and steps > 0:
            steps -= 1
            if next(self.sweeps[0], True):
                self.sweeps.popleft()

    def of(self, search: Search, depth: int, tier: Tier = Tier.STORAGE) -> int:
        """The ranks that may have more than `depth` of a prompt's keys, in this tier or a faster one."""
        keys = search.keys
        if depth >= search.limit:
            return 0
        found = self.provisional.owners(keys, depth + 1)
        bound = _landmark_bound(search.stride)
        for at in range(depth, min(depth + _FURTHEST_LANDMARK, search.limit)):
            if (key := keys[at]) < bound:
                lower = self.below[tier].get(key) if tier in self.below else 0
                found |= self.announced.get(key) & ~lower | self.recorded.get(key)
                break
        for listing in self.incomplete:
            if keys[depth] in listing.index.tree or keys[depth] in listing.index.sent:
                found |= listing.bit
        return found


class _Listing:
    """Keeps one rank's bit in step with its index. It is an `IndexWatcher` and a `ProvisionalWatcher`."""

    def __init__(self, holders: Holders, index: RankIndex, bit: int) -> None:
        self.index = index
        self.bit = bit
        self.is_listed = False
        self._holders = holders
        self._bound = _landmark_bound(index.stride)
        self._chains: dict[ProvisionalEntry, ChainSegment] = {}
        self._has_had_lower_tiers = False
        index.watch(self)

    def set_listed(self, is_listed: bool) -> None:
        if is_listed == self.is_listed:
            return
        index, self.is_listed = self.index, is_listed
        index.provisional.watcher = self if is_listed else None
        for entry in index.provisional:
            if is_listed:
                self.added(entry)
            else:
                self.withdrawn(entry, 0)
        if len(index.tree) or len(index.sent) or not is_listed:
            self._sweep_later(index.tree, index.sent)

    def added(self, entry: ProvisionalEntry) -> None:
        self._chains[entry] = self._holders.provisional.add(entry.keys, self.bit)

    def withdrawn(self, entry: ProvisionalEntry, kept: int) -> None:
        self._holders.provisional.remove(self._chains.pop(entry), self.bit, kept)

    def blocks_changed(self, keys: list[int], bound: int = 0) -> None:
        bound = bound or self._bound
        if not (landmarks := [key for key in keys if key < bound]):
            return
        tree, holders = self.index.tree, self._holders
        holders.announced.update(
            self.bit, landmarks, tree.has(landmarks) if self.is_listed else repeat(False)
        )
        if tree.lower_tier_copies or self._has_had_lower_tiers:
            self._has_had_lower_tiers = True
            for tier, masks in holders.below.items():
                are_below = tree.are_only_below(tier, landmarks) if self.is_listed else repeat(False)
                masks.update(self.bit, landmarks, are_below)

    def sent_changed(self, keys: list[int], bound: int = 0) -> None:
        bound, sent = bound or self._bound, self.index.sent
        landmarks = [key for key in keys if key < bound]
        are_held = map(sent.__contains__, landmarks) if self.is_listed else repeat(False)
        self._holders.recorded.update(self.bit, landmarks, are_held)

    def sent_replaced(self, old: SentRecord) -> None:
        if len(old):
            self._sweep_later(PrefixTree(), old)

    def blocks_replaced(self, old: PrefixTree) -> Iterator[None]:
        old_bound, self._bound = self._bound, _landmark_bound(self.index.stride)
        self._holders.incomplete[self] += 1
        try:
            for tree, bound in ((old, old_bound), (self.index.tree, self._bound)):
                for keys in tree.in_steps(STEP_BLOCKS):
                    self.blocks_changed(keys, bound)
                    yield
        finally:
            self._holders.swept(self)

    def _sweep_later(self, tree: PrefixTree, sent: SentRecord) -> None:
        self._holders.incomplete[self] += 1
        self._holders.sweeps.append(self._sweep(tree, sent, self._bound))

    def _sweep(self, tree: PrefixTree, sent: SentRecord, bound: int) -> Iterator[None]:
        for keys in tree.in_steps(STEP_BLOCKS):
            self.blocks_changed(keys, bound)
            yield
        for keys in sent.in_steps(STEP_BLOCKS):
            self.sent_changed(keys, bound)
            yield
        self._holders.swept(self)
