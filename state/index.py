"""One rank's blocks by engine hash, per tier, kept in step with its prefix tree."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

from msgspec.structs import replace

from events.types import TOKEN_BYTES, BlockStored, Tier
from state.keys import chain, root_key
from state.tree import PrefixTree, drain

UNREMOVED_TIER_TTL_S = 1800.0
_MAX_ANCHORS = 4096

FindAncestors = Callable[[BlockStored, PrefixTree], list[int] | None]
"""Given a store whose parent is unknown, the keys from the root to that parent, if they can be told."""


@dataclass
class TierTable:
    keys: dict[int, int | None] = field(default_factory=dict)
    """Our key for each engine hash. An orphan has none."""
    extra_copies: dict[int, int] = field(default_factory=dict)
    spans: dict[int, int] = field(default_factory=dict)
    """For a hash that names an offloaded chunk, the number of blocks that end at its key."""
    unremoved: deque[tuple[float, list[int]]] | None = None
    """Stores by age, while the tier has never sent a removal. LMCache never does."""


class BlockIndex:
    def __init__(self, counts_copies: bool, find_ancestors: FindAncestors) -> None:
        """vLLM announces and removes each copy of a block by itself. SGLang merges copies."""
        self.tree = PrefixTree()
        self.tiers = {tier: TierTable() for tier in Tier}
        self.device = self.tiers[Tier.DEVICE].keys
        self._counts_copies = counts_copies
        self._find_ancestors = find_ancestors
        self._anchors: dict[int, int] = {}
        if counts_copies:
            self.tiers[Tier.HOST].unremoved = deque()
            self.tiers[Tier.STORAGE].unremoved = deque()

    def __len__(self) -> int:
        return sum(len(table.keys) for table in self.tiers.values())

    def key_of(self, engine_hash: int) -> int | None:
        for table in self.tiers.values():
            if (key := table.keys.get(engine_hash)) is not None:
                return key
        return None

    def repeated_keys(self, hashes: list[int]) -> list[int]:
        """The keys of those device blocks that have more than one copy."""
        extra_copies = self.tiers[Tier.DEVICE].extra_copies
        repeated = extra_copies.keys() & hashes if extra_copies else ()
        return [key for engine_hash in repeated if (key := self.device[engine_hash]) is not None]

    def store(self, event: BlockStored, block_size: int, now: float) -> Sequence[int | None]:
        """Returns the key of each hash, or None for an orphan."""
        table = self.tiers[event.tier]
        if table.unremoved is not None:
            table.unremoved.append((now + UNREMOVED_TIER_TTL_S, event.hashes))
        span = max(1, event.block_size // block_size)
        if event.tier is Tier.DEVICE:
            return self._store_chain(event, block_size, span)

        # An offload hides its salt, and often its tokens, so what the hash already names comes first.
        keys: list[int | None] = []
        for engine_hash in event.hashes:
            key = self.key_of(engine_hash)
            if key is None and event.tokens:
                rest = slice_of(event, len(keys), len(event.hashes))
                return [*keys, *self._store_chain(rest, block_size, span)]
            held = [] if key is None else self.tree.ending_at(key, span)
            self.tree.copy(held, event.tier)
            self._record(event.tier, engine_hash, held)
            keys.append(key)
        return keys

    def _store_chain(self, event: BlockStored, block_size: int, span: int) -> Sequence[int | None]:
        parent = None if event.parent is None else self._resolve_parent(event, event.parent)
        if parent is None and event.parent is not None:
            for engine_hash in event.hashes:
                self._record(event.tier, engine_hash, [])
            return [None] * len(event.hashes)

        seed = root_key(event.adapter, event.salt) if parent is None else parent
        keys = chain(seed, event.tokens, block_size, event.media)
        self.tree.grow(parent, keys, event.tier)
        known = self.tiers[event.tier].keys
        if span == 1:
            fresh = dict(zip(event.hashes, keys, strict=True))
            if len(fresh) == len(keys) and known.keys().isdisjoint(event.hashes):
                known.update(fresh)
                return keys
        for position, engine_hash in enumerate(event.hashes):
            self._record(event.tier, engine_hash, keys[position * span : (position + 1) * span][::-1])
        return [known[engine_hash] for engine_hash in event.hashes]

    def _resolve_parent(self, event: BlockStored, parent_hash: int) -> int | None:
        key = self.key_of(parent_hash)
        if key is not None:
            return key
        key = self._anchors.get(parent_hash)
        if key is not None and key in self.tree:
            return key
        ancestors = self._find_ancestors(event, self.tree)
        if not ancestors:
            return None
        self.tree.assume(ancestors)
        if len(self._anchors) >= _MAX_ANCHORS:
            del self._anchors[next(iter(self._anchors))]
        self._anchors[parent_hash] = ancestors[-1]
        return ancestors[-1]

    def _record(self, tier: Tier, engine_hash: int, held: list[int]) -> None:
        """`held` are the tree copies just made for this hash, deepest first. A hash keeps one set."""
        table = self.tiers[tier]
        if self._counts_copies and engine_hash in table.keys:
            table.extra_copies[engine_hash] = table.extra_copies.get(engine_hash, 0) + 1
        if table.keys.get(engine_hash) is not None:
            self.tree.release(held, tier)
            return
        table.keys[engine_hash] = held[0] if held else None
        if len(held) > 1:
            table.spans[engine_hash] = len(held)

    def remove(self, hashes: list[int], tier: Tier) -> list[int]:
        """Take one copy of each hash from a tier. Returns those that have now left it."""
        self.tiers[tier].unremoved = None
        return self._remove(hashes, tier)

    def _remove(self, hashes: list[int], tier: Tier) -> list[int]:
        table = self.tiers[tier]
        known, extra_copies, spans = table.keys, table.extra_copies, table.spans
        gone: list[int] = []
        released: list[int] = []
        for engine_hash in hashes:
            if engine_hash in extra_copies:
                if (left := extra_copies.pop(engine_hash) - 1) > 0:
                    extra_copies[engine_hash] = left
            elif engine_hash in known:
                gone.append(engine_hash)
                if (key := known.pop(engine_hash)) is not None:
                    released += (
                        self.tree.ending_at(key, spans.pop(engine_hash)) if engine_hash in spans else [key]
                    )
        self.tree.release(released, tier)
        if self._anchors and tier is Tier.DEVICE:
            for engine_hash in self._anchors.keys() & hashes:
                self.tree.doubt(self._anchors.pop(engine_hash))
        return gone

    def expire(self, now: float, most: int) -> int:
        """Drop up to about `most` old blocks from tiers that never remove any. Returns how many."""
        dropped = 0
        for tier, table in self.tiers.items():
            while dropped < most and table.unremoved and table.unremoved[0][0] <= now:
                hashes = table.unremoved.popleft()[1]
                self._remove(hashes, tier)
                dropped += len(hashes)
        return dropped

    def clear_device(self, step: int) -> Iterator[None]:
        """Empty the device tier and keep the others."""
        self.tiers[Tier.DEVICE].extra_copies.clear()
        self._anchors.clear()
        self.tree.doubt()
        while self.device:
            self._remove(list(islice(reversed(self.device), step)), Tier.DEVICE)
            yield

    def dismantle(self, step: int) -> Iterator[None]:
        """Free an abandoned index bit by bit. Freeing a large one at once would stall the router."""
        for table in self.tiers.values():
            yield from drain(table.keys, step)
        yield from self.tree.dismantle(step)


def slice_of(event: BlockStored, start: int, stop: int) -> BlockStored:
    """The same store, for the hashes from `start` to `stop` alone."""
    width = event.block_size * TOKEN_BYTES
    return replace(
        event,
        hashes=event.hashes[start:stop],
        parent=event.hashes[start - 1] if start else event.parent,
        tokens=event.tokens[start * width : stop * width],
        media=event.media and event.media[start:stop],
    )
